"""What is kept between calls notices every change, is bounded, suits threads, and keeps nothing alive."""

import copy
import gc
import random
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import vaezoo
from tests.zoo import close, every_model, latents, least, on, pixels, smallest
from vaezoo._bands import schedule
from vaezoo._kernels import devices
from vaezoo._measure import peak_memory
from vaezoo._run import backward, execute, plan, snapshot, survey

pytestmark = pytest.mark.usefixtures("no_grad")


def a_convolution(vae, draw):
    return draw.choice([m for m in vae.decoder.modules() if type(m) in (nn.Conv2d, nn.Conv3d) and m.bias is not None])


def hook(vae, draw):
    shift = draw.random()
    return a_convolution(vae, draw).register_forward_hook(lambda module, args, y: y + shift).remove


def patch(vae, draw):
    layer = a_convolution(vae, draw)
    layer.forward = lambda x: type(layer).forward(layer, x) * 0.5
    return lambda: vars(layer).pop("forward", None)


def adapter(vae, draw):
    import peft

    targets = ["conv1.conv" if vae.arch.family == "ltx" else "conv1"]
    model = peft.get_peft_model(vae, peft.LoraConfig(r=2, target_modules=targets, init_lora_weights=False))
    return model.merge_and_unload


def new_weight(vae, draw):
    layer = a_convolution(vae, draw)
    layer.bias = nn.Parameter(layer.bias + 0.1)


def padding(vae, draw):
    layer = a_convolution(vae, draw)
    layer.padding_mode = "replicate" if layer.padding_mode == "zeros" else "zeros"


def epsilon(vae, draw):
    for module in vae.modules():
        if hasattr(module, "eps"):
            module.eps = draw.choice([1e-6, 0.1])


CHANGES = [
    *(hook, patch, adapter, new_weight, padding, epsilon),
    lambda vae, draw: a_convolution(vae, draw).weight.data.mul_(1.1),
    lambda vae, draw: setattr(bias := a_convolution(vae, draw).bias, "data", bias.data - 0.1),
    lambda vae, draw: vae.to(torch.float64 if vae.dtype == torch.float32 else torch.float32),
    lambda vae, draw: vae.train(not vae.training),
]


@pytest.mark.parametrize("backend", ["torch", "cpu"])
@on("kl", "wan", "dc-bn", "ltx")
@pytest.mark.quick_cases("kl-torch")
def test_every_change_between_calls_is_noticed(kind, backend):
    vae, draw, undo = least(kind), random.Random(0), None
    z = latents(vae, 3, latent=(2, 3))
    for change in draw.sample(CHANGES * 2, 2 * len(CHANGES)):
        if callable(undo) and not isinstance(undo, nn.Module):
            undo()
        with vaezoo.backend(backend):
            for _ in range(3):  # The third call repeats a tape.
                vae.decode(z)
            undo = change(vae, draw)
            close(vae.decode(z), copy.deepcopy(vae).decode(z))


def test_a_move_to_another_device_is_noticed():
    vae = least("kl")
    with vaezoo.backend("torch"):
        for _ in range(3):
            vae.decode(latents(vae))
        assert vae.to("meta").decode(latents(vae)).is_meta


@every_model
def test_a_repeated_call_gives_the_values_of_a_first_one(kind):
    vae = least(kind)
    with vaezoo.backend("torch"):
        for seed in range(4):
            x = pixels(vae, 9, batch=1, latent=(2, 3), seed=seed)
            torch.testing.assert_close(vae(x)[0], copy.deepcopy(vae)(x)[0], rtol=0, atol=0)


def test_a_patch_of_torchs_functions_is_noticed(monkeypatch):
    vae, calls, conv2d = least("kl"), [], torch.nn.functional.conv2d
    with vaezoo.backend("torch"):
        for _ in range(3):
            vae.decode(latents(vae))
        monkeypatch.setattr(torch.nn.functional, "conv2d", lambda *a, **k: calls.append(1) or conv2d(*a, **k))
        counts = [(calls.clear(), vae.decode(latents(vae)), len(calls))[2] for _ in range(3)]
    assert counts[0] == counts[2] > 0


def test_threads_share_a_model():
    vae = least("wan")
    inputs = [latents(vae, 2 + n % 2, latent=(2, 2 + n % 3), seed=n) for n in range(36)]

    @torch.no_grad()
    def decode(z):
        with vaezoo.backend("torch"):
            return vae.decode(z)

    with ThreadPoolExecutor(4) as pool:
        for z, y in zip(inputs, pool.map(decode, inputs), strict=True):
            close(y, vae.decode(z))


@pytest.mark.parametrize("backend", ["torch", "cpu"])
def test_nothing_keeps_a_model_or_a_tensor_alive(backend):
    vae = least("wan")
    z = latents(vae, 3)
    with vaezoo.backend(backend):
        results = [vae.decode(z, **options) for options in ({}, {}, {}, {"max_memory": "1GiB"})]
    references = [weakref.ref(kept) for kept in (vae, vae.decoder, vae.decoder.conv_in.weight, z, *results)]
    del vae, z, results
    gc.collect()
    assert [reference() for reference in references] == [None] * len(references)


