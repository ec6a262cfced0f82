"""Bounded memory: the same values, within the budget, and estimates that can be trusted."""

import numpy as np
import pytest
import torch

import vaezoo
from benchmarks import contenders, rows
from tests.entries import ENTRIES
from tests.spies import Operations, peak_of_live_tensors
from tests.zoo import (
    FAMILIES,
    WIDE,
    both_ways,
    call,
    case,
    cases,
    close,
    every_causal,
    every_family,
    gradients,
    input_for,
    latents,
    lengthened,
    loss_of,
    on,
    pixels,
    same_gradients,
    settled,
    small,
    smallest,
    working_memory,
)
from vaezoo import _ops
from vaezoo._kernels import devices
from vaezoo._kernels.torch import attention
from vaezoo._measure import peak_memory
from vaezoo._run import limits
from vaezoo._run.options import parse_bytes

FIRST_FOUR = ["kl", "wan", "cogvideox", "dc"]


@pytest.mark.parametrize(
    ("kind", "direction"),
    [(kind, "decode") if kind in FAMILIES else case(kind, "decode") for kind in ENTRIES]
    + [case(kind, "encode") for kind in ENTRIES],
)
@pytest.mark.quick_cases("kl|wan-encode|dc|taesd|ltx")
def test_every_budget_gives_the_plain_values(kind, direction):
    vae = small(kind)
    x = input_for(vae, direction, latent=(7, 5))
    plain = call(vae, direction, x).detach()
    with torch.no_grad():
        least = smallest(vae, direction, x.shape)
        for budget in (least, 2 * least, "1GiB"):
            close(call(vae, direction, x, max_memory=budget), plain)
        with Operations() as seen, pytest.raises(vaezoo.BudgetError):
            call(vae, direction, x, max_memory=least - 1)
    assert not seen.count("convolution")


