"""torch may change its private calls in any version. This tells which one, and keeps them all in one file."""

import re

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from tests.conftest import ROOT
from tests.zoo import latents, least
from vaezoo._kernels import torch_private
from vaezoo._kernels.cpu import processor


def test_no_other_file_reaches_into_torch():
    private = re.compile(
        r"\b(torch|nn|forward_ad)(\.\w+)*\._[a-zA-Z]|from torch\S* import .*\b_[a-z]|\._(version|base|sequence_nr)\b"
    )
    files = [file for name in ("vaezoo", "weights_convert") for file in (ROOT / name).rglob("*.py")]
    lines = [(file.name, line) for file in files for line in file.read_text("utf-8").splitlines()]
    # The loader of pickles has such names as texts, and never calls them.
    reaching = {name for name, line in lines if private.search(line) and not line.lstrip().startswith('"torch.')}
    assert reaching == {"torch_private.py"}


def test_each_call_still_tells_what_it_should():
    seen, x = [], torch.ones(2, requires_grad=True)

    torch.func.grad(lambda x: seen.append(torch_private.is_transformed()) or x)(torch.ones(()))
    assert (seen.pop(), torch_private.is_transformed()) == (True, False)
    with FlopCounterMode(display=False):
        assert torch_private.is_watched()
        with torch_private.unwatched():
            assert not torch_private.is_watched()
    with torch.nn.modules.module.register_module_full_backward_pre_hook(print):
        assert sum(map(len, torch_private.global_module_hooks())) == 1

    counted = torch.zeros(2)
    counted[:1].add_(1)
    assert torch_private.version_of(counted) == 1
    assert torch_private.base_of_view(counted[:1]) is counted
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, torch.clone):
        assert torch_private.enclosing_checkpoint() is None
    note = lambda x: seen.append(torch_private.enclosing_checkpoint()) or x.sin()  # noqa: E731
    torch.utils.checkpoint.checkpoint(note, x, use_reentrant=False).sum().backward()
    second, first = seen.pop(), seen.pop()
    assert first.record is second.record
    assert first.recomputation is None
    assert isinstance(second.recomputation, int)
    assert torch_private.processor_features().get("sse2", False) == processor.IS_X86

    earlier, number, y = x * 2, torch_private.next_node_number(), x * 3
    assert torch_private.number_of(earlier.grad_fn) < number <= torch_private.number_of(y.grad_fn)
    y.register_hook(
        lambda _: seen.append((torch_private.backward_retains_graph(), torch_private.backward_names_its_inputs()))
    )
    torch.autograd.grad(y.sum(), x, retain_graph=True)
    y.sum().backward()
    assert seen == [(True, True), (False, False)]

    assert not torch_private.is_exporting()
    with torch_private.recompiling_up_to(99), torch_private.keeping_compiled_buffers():
        assert (torch._dynamo.config.recompile_limit, torch._functorch.config.donated_buffer) == (99, False)
    assert torch_private.cpu_allocations(lambda: torch.empty(1000).numel()) == ([4000, -4000], 1000)

    if torch.backends.mkldnn.is_available():
        image, weight = torch.rand(1, 8, 64, 64), torch.rand(8, 8, 3, 3)
        geometry = [1, 1], [1, 1], [1, 1], 1
        packed = torch_private.onednn_packed(weight, geometry, image.shape)
        result = torch_private.onednn_convolution(image, packed, None, geometry)
        torch.testing.assert_close(result, torch.conv2d(image, weight, padding=1), rtol=1e-4, atol=1e-4)
        torch.testing.assert_close(
            torch_private.onednn_linear(image[0, 0], image[0, 1], None), image[0, 0] @ image[0, 1].T
        )
    in_float64 = torch.empty(1, 8, 64, 64).double(), torch.empty(8, 8, 3, 3).double()
    assert not torch_private.convolution_takes_onednn(*in_float64, ([1, 1], [1, 1], [1, 1], False, [0, 0], 1))


def test_an_error_in_a_checkpoint_leaves_no_hook_behind():
    x = torch.ones(2, requires_grad=True)
    with pytest.raises(ZeroDivisionError) as error:
        torch_private.checkpoint(lambda x: 1 / 0, x)
    assert torch.equal(torch.autograd.grad(x.square().sum(), x)[0], 2 * x)
    assert error.traceback  # It has kept the checkpoint's frames alive.


@pytest.mark.skipif(torch_private.COMPILER_FOLLOWS_US, reason="This torch compiles vaezoo.")
@pytest.mark.parametrize("kind", ["kl", "wan"])
def test_an_old_compiler_leaves_our_calls_as_they_are(kind):
    vae, graphs = least(kind), []
    z = latents(vae, 2).requires_grad_()
    with pytest.warns(UserWarning, match="compiles nothing before torch 2.11"):
        vae.compile(fullgraph=True)
    compiled = torch.compile(lambda z: vae.decode(z * 2).sum(), backend=lambda graph, _: graphs.append(graph) or graph)
    found, expected = (torch.autograd.grad(loss, z)[0] for loss in (compiled(z), vae.decode(z * 2).sum()))
    assert torch.equal(found, expected)
    assert len(graphs) == 2