def test_what_is_kept_is_bounded(monkeypatch):
    monkeypatch.setattr(survey, "MOST_ANSWERS", 8)
    vae = least("kl")
    for n in range(1, 12):
        vae.explain("decode", (1, 4, 2, n))
    assert len(snapshot.snapshot_of(vae._roots("decode")).survey._answers) == 8
    for _ in range(8):
        vae.decoder.conv_in.register_forward_hook(lambda *_: None)
        vae.decode(latents(vae))
    assert len(snapshot._surveys[vae.decoder]) == snapshot.MOST_STATES


def test_a_plan_is_not_kept_for_other_kernels(threads):
    vae = least("kl")
    z = latents(vae, batch=1, latent=(4, 4))
    threads(1)
    budget = smallest(vae, "decode", z.shape)
    vae.decode(z, max_memory=budget)
    threads(64)
    with pytest.raises(vaezoo.BudgetError):
        vae.decode(z, max_memory=budget)


def test_a_few_bytes_less_of_free_memory_cause_no_new_plan(monkeypatch):
    vae, chosen, choose = least("kl"), [], plan._choose
    monkeypatch.setattr(plan, "_choose", lambda *arguments: chosen.append(1) or choose(*arguments))
    for less in range(4):
        monkeypatch.setattr(devices, "free_memory", lambda device, less=less: 10**7 - 512 * less)
        vae.decode(latents(vae))
    assert len(chosen) == 1


def test_the_free_memory_has_to_hold_the_output_too(monkeypatch):
    vae = least("taehv")
    z = latents(vae, 41, batch=1, latent=(8, 8))
    with vaezoo.backend("torch"):
        free = vae.pixel_shape(z.shape).numel() * 4 + vae.estimate_memory("decode", z.shape) // 2
        monkeypatch.setattr(devices, "free_memory", lambda device: free)
        assert peak_memory(lambda: vae.decode(z))[0] <= free


@pytest.mark.slow
@pytest.mark.parametrize("name", ["ltx-2-vae", "hunyuan-video-1.5-vae"])
@pytest.mark.parametrize("streams", [False, True])
def test_a_refusal_at_1080p_counts_few_bands(name, streams, monkeypatch):
    vae, bands, compute = vaezoo.create(name, device="meta", dtype=torch.bfloat16), [], schedule.Schedule._compute
    monkeypatch.setattr(schedule.Schedule, "_compute", lambda *arguments: bands.append(1) or compute(*arguments))
    z = torch.empty(vae.latent_shape((1, 3, 121, 1088, 1920)), device="meta")
    with vaezoo.backend("triton"), pytest.raises(vaezoo.BudgetError):
        (vae.decode_stream if streams else vae.decode)(z, max_memory=0)
    assert len(bands) < 120_000


@pytest.mark.slow
@pytest.mark.parametrize("name", ["ltx-2-vae", "hunyuan-video-1.5-vae"])
def test_a_refusal_of_gradients_at_1080p_runs_few_chunks_backward(name, monkeypatch):
    vae, chunks, differentiate = vaezoo.create(name, device="meta", dtype=torch.bfloat16), [], backward.differentiate
    monkeypatch.setattr(backward, "differentiate", lambda *a, **k: chunks.append(1) or differentiate(*a, **k))
    with vaezoo.backend("triton"), pytest.raises(vaezoo.BudgetError):
        vae.explain("decode", vae.latent_shape((1, 3, 121, 1088, 1920)), 0, backward=True)
    assert len(chunks) <= 8


@on("wan", "dc-bn", "ltx")
def test_autocast_keeps_the_replay_and_its_values(kind, monkeypatch):
    vae, steps, step = least(kind), [], execute._step
    monkeypatch.setattr(execute, "_step", lambda *arguments: steps.append(1) or step(*arguments))
    z = latents(vae, 1, latent=(8, 8))
    with vaezoo.backend("torch"):
        plain = [vae.decode(z) for _ in range(3)][-1]
        with torch.autocast("cpu", torch.bfloat16):
            first, _ = vae.decode(z), vae.decode(z)
            steps.clear()
            replayed = vae.decode(z)
            assert torch.is_autocast_enabled("cpu")
        assert not steps
        torch.testing.assert_close(replayed, first, rtol=0, atol=0)
        torch.testing.assert_close(vae.decode(z), plain, rtol=0, atol=0)


@pytest.mark.slow
def test_if_nothing_fits_the_plan_is_a_fast_one_near_the_leanest(monkeypatch):
    vae = vaezoo.create("wan2.2-vae", device="meta", dtype=torch.bfloat16)
    monkeypatch.setattr(devices, "free_memory", lambda device: 4 << 30)
    with vaezoo.backend("triton"):
        route = plan.choose(vae._call_of_shape("decode", (1, 48, 31, 44, 80), vae._options(None)))
    assert route.bands.band_bytes >= 8 << 20


def test_a_hook_that_brings_in_a_trainable_tensor_fires_once():
    vae, gain, fired = least("kl").requires_grad_(False), torch.ones((), requires_grad=True), []
    vae.decoder.conv_in.register_forward_hook(lambda module, args, y: fired.append(1) or y * gain)
    with torch.enable_grad():
        vae.decode(latents(vae)).sum().backward()
    assert fired == [1]
    assert gain.grad != 0
