"""Each fast route equals the plain maths, and steps aside for whoever watches or wraps a layer."""

import copy

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

import vaezoo
from vaezoo._layers import direct, norms, processor, products, winograd
from vaezoo._passes import planner

from .spies import Operations
from .test_memory import WIDE, smallest
from .zoo import close, every_family, latents, noise, oracle, pixels, small

sides = st.integers(3, 13)
pads = st.tuples(*[st.integers(0, 1)] * 4)


def plain_conv(x, weight, bias, pad, upsample=False, stride=1):
    """In float64. With `upsample`, a side without padding has a halo."""
    x, weight, bias = (t.double() for t in (x, weight, bias))
    x = F.pad(x, pad)
    if upsample:
        x = x.repeat_interleave(2, -1).repeat_interleave(2, -2)[..., 1:-1, 1:-1]
    if x.ndim == 4:
        return F.conv2d(x, weight, bias, stride).float()
    return F.conv3d(x, weight if weight.ndim == 5 else weight[:, :, None], bias, (1, stride, stride)).float()


def operands(height, width, form):
    x = noise(2, 5, *[4] * (form != "image"), height, width)
    return x, noise(6, 5, *[3] * (form == "clip"), 3, 3, seed=2), noise(6, seed=3)


@pytest.mark.parametrize("by_convolution", [False, True])
@pytest.mark.parametrize(("form", "upsample"), [("image", 0), ("image", 1), ("frames", 0), ("frames", 1), ("clip", 0)])
@given(height=sides, width=sides, pad=pads)
def test_kernels_equal_the_plain_convolution(form, upsample, by_convolution, monkeypatch, height, width, pad, no_grad):
    monkeypatch.setattr(winograd.kernel, "SLOW_PRODUCTS", by_convolution)
    x, weight, bias = operands(height, width, form)
    expected = plain_conv(x, weight, bias, pad, upsample)
    kernel, tables = winograd.Winograd(weight, bias, upsample), {}
    for pieces in ([x], x.split(2, -2)):
        close(kernel(pieces, pad, tables), expected)
    close(direct.Direct(weight, bias, (1, 1, 1)[: weight.ndim - 2], 1, upsample)(x, pad), expected)
    close(products.AsStored(weight, bias, (1, 1, 1), upsample)(x, pad), expected)


