"""`decode(region=)` equals slicing the whole result, and computes little else."""

import random

import pytest
import torch
from peft import LoraConfig, inject_adapter_in_model

import vaezoo
from benchmarks import regions, rows
from benchmarks.measure import executed_flops
from tests.zoo import (
    close,
    every_family,
    every_model,
    gradients,
    latents,
    least,
    lengthened,
    needs_the_compiler,
    noise,
    on,
    same_gradients,
    small,
    smallest,
    working_memory,
)
from vaezoo._families.h3.model import Settings
from vaezoo._families.h3.tiles import Tiles
from vaezoo._run import backward, execute

ALL = slice(None)


def wide_latents(vae, frames=4, batch=1):
    """So wide that the halo of every small model fits in it, with room to spare."""
    return latents(vae, lengthened(vae, frames) if vae.causal else 1, batch, latent=(5, 24)).to(vae.dtype)


def random_region(shape, seed):
    """Anywhere, and often at an edge. Its sides are at most a third of the whole."""
    draw, region = random.Random(seed), []
    for length in shape[2:]:
        size = draw.randint(1, max(1, length // 3))
        start = draw.choice([0, length - size, draw.randint(0, length - size), draw.randint(0, length - size)])
        region.append(slice(start, start + size))
    return tuple(region)


def seeded(vae, z, **options):
    return vae.decode(z, generator=torch.Generator().manual_seed(0), **options)


def with_gradients(vae, z, decode):
    vae.zero_grad()
    z = z.detach().requires_grad_()
    y = decode(z)
    (y * noise(*y.shape)).sum().backward()
    return y.detach(), {"z": z.grad, **{name: grad for name, grad in gradients(vae).items() if grad.any()}}


def assert_like_slicing(vae, z, region, **options):
    shared = {name: value for name, value in options.items() if name != "max_memory"}
    expected, grads = with_gradients(vae, z, lambda z: seeded(vae, z, **shared)[(..., *region)])
    y, found = with_gradients(vae, z, lambda z: seeded(vae, z, region=region, **options))
    close(y, expected, 1e-9)
    same_gradients({name: found.get(name, 0 * grad) for name, grad in grads.items()}, grads, 1e-7)


@every_model
def test_any_region_equals_the_slice_of_the_whole(kind, no_grad):
    """In float64, so that even the faint trace of a halo that is one pixel too thin shows."""
    vae = small(kind).double()
    for z in (wide_latents(vae), wide_latents(vae, 3).transpose(-1, -2)):
        whole = seeded(vae, z)
        for seed in range(4):
            region = random_region(whole.shape, seed + z.shape[-1])
            y = seeded(vae, z, region=region)
            close(y, whole[(..., *region)], 1e-11)
            assert y.is_contiguous()


@every_model
def test_gradients_equal_those_of_the_slice(kind):
    vae = least(kind).double()
    z = wide_latents(vae, 3)
    assert_like_slicing(vae, z, random_region(vae.pixel_shape(z.shape), 5))


@every_family
def test_the_least_budget_changes_no_value_and_no_gradient(kind):
    vae = least(kind).double()
    z = wide_latents(vae, 3, batch=2).transpose(-1, -2)
    *frames, height, width = vae.pixel_shape(z.shape)[2:]
    region = (*(slice(n // 3, n - n // 3) for n in frames), slice(height // 2 - 3, height // 2 + 4), slice(1, width))
    for goes_backward in (True, False):
        budget = smallest(vae, "decode", z.shape, region=region, backward=goes_backward)
        if goes_backward:
            assert_like_slicing(vae, z, region, max_memory=budget)
        else:
            with torch.no_grad():
                close(seeded(vae, z, region=region, max_memory=budget), seeded(vae, z)[(..., *region)], 1e-9)


@on("wan", "ltx", "taesd", "h3")
def test_a_budget_holds_wherever_the_region_lies(kind, no_grad):
    vae = small(kind)
    z = latents(vae, 5, batch=1, latent=(24, 6))
    shape = vae.pixel_shape(z.shape)
    for seed in range(2):
        region = random_region(shape, seed)
        budget = smallest(vae, "decode", z.shape, region=region)
        assert working_memory(vae, "decode", z, region=region, max_memory=budget) <= budget


@pytest.mark.slow
def test_the_least_budget_of_the_whole_serves_a_region(no_grad):
    vae = small("wan")
    z = latents(vae, 3, batch=1, latent=(40, 12))
    region, budget = (ALL, slice(80, 88), ALL), smallest(vae, "decode", z.shape)
    assert smallest(vae, "decode", z.shape, region=region) <= budget
    close(vae.decode(z, region=region, max_memory=budget), vae.decode(z)[(..., *region)])


@on("wan", "ltx", "ltx2", "cogvideox", "taehv", "seedvr", "hunyuan15", "h3")
def test_every_count_of_first_frames_is_right(kind, no_grad):
    vae = least(kind).double()
    z = latents(vae, 13 if kind in ("h3", "ltx") else 5, batch=1, latent=(2, 2)).double()
    whole = seeded(vae, z)
    for stop in range(1, whole.shape[2] + 1, 1 + whole.shape[2] // 20):
        close(seeded(vae, z, region=(slice(stop), ALL, ALL)), whole[:, :, :stop], 1e-11)


@on("wan", "ltx2", "cogvideox", "taehv", "seedvr", "hunyuan15", "h3")
def test_later_frames_cost_nothing(kind, no_grad):
    vae = least(kind).to("meta")
    z = latents(vae, 9 if kind == "wan" else 41, batch=1).to("meta")
    first = executed_flops(lambda: vae.decode(z, region=(slice(2), ALL, ALL)))
    assert first < 0.35 * executed_flops(lambda: vae.decode(z))


@on("wan", "wan22", "qwen21", "ltx", "ltx2", "dc", "taesd", "taehv", "hunyuan15", "h3")
def test_a_small_part_of_a_large_picture_costs_a_part(kind, no_grad):
    vae = small(kind).to("meta")
    z = latents(vae, 2, batch=1, latent=(16, 400) if kind == "h3" else (4, 100)).to("meta")
    region = (ALL,) * (z.ndim - 3) + (slice(200, 210),)
    assert executed_flops(lambda: vae.decode(z, region=region)) < 0.6 * executed_flops(lambda: vae.decode(z))


@pytest.mark.slow
@pytest.mark.parametrize("corner", [(0, 0), (3, 5), (5, 7), (8, 2)], ids=str)
def test_tiles_outside_the_region_are_not_missed(corner):
    vae = least("h3").double()
    cell = vae.spatial_factor
    vae._step_settings = lambda: Settings(Tiles(size=(4 * cell,) * 2, overlap=(cell,) * 2))
    z = latents(vae, 1, batch=1, latent=(9, 12)).double()
    assert_like_slicing(vae, z, (ALL, *(slice(start * cell, start * cell + cell + 1) for start in corner)))


@pytest.mark.slow
@pytest.mark.parametrize("row", rows.REGIONS, ids=lambda row: row.key)
def test_a_published_decoder_computes_little_more_than_the_region(row):
    found = regions.share_of_work(row)
    assert found["ratio"] <= row.target
    assert found["with_gradients"] <= row.target


def test_random_crops_share_their_counts_and_not_their_tapes(monkeypatch):
    vae = least("wan").requires_grad_(False)
    z, counted, differentiate = wide_latents(vae, 2), [], backward.differentiate
    monkeypatch.setattr(backward, "differentiate", lambda *a, **k: counted.append(1) or differentiate(*a, **k))
    crops = [(ALL, slice(3, 11), slice(start, start + 4)) for start in (0, 7, 18, 44)]
    vae.explain("decode", z.shape, "1GiB", region=crops[0], backward=True)
    assert counted
    counted.clear()
    whole = vae.decode(z)
    steps, step = [], execute._step
    monkeypatch.setattr(execute, "_step", lambda *arguments: steps.append(1) or step(*arguments))
    for crop in crops:
        vae.explain("decode", z.shape, "1GiB", region=crop, backward=True)
        with vaezoo.backend("torch"):
            for _ in range(3):
                steps.clear()
                close(vae.decode(z, region=crop), whole[(..., *crop)])
        assert not steps
    assert not counted


@pytest.mark.quick_cases("wrap.*width|uint8")
@pytest.mark.parametrize(
    "options",
    [{"wrap": "width"}, {"wrap": "height"}, {"wrap": "both"}, {"output_dtype": torch.uint8}, {"clamp": False}],
    ids=str,
)
def test_the_other_options_keep_their_meaning(options, no_grad):
    vae = least("wan").double()
    z = latents(vae, 2, batch=1, latent=(16, 16)).double()
    region = slice(2, None), slice(-9, None), slice(None, 7)
    close(vae.decode(z, region=region, **options), vae.decode(z, **options)[(..., *region)], 1e-11)


@pytest.mark.slow
@pytest.mark.parametrize("frames", [slice(1), slice(13), slice(14), slice(20, 30), slice(-1, None)], ids=str)
def test_windows_give_their_own_slice(frames):
    vae = least("hunyuan").double()
    z = latents(vae, 10, batch=1, latent=(2, 3)).double()
    assert_like_slicing(vae, z, (frames, slice(3, 9), slice(5, 8)), window=(16, 12))


def test_checkpointing_a_lora_and_forward_take_a_region():
    vae = least("wan").double().set_checkpointing(True)
    inject_adapter_in_model(LoraConfig(r=2, target_modules=r"decoder.*conv[12]", init_lora_weights=False), vae)
    z, region = wide_latents(vae, 3), (slice(2, 7), slice(4, 7), slice(20, 25))
    assert_like_slicing(vae, z, region)
    close(vae(latents=z, region=region)[0], vae.decode(z, region=region), 1e-11)


@pytest.mark.parametrize("path", ["decoder.up_blocks.1.resnets.0.conv1", "decoder.up_blocks.1", "decoder"])
def test_a_hook_sees_all_pixels_and_frames(path):
    vae, shapes = least("wan").double(), []

    def centred(module, inputs):
        shapes.append(inputs[0].shape)
        return inputs[0] - inputs[0].mean(), *inputs[1:]

    vae.get_submodule(path).register_forward_pre_hook(centred)
    assert_like_slicing(vae, wide_latents(vae, 3), (slice(2), slice(4, 7), slice(20, 25)))
    assert shapes[: len(shapes) // 2] == shapes[len(shapes) // 2 :]


@pytest.mark.parametrize("mode", ["circular", "reflect", "replicate"])
@pytest.mark.quick_cases("circular")
def test_layers_with_another_padding_keep_it(mode, no_grad):
    vae = least("taesd").double()
    z = latents(vae, batch=1, latent=(24, 24)).double()
    region = slice(5), slice(-5, None)
    vae.decode(z, region=region)
    for layer in vae.modules():
        if isinstance(layer, torch.nn.Conv2d):
            layer.padding_mode = mode
    close(vae.decode(z, region=region), vae.decode(z)[(..., *region)], 1e-11)


def test_rounding_in_a_grey_region_is_not_taken_for_a_changed_model():
    vae = least("kl").requires_grad_(False)
    z = latents(vae, batch=1, latent=(24, 24)).requires_grad_()
    region = slice(7, 8), slice(9, 10)
    vae.decoder.conv_out.bias.sub_(vae.decode(z.detach(), region=region).flatten())
    y = vae.decode(z, region=region, max_memory=smallest(vae, "decode", z.shape, region=region))
    with pytest.warns(RuntimeWarning, match="backward pass takes that much"):
        y.sum().backward()
    close(z.grad, torch.autograd.grad(vae.decode(z)[(..., *region)].sum(), z)[0])


def test_a_picture_takes_two_slices_in_a_video_model(no_grad):
    vae = least("wan")
    z, region = latents(vae, None), [slice(torch.tensor(3), -4, 1), slice(-500, 500)]
    close(vae.decode(z, region=region), vae.decode(z)[..., 3:-4, :])


@pytest.mark.slow
@needs_the_compiler
def test_compilers_and_transforms_give_the_slice():
    vae = least("wan").requires_grad_(False)
    z, region = wide_latents(vae, 2), (slice(1, 3), slice(4, 7), slice(20, 25))
    expected = vae.decode(z)[(..., *region)]
    close(torch.compile(vae.decode, fullgraph=True, backend="eager")(z, region=region), expected)
    close(torch.func.vjp(lambda z: vae.decode(z, region=region), z)[0], expected)
    close(vae.compile(backend="eager").decode(z, region=region), expected)


@pytest.mark.parametrize(
    ("region", "others", "cause"),
    [
        ((ALL, slice(4, 4), ALL), {}, "empty.*8 rows"),
        ((slice(9, None), ALL, ALL), {}, "empty.*9 frames"),
        ((ALL, ALL, slice(0, 8, 2)), {}, "no step.*columns"),
        ((ALL, slice(None, None, -1), ALL), {}, "no step"),
        ((ALL, ALL, ALL), {"size": (8, 8)}, "either region= or size="),
        ((ALL, ALL), {}, "needs 3 slices"),
        ((0, ALL, ALL), {}, "tuple of slices"),
        (ALL, {}, "tuple of slices"),
        ((ALL, slice(0.5, 4), ALL), {}, "whole numbers"),
    ],
)
def test_a_bad_region_is_refused(region, others, cause):
    vae = least("wan")
    with pytest.raises(vaezoo.VaezooError, match=cause):
        vae.decode(latents(vae), region=region, **others)


def test_only_a_decoding_takes_a_region():
    vae = least("kl")
    with pytest.raises(vaezoo.UsageError, match="for decoding"):
        vae.explain("encode", (1, 3, 32, 32), region=(ALL, ALL))
    with pytest.raises(vaezoo.UsageError, match="goes with latents="):
        vae(noise(1, 3, 32, 32), region=(ALL, ALL))
