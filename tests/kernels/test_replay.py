"""A replayed call gives what the function would have given, or is not replayed."""

import contextlib
import copy
import re

import pytest
import torch
import torch.nn.functional as F

import vaezoo
import vaezoo.diffusers
from tests.conftest import ROOT
from tests.spies import Operations
from tests.zoo import DEVICE, close, latents, least, oracle, small, smallest
from vaezoo._kernels import replay
from vaezoo._run import execute, plan
from vaezoo._run.options import Options

pytestmark = pytest.mark.usefixtures("no_grad")


@pytest.fixture
def steps(monkeypatch):
    """Gets an entry whenever the network's Python runs on a chunk, instead of a tape."""
    noted, step = [], execute._step
    monkeypatch.setattr(execute, "_step", lambda *arguments: noted.append(1) or step(*arguments))
    return noted


def results_and_runs(function, inputs):
    tapes, runs = replay.Tapes(), []
    return [tapes.run("key", given, lambda given=given: runs.append(1) or function(*given)) for given in inputs], runs


def test_a_tape_serves_new_values():
    def function(x):
        doubled = x * 2
        doubled[0] = 7
        return {"parts": doubled.split(1)}

    results, runs = results_and_runs(function, [[torch.tensor([0.0, n])] for n in range(4)])
    assert [[part.item() for part in result["parts"]] for result in results] == [[7, 2 * n] for n in range(4)]
    assert len(runs) == 2


@pytest.mark.parametrize("read", [bool, int, float, torch.Tensor.item, torch.Tensor.tolist], ids=lambda f: f.__name__)
def test_a_function_that_reads_values_is_not_replayed(read):
    results, _ = results_and_runs(lambda x: x + read(x), [[torch.tensor(float(n))] for n in (0, 0, 1)])
    assert results == [0, 0, 2]


def test_a_function_that_reads_another_tensor_is_not_replayed():
    other = [torch.ones(())]
    results, runs = results_and_runs(lambda x: x + other[0], [[torch.ones(())]] * 3)
    assert (results, len(runs)) == ([2, 2, 2], 3)


def test_inputs_that_were_one_tensor_may_be_two_later():
    one, two = torch.tensor(1.0), torch.tensor(2.0)
    assert results_and_runs(torch.sub, [[one, one], [one, one], [one, two]])[0] == [0, 0, -1]


@pytest.mark.slow
def test_a_third_call_through_triton_gives_the_values_of_its_own_input(steps):
    pytest.importorskip("triton")
    vae = small("kl", block_out_channels=(8,), down_block_types=("DownEncoderBlock2D",), layers_per_block=1)
    vae, plain = vae.to(DEVICE), copy.deepcopy(vae)
    for seed in range(3):
        z = latents(vae, batch=1, latent=(2, 2), seed=seed)
        expected = plain.decode(z)
        steps.clear()
        with vaezoo.backend("triton"):
            close(vae.decode(z).cpu(), expected, 1e-4)
    assert not steps


def test_the_clamp_is_not_replayed_for_a_call_without_it():
    vae = least("wan")
    vae.decoder.conv_out.weight.mul_(50)
    z = latents(vae, 1)
    with vaezoo.backend("torch"):
        assert [vae.decode(z).abs().max() for _ in range(3)] == [1] * 3
        assert vae.decode(z, clamp=False).abs().max() > 1


def test_a_familys_settings_are_not_replayed_for_a_call_with_others():
    swapped = vaezoo.diffusers.swap(oracle(least("h3")))
    z = latents(swapped, 1, batch=1, latent=(6, 6))
    with vaezoo.backend("torch"):
        whole = [swapped.decode(z).sample for _ in range(3)][-1]
        swapped.enable_tiling(*(n * swapped.spatial_factor for n in (4, 4, 1, 1)))
        tiled = swapped.decode(z).sample
        close(tiled, copy.deepcopy(swapped).decode(z).sample)
    assert (tiled - whole).abs().max() > 1e-3


def test_a_causal_call_is_not_replayed_for_one_that_looks_ahead():
    swapped = vaezoo.diffusers.swap(oracle(least("ltx2")))
    z = latents(swapped, 2, batch=1, latent=(2, 2))
    with vaezoo.backend("torch"):
        for _ in range(3):
            swapped.decode(z, causal=True)
        close(swapped.decode(z, causal=False).sample, copy.deepcopy(swapped).decode(z, causal=False).sample)


