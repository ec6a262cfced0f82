"""The simulated GPU gives the values of plain CPU torch, and refuses and counts what a device would."""

import pytest
import torch
import torch.nn.functional as F

from tests.zoo import close, noise

triton, tl = pytest.importorskip("triton"), pytest.importorskip("triton.language")
pytestmark = pytest.mark.usefixtures("simulator")
CLIP, TOKENS, WEIGHT = (2, 8, 3, 6, 6), (2, 2, 16, 8), (8, 8, 3, 3, 3)
OPERATORS = {
    "arithmetic": (lambda a, b: 2**a * b - a / 3 + (1 - b).sqrt(), [CLIP, CLIP]),
    "reductions": (lambda a: a.sum(1) * a.amax(1) + a.var(1) + a.softmax(1)[:, 0], [CLIP]),
    "views and copies": (lambda a: torch.cat([a.transpose(1, 4).flip(2).contiguous().flatten(), a.flatten()]), [CLIP]),
    "indexing": (lambda a: a.amax() * a.detach()[:, [1, 5]].amax() * a.detach()[a > 0.5], [CLIP]),
    "padding": (lambda a: F.interpolate(F.pad(a, (1, 2, 1, 0, 2, 0), "replicate"), scale_factor=2), [CLIP]),
    "convolution": (lambda a, w, b: F.conv3d(a, w, b, padding=1), [CLIP, WEIGHT, (8,)]),
    "transposed convolution": (lambda a, w: F.conv_transpose3d(a, w, stride=2), [CLIP, WEIGHT]),
    "products": (lambda a, w, b: F.linear(a, w, b) @ a.mT, [TOKENS, (8, 8), (8,)]),
    "group norm": (lambda a, w, b: F.group_norm(a, 2, w, b), [CLIP, (8,), (8,)]),
    "layer norm": (lambda a, w: F.layer_norm(a, (8,), w), [TOKENS, (8,)]),
    "rms norm": (lambda a, w: F.rms_norm(a, (8,), w, 1e-5), [TOKENS, (8,)]),
    "batch norm": (lambda a, w, b: F.batch_norm(a, None, None, w, b, training=True), [CLIP, (8,), (8,)]),
    "attention": (F.scaled_dot_product_attention, [TOKENS] * 3),
    "causal attention": (lambda *qkv: F.scaled_dot_product_attention(*qkv, is_causal=True), [TOKENS] * 3),
}


def result_and_gradients(function, inputs):
    leaves = [x.requires_grad_() for x in inputs]
    y = function(*leaves)
    return [t.float().cpu() for t in (y, *torch.autograd.grad(y, leaves, noise(*y.shape, seed=9).to(y)))]


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 3e-2)])
@pytest.mark.parametrize("name", OPERATORS)
def test_values_and_gradients_are_the_cpus(name, dtype, tolerance):
    function, shapes = OPERATORS[name]
    inputs = [(noise(*shape, seed=seed) * 0.9).to(dtype) for seed, shape in enumerate(shapes)]
    found = result_and_gradients(function, [x.cuda() for x in inputs])
    for value, expected in zip(found, result_and_gradients(function, [x.float() for x in inputs]), strict=True):
        close(value, expected, tolerance)


def test_a_seed_repeats_the_devices_random_numbers_and_leaves_the_cpus_alone():
    torch.manual_seed(0)
    state, first, second = torch.get_rng_state(), torch.randn(999, device="cuda"), torch.randn(999, device="cuda")
    assert torch.equal(torch.get_rng_state(), state)
    torch.manual_seed(0)
    assert torch.equal(torch.randn(999, device="cuda"), first)
    assert not torch.equal(first, second)
    assert 0.9 < first.std() < 1.1


@pytest.mark.parametrize("other", ["cpu", "cuda:1"])
def test_tensors_of_two_devices_do_not_mix(other):
    with pytest.raises(RuntimeError, match="same device"):
        torch.ones(2, device="cuda:0") + torch.ones(2, device=other)


@pytest.mark.each_allocator
def test_a_full_card_refuses_an_allocation(simulator):
    torch.cuda.empty_cache()
    simulator.take(torch.cuda.mem_get_info()[0] - (100 << 20))
    try:
        assert torch.cuda.mem_get_info()[0] == 100 << 20
        with pytest.raises(torch.OutOfMemoryError):
            torch.empty(200 << 20, dtype=torch.uint8, device="cuda")
        assert torch.empty(200 << 20, dtype=torch.uint8, device="cuda:1").device.index == 1
    finally:
        simulator.take(0)


def test_launches_waits_and_transfers_are_counted(simulator):
    def counts():
        return torch.tensor([simulator.launches(), simulator.waits(), simulator.transferred()])

    x, before = noise(256).cuda(), counts()
    y = x.sin().cos()
    assert (counts() - before).tolist() == [2, 0, 0]
    y.cpu()
    assert (counts() - before).tolist() == [2, 1, 1024]


def test_a_graph_computes_only_when_it_is_replayed():
    x = torch.zeros(4, device="cuda")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        x.add_(1)
    assert x.sum() == 0
    graph.replay()
    graph.replay()
    assert x.tolist() == [2] * 4


def test_the_dry_mode_skips_large_operators_and_what_depends_on_them(simulator):
    large, small = torch.zeros(simulator.MOST_DRY_ELEMENTS + 1, device="cuda"), torch.zeros(4, device="cuda")
    before = simulator.launches()
    with simulator.dry():
        large.add_(1)
        large[:4].add_(1)
        small.add_(1)
    assert simulator.launches() == before + 3
    assert (large.sum(), small.sum()) == (0, 4)


def test_the_hosts_own_time_has_no_values(simulator):
    x = torch.zeros(4, device="cuda")
    with simulator.host_only():
        x.add_(1)
    assert x.add_(2).tolist() == [2] * 4


def test_a_triton_kernel_is_compiled_launched_and_interpreted(simulator):
    @triton.jit
    def total(out, x, SIZE: tl.constexpr):
        tl.store(out, tl.sum(tl.load(x + tl.arange(0, SIZE))))

    x, out, before = noise(64), torch.zeros(1, device="cuda"), simulator.launches()
    compiled = total[(1,)](out, x.cuda(), SIZE=64)
    assert simulator.launches() == before + 1
    assert "sm_89" in compiled.asm["ptx"]
    close(out.cpu()[0], x.sum())
    with pytest.raises(ValueError, match="cpu tensor"):
        total[(1,)](out, x, SIZE=64)