@pytest.mark.parametrize(
    ("kind", "wide", "dtype", "latent"),
    cases(
        [
            *((kind, False, torch.float32, (24, 32)) for kind in ("kl", "wan", "wan22", "cogvideox", "dc", "dc-bn")),
            *((kind, True, torch.float32, (16, 12)) for kind in WIDE),
            *((kind, False, torch.bfloat16, (32, 24)) for kind in FIRST_FOUR),
            *((kind, True, torch.float32, (3, 4)) for kind in FIRST_FOUR),
            ("kl", False, torch.float64, (20, 20)),
        ]
    ),
    ids=str,
)
@both_ways
@pytest.mark.quick_cases("kl-True|encode-wan-False-torch.float32")
def test_the_estimate_bounds_the_measured_peak_closely(
    kind, wide, dtype, latent, direction, processor, threads, no_grad
):
    processor("zen-3")
    threads(1)
    vae = small(kind, **(WIDE[kind] if wide else {})).to(dtype)
    x = input_for(vae, direction, 4 if kind == "cogvideox" and direction == "decode" else 3, batch=1, latent=latent).to(
        dtype
    )
    free, least = vae.estimate_memory(direction, x.shape), smallest(vae, direction, x.shape)
    for budget in (None, (free + least) // 2, least):
        estimate = vae.estimate_memory(direction, x.shape, budget)
        measured = working_memory(vae, direction, x, max_memory=budget)
        assert measured <= estimate <= min(1.3 * measured, budget or estimate), (budget, estimate / measured)


@on("kl", "dc", "wan", "cogvideox")
@pytest.mark.parametrize(
    ("features", "count", "dtype"),
    [
        ("zen-4", 1, torch.float32),
        pytest.param("zen-4", 2, torch.float32, marks=pytest.mark.slow),
        pytest.param("ice-lake", 16, torch.float32, marks=pytest.mark.slow),
        pytest.param("zen-4", 2, torch.bfloat16, marks=pytest.mark.slow),
    ],
    ids=str,
)
@pytest.mark.quick_cases("kl")
def test_a_budget_is_a_bound_with_each_processors_kernels_and_any_threads(
    kind, features, count, dtype, processor, threads, no_grad
):
    processor(features)
    threads(count)
    vae = small(kind, **(WIDE[kind] if dtype == torch.float32 else {})).to(dtype)
    z = latents(vae, 1, batch=1, latent=(32, 32) if count < 16 else (12, 12)).to(dtype)
    free, least = vae.estimate_memory("decode", z.shape), smallest(vae, "decode", z.shape)
    for budget in (max(free, least), (free + least) // 2 + 1, least):
        assert working_memory(vae, "decode", z, max_memory=max(budget, least)) <= max(budget, least)


@pytest.mark.parametrize(("latent", "count"), [((4, 4), 16), ((12, 12), 2), ((32, 32), 2)], ids=str)
@pytest.mark.quick_cases("-16")
def test_the_estimate_bounds_the_products_of_wide_layers_where_mkl_is_slow(latent, count, processor, threads, no_grad):
    processor("zen-4")
    threads(count)
    vae = small("kl", block_out_channels=(32, 32, 288))
    z = latents(vae, batch=1, latent=latent)
    for _ in ("plain", "prepacked"):
        assert working_memory(vae, "decode", z) <= vae.estimate_memory("decode", z.shape)
        vae.prepack().decode(z)


@every_causal
@both_ways
@pytest.mark.quick_cases("encode")
def test_working_memory_is_flat_in_clip_length(kind, direction, no_grad):
    vae = small(kind)
    lengths = (settled(vae, 13), 71) if kind.startswith("ltx") else (lengthened(vae, 7), lengthened(vae, 41))
    short, long = (
        working_memory(vae, direction, input_for(vae, direction, n, batch=1, latent=(4, 4))) for n in lengths
    )
    # Attention's keys and values are there as the old cache, as the new one, and as tokens.
    attention = 3 * ENTRIES[kind].cache_growth * 4 * 4 * 4 * (lengths[1] - lengths[0])
    assert long <= 1.05 * short + attention


@pytest.mark.parametrize("name", [rows.FLUX, rows.QWEN, rows.WAN21, rows.COG, rows.DC])
@both_ways
@pytest.mark.slow
def test_the_default_plan_needs_less_than_diffusers(name, direction):
    row = rows.Row("memory", name, direction, (9, 256, 256) if name in (rows.WAN21, rows.COG) else (512, 512), 1)
    vae = contenders.ours(row, "meta", torch.float32)
    x, theirs = contenders.input_of(vae, row), contenders.call(contenders.theirs(vae), direction)
    assert peak_of_live_tensors(lambda: theirs(x)) >= vae.to_empty(device="cpu").estimate_memory(direction, x.shape)


@on("wan", "ltx")
@pytest.mark.slow
def test_a_stream_works_in_the_least_budget_of_decode(kind, no_grad):
    vae = small(kind)
    z = latents(vae, 2, batch=1, latent=(48, 16))
    budget = smallest(vae, "decode", z.shape)
    peak, pieces = peak_memory(lambda: list(vae.decode_stream(z, max_memory=budget)))
    close(torch.cat(pieces, 2), vae.decode(z))
    assert peak - sum(piece.nbytes for piece in pieces) <= budget
    assert len(pieces) == 1
    with torch.enable_grad(), pytest.raises(vaezoo.BudgetError) as in_chunks:  # With gradients, it keeps its chunks.
        vae.decode_stream(z, max_memory=budget)
    assert len(list(vae.decode_stream(z, max_memory=in_chunks.value.minimum))) > 1


@pytest.mark.parametrize("path", ["conv_in", "conv_norm_out", "conv_act"])
@pytest.mark.slow
def test_a_hook_that_only_watches_does_not_multiply_the_least_budget_by_the_batch(path, no_grad):
    vae = small("kl")
    z = latents(vae, batch=8, latent=(16, 16))
    expected, seen = vae.decode(z), []
    layer = vae.decoder.get_submodule(path)
    layer.register_forward_hook(lambda module, args, y: seen.append(len(y)))
    budget = smallest(vae, "decode", z.shape)
    assert budget < 2 * smallest(vae, "decode", z[:1].shape)
    assert working_memory(vae, "decode", z, max_memory=budget) <= budget
    close(vae.decode(z, max_memory=budget), expected)
    assert set(seen) == {1}
    layer.register_forward_hook(lambda module, args, y: y - y.mean(0))
    with pytest.raises(vaezoo.UsageError, match=f"decoder.{path} has a hook that changes its values"):
        vae.decode(z, max_memory=budget)


@every_causal
def test_steps_and_streams_keep_to_a_budget(kind, no_grad):
    vae = small(kind)
    z = latents(vae, 5 if kind == "cogvideox" else lengthened(vae, 6), batch=1, latent=(8, 12))
    whole, (head, cache) = vae.decode(z), vae.decode_step(z[:, :, :3], {})
    for run in (
        lambda budget: [head, vae.decode_step(z[:, :, 3:], cache, last=settled(vae, 0) > 0, max_memory=budget)[0]],
        lambda budget: list(vae.decode_stream(z, max_memory=budget)),
    ):
        with pytest.raises(vaezoo.BudgetError) as error:
            run(1)
        peak, parts = peak_memory(lambda: run(error.value.minimum))  # noqa: B023
        close(torch.cat(parts, 2), whole)
        assert peak - sum(part.nbytes for part in parts if part is not head) <= error.value.minimum


@both_ways
@pytest.mark.slow
def test_windows_keep_to_a_budget(direction, no_grad):
    vae = small("hunyuan")
    x = input_for(vae, direction, 9, batch=1, latent=(12, 12))
    least = smallest(vae, direction, x.shape, window=(8, 4))
    assert working_memory(vae, direction, x, window=(8, 4), max_memory=least) <= least
    close(call(vae, direction, x, window=(8, 4), max_memory=least), call(vae, direction, x, window=(8, 4)))
    with pytest.raises(vaezoo.BudgetError, match=str(least)):
        call(vae, direction, x, window=(8, 4), max_memory=least - 1)


@every_family
@pytest.mark.quick_cases("kl")
def test_gradients_survive_a_budget(kind):
    vae = small(kind).to(torch.float64 if kind == "hunyuan" else torch.float32)  # Its narrow groups amplify rounding.
    x, found = pixels(vae), []
    for budget in (None, (2 << 20) * vae.dtype.itemsize):
        vae.zero_grad()
        loss_of(*vae(x, max_memory=budget)).backward()
        found.append(gradients(vae))
    same_gradients(*found)


@pytest.mark.parametrize(
    ("kind", "wrap"),
    cases(
        [
            *((kind, "both") for kind in (*FAMILIES, "wan22", "ltx2") if not small(kind).arch.tiled),
            *((kind, wrap) for kind in ("kl", "ltx2") for wrap in ("width", "height")),
        ]
    ),
)
@pytest.mark.quick_cases("kl")
def test_with_wrapping_a_rolled_input_gives_a_rolled_output(kind, wrap, no_grad):
    vae, axes = small(kind), {"width": [-1], "height": [-2], "both": [-2, -1]}[wrap]
    x, z, f = pixels(vae), latents(vae), vae.spatial_factor

    def roll(t, shift):
        return t.roll([shift] * len(axes), axes)

    y = vae.decode(z, wrap=wrap)
    close(vae.decode(roll(z, 1), wrap=wrap), roll(y, f))
    close(vae.encode(roll(x, f), wrap=wrap).mean, roll(vae.encode(x, wrap=wrap).mean, 1))
    close(vae.decode(z, wrap=wrap, max_memory=smallest(vae, "decode", z.shape, wrap=wrap)), y)
    assert (y - vae.decode(z)).abs().max() > 1e-3


@pytest.mark.parametrize("kind", ["kl", "dc"])
@pytest.mark.parametrize("latent", [(4, 6), (2, 2)])
def test_wrapping_is_circular_padding_and_has_its_gradients(kind, latent):
    vae, circular = small(kind), small(kind)
    for module in circular.decoder.modules():
        if isinstance(module, torch.nn.Conv2d):
            module.padding_mode = "circular"
    z = latents(vae, latent=latent)
    ours, theirs = vae.decode(z, wrap="both"), circular.decode(z)
    close(ours, theirs)
    for y in (ours, theirs):
        loss_of(y).backward()
    same_gradients(gradients(vae), gradients(circular))


@pytest.fixture
def without_fused_attention(monkeypatch):
    """As on a device that has no such kernel. The meta device otherwise stands for one that has."""
    monkeypatch.setattr(attention, "_has_fused_kernel", lambda *_: False)


@pytest.mark.parametrize(
    ("name", "direction", "shape", "recording"),
    [
        ("flux1-vae", "decode", (8, 16, 128, 128), False),
        ("flux1-vae", "decode", (8, 16, 128, 128), True),
        ("flux1-vae", "decode", (1, 16, 384, 384), False),
        ("cogvideox-5b-vae", "encode", (1, 3, 1, 2048, 2048), False),
        ("cogvideox-5b-vae", "decode", (1, 16, 3, 135, 240), False),
    ],
)
@pytest.mark.slow
@pytest.mark.usefixtures("without_fused_attention")
def test_no_tensor_reaches_two_to_the_31(name, direction, shape, recording):
    vae, x = vaezoo.create(name, device="meta"), torch.empty(shape, device="meta")
    with torch.set_grad_enabled(recording), Operations() as seen:
        y = call(vae, direction, x)
    assert y.shape == (vae.latent_shape if direction == "encode" else vae.pixel_shape)(shape)
    assert seen.largest < 2**31


def test_attention_never_builds_all_its_scores(without_fused_attention):
    x = torch.empty(1, 8, 256, 256, device="meta")
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH), Operations() as seen:
        assert _ops.softmax_attention(x, x, x).shape == x.shape
    assert seen.largest <= attention.MAX_SCORES


@every_family
@pytest.mark.quick_cases("kl")
def test_a_pass_that_would_not_fit_in_free_memory_goes_lean_by_itself(kind, monkeypatch, no_grad):
    vae = small(kind)
    z = latents(vae, latent=(24, 24))
    plain = vae.decode(z)
    free = (smallest(vae, "decode", z.shape) + vae.estimate_memory("decode", z.shape)) // 2
    assert working_memory(vae, "decode", z) > free * limits.HEADROOM
    monkeypatch.setattr(devices, "free_memory", lambda device: free)
    assert working_memory(vae, "decode", z) <= free
    close(vae.decode(z), plain)


@every_family
def test_the_output_goes_to_the_device_asked_for(kind):
    vae = small(kind)
    for recording in (False, True):
        with torch.set_grad_enabled(recording):
            assert vae.decode(latents(vae), output_device="meta").is_meta


@pytest.mark.parametrize(
    ("text", "size"),
    [
        ("1GiB", 2**30),
        ("1.5 gb", 15 * 10**8),
        ("512MiB", 2**29),
        ("99", 99),
        (np.int64(5), 5),
        (10**400, 2**62),
        (7e3, 7000),
    ],
)
def test_budgets_are_bytes_or_text(text, size):
    assert parse_bytes(text) == size


@pytest.mark.parametrize("options", [{"max_memory": "lots"}, {"max_memory": -1}, {"max_memory": True}, {"wrap": "x"}])
def test_a_wrong_option_is_named(options):
    vae = small("kl")
    with pytest.raises(vaezoo.UsageError, match=next(iter(options))):
        vae.decode(latents(vae), **options)