def test_each_kind_of_chunk_has_its_own_tape():
    """A chunk may write over its cache or not, keep the next one or not, and find its weights laid out or not."""
    vae = least("wan")
    z = latents(vae, 3, batch=1, latent=(16, 16))
    with vaezoo.backend("torch"):
        expected, cache = copy.deepcopy(vae).decode(z), copy.deepcopy(vae).decode_step(z[:, :, :1], {})[1]
        assert plan.choose(vae._call_of_shape("decode", z.shape, Options())).keeps_weights
        for decode in [vae.decode] * 3 + [lambda z: torch.cat(list(vae.decode_stream(z)), 2)] * 3:
            close(decode(z), expected)
        before = copy.deepcopy(cache)
        vae.decode_step(z[:, :, 1:2], cache)
    torch.testing.assert_close(cache, before, rtol=0, atol=0)


@pytest.mark.parametrize("change", ["threads", "watcher", "budget"])
def test_a_call_that_would_take_other_kernels_is_not_replayed(change, steps, threads):
    vae = vaezoo.diffusers.swap(oracle(least("h3-image")))
    z = latents(vae, batch=1, latent=(2, 300 // vae.spatial_factor))
    with vaezoo.backend("torch"), contextlib.ExitStack() as stack:
        for _ in range(3):
            steps.clear()
            vae.decode(z)
        assert not steps
        if change == "budget":  # The tiles are then taken one at a time.
            vae.set_max_memory(smallest(vae, "decode", z.shape))
        elif change == "threads":
            threads(torch.get_num_threads() + 1)
        else:
            stack.enter_context(Operations())
        vae.decode(z)
    assert steps


def hook_every_module(vae, monkeypatch):
    hook = lambda module, args, y: y + 1 if module is vae.decoder.conv_out else None  # noqa: E731
    return torch.nn.modules.module.register_module_forward_hook(hook)


def patch_a_class(vae, monkeypatch):
    monkeypatch.setattr(torch.nn.SiLU, "forward", lambda self, x: x.tanh())


def share_another_block(vae, monkeypatch):
    blocks = vae.decoder.up_blocks[0].resnets
    blocks[1] = blocks[2]


@pytest.mark.parametrize("change", [hook_every_module, patch_a_class, share_another_block])
def test_a_change_that_no_single_module_shows_ends_the_replay(change, monkeypatch):
    vae = small("kl", layers_per_block=2)
    blocks, z = vae.decoder.up_blocks[0].resnets, latents(vae, latent=(2, 2))
    blocks[1] = blocks[0]
    with vaezoo.backend("torch"):
        before = [vae.decode(z) for _ in range(3)][-1]
        with change(vae, monkeypatch) or contextlib.nullcontext():
            assert (vae.decode(z) - before).abs().max() > 1e-3


def test_a_stream_sees_a_hook_that_is_added_between_its_pieces():
    vae, fired = least("wan"), []
    with vaezoo.backend("torch"):
        pieces = vae.decode_stream(latents(vae, 8, latent=(2, 2)))
        for _ in range(5):
            next(pieces)
        vae.decoder.conv_out.register_forward_hook(lambda *_: fired.append(1))
        assert len(list(pieces)) == len(fired) == 3


@pytest.mark.slow
def test_forty_sizes_in_turn_are_all_replayed(steps):
    vae = least("wan")
    inputs = [latents(vae, 3, batch=1, latent=(1 + n // 8, 1 + n % 8)) for n in range(40)]
    with vaezoo.backend("torch"):
        for _ in range(3):
            steps.clear()
            for z in inputs:
                vae.decode(z)
    assert not steps


def test_every_function_of_torch_that_a_model_calls_may_be_patched():
    folders = (ROOT / "vaezoo" / name for name in ("_kernels", "_ops", "_families"))
    source = "".join(file.read_text("utf-8") for folder in folders for file in folder.rglob("*.py"))
    called = set(re.findall(r"(?:\bF|nn\.functional)\.([a-z]\w+)", source))
    assert called <= set(replay.PATCHABLE) <= set(dir(F))