@pytest.mark.parametrize(("kernel", "stride"), [(1, 1), (3, 1), (3, 2)])
@pytest.mark.parametrize("form", ["image", "frames", "clip"])
@given(height=sides, width=sides, outputs=st.sampled_from([6, 600]))
def test_products_have_the_values_and_gradients_of_a_convolution(form, kernel, stride, height, width, outputs):
    x, pad = operands(height, width, form)[0], (0, kernel // 2) * 2
    inputs = [x, noise(outputs, 5, *[3] * (form == "clip"), kernel, kernel, seed=2), noise(outputs, seed=3)]
    x, weight, bias = (t.requires_grad_() for t in inputs)
    ours = products.AsStored(weight, bias, (1, stride, stride), False)(x, pad)
    found = [(y, *torch.autograd.grad(y.square().mean(), inputs)) for y in (ours, plain_conv(*inputs, pad, 0, stride))]
    for pair in zip(*found):
        close(*pair)


@pytest.mark.parametrize("form", ["image", "frames", "clip"])
@given(height=sides, width=sides, pad=pads)
def test_winograd_has_the_first_and_second_gradients_of_a_convolution(form, monkeypatch, height, width, pad):
    monkeypatch.setattr(winograd.gradient, "_STRIP_BYTES", 1)
    found = []
    for convolve in (lambda *t: winograd.convolve(*t, pad, False), lambda *t: plain_conv(*t, pad)):
        inputs = [t.requires_grad_() for t in operands(height, width, form)]
        first = torch.autograd.grad(convolve(*inputs).square().mean(), inputs)
        again = torch.autograd.grad(convolve(*inputs).square().mean(), inputs, create_graph=True)
        found.append([*first, *torch.autograd.grad(sum(g.square().sum() for g in again), inputs)])
    for ours, theirs in zip(*found):
        close(ours, theirs)


@every_family
def test_wide_models_take_the_fast_routes_and_match_diffusers(kind, monkeypatch):
    monkeypatch.setattr(planner, "CPU_BAND", 1 << 18)
    vae = small(kind, **WIDE[kind])
    x = pixels(vae, 9, batch=1, latent=(9, 11) if vae.causal else (17, 19))
    with torch.no_grad():
        expected = oracle(vae)(x).sample
    for recording in (False, True):
        with torch.set_grad_enabled(recording), Operations() as seen:
            close(vae(x)[0], expected, 1e-4)
        assert seen.count("embedding_bag") or not winograd.kernel._X86


@every_family
def test_bfloat16_is_as_accurate_as_in_diffusers(kind, no_grad):
    vae = small(kind)
    z = latents(vae, 3, latent=(8, 8))
    exact, theirs = vae.decode(z), oracle(vae).bfloat16().decode(z.bfloat16()).sample
    for recording in (False, True):
        with torch.set_grad_enabled(recording):
            assert (vae.bfloat16().decode(z) - exact).abs().mean() <= 1.1 * (theirs - exact).abs().mean()


@pytest.mark.parametrize("recording", [False, True])
def test_group_norm_is_exact_far_from_zero(recording):
    vae = small("kl")
    with torch.no_grad():
        vae.decoder.conv_in.bias.add_(100)
        vae.decoder.up_blocks[-1].resnets[-1].conv2.bias.add_(100)
    z = latents(vae, batch=1, latent=(64, 64))
    exact = copy.deepcopy(vae).double().decode(z).float()
    with torch.set_grad_enabled(recording):
        close(vae.decode(z), exact, 1e-4)


@every_family
def test_a_weight_edited_in_place_shows_in_the_next_call(kind, no_grad):
    vae = small(kind, **WIDE[kind])
    z = latents(vae, 1, batch=1, latent=(16, 16))
    before = vae.decode(z)
    for weight in vae.decoder.parameters():
        weight.data.mul_(0.9)  # Through .data, which leaves no trace in the version counter.
    assert not torch.allclose(vae.decode(z), before)
    close(vae.decode(z), oracle(vae).decode(z).sample, 1e-4)


@pytest.mark.parametrize(("kind", "frames"), [("kl", 1), ("dc", 1), ("wan22", 1), ("wan", 9), ("cogvideox", 9)])
def test_hooks_on_layers_fire_and_change_nothing(kind, frames, no_grad):
    vae = small(kind)
    x = pixels(vae, frames, latent=(5, 3))
    expected, fired = vae(x)[0], set()
    kinds = (torch.nn.Conv2d, torch.nn.Conv3d, torch.nn.Linear, torch.nn.GroupNorm, norms.PixelNorm, norms.RMSNorm)
    layers = {m for name, m in vae.named_modules() if isinstance(m, kinds) and (frames > 1 or "time_conv" not in name)}
    for layer in layers:
        layer.register_forward_hook(lambda module, args, y: fired.add(module))
    budget = max(smallest(vae, "encode", x.shape), smallest(vae, "decode", vae.latent_shape(x.shape)))
    for options in ({}, {"max_memory": budget}):
        fired.clear()
        close(vae(x, **options)[0], expected)
        assert fired == layers


def test_a_hook_on_a_block_sees_whole_tensors(no_grad):
    vae, seen = small("kl"), []
    vae.decoder.mid_block.register_forward_hook(lambda module, args, y: seen.append(y.clone()))
    vae.decode(latents(vae))
    assert [y.shape for y in seen] == [(2, 16, 4, 6)]
    with pytest.raises(vaezoo.UsageError, match="block is hooked"):
        vae.decode(latents(vae), max_memory="1GiB")


@pytest.mark.parametrize(
    ("device", "dtype", "cudnn", "expected"),
    [
        ("cuda", torch.bfloat16, 91002, True),
        ("cuda", torch.bfloat16, 91500, False),
        ("cuda", torch.float32, 91002, False),
        ("mps", torch.float32, 0, True),
    ],
)
def test_video_takes_2d_kernels_where_3d_ones_are_broken(device, dtype, cudnn, expected):
    assert direct.distrusts_conv3d(torch.device(device), dtype, cudnn) == expected


@pytest.mark.parametrize(
    ("features", "slow_products", "bfloat16"),
    [
        pytest.param("avx2 sse4a", False, False, id="zen-3"),
        pytest.param("avx512_f avx512_bf16 sse4a", True, True, id="zen-4"),
        pytest.param("avx512_f", False, False, id="ice-lake"),
        pytest.param("avx512_f avx512_bf16 amx_bf16", False, True, id="sapphire-rapids"),
        pytest.param("neon bf16", False, True, id="graviton-3"),
    ],
)
def test_routes_follow_the_processors_features(features, slow_products, bfloat16):
    features = dict.fromkeys(features.split(), True)
    assert (processor.has_slow_products(features), processor.has_bfloat16(features)) == (slow_products, bfloat16)


@pytest.mark.parametrize("kind", ["wan22", "cogvideox"])
@pytest.mark.parametrize("recording", [False, True])
def test_no_5d_tensor_is_padded_and_no_global_flag_is_set(kind, recording):
    vae = small(kind)
    with torch.set_grad_enabled(recording), Operations() as seen:
        vae(pixels(vae, 9))
    assert all(args[0].ndim == 4 for name, args in seen.calls if name == "constant_pad_nd")
    assert not torch.backends.cudnn.benchmark
