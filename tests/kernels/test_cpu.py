"""The CPU's kernels equal the plain maths, and each processor gets the ones meant for it."""

import copy
import functools

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import vaezoo
from tests.entries import ENTRIES
from tests.spies import Operations
from tests.zoo import (
    WIDE,
    close,
    decoded_by_diffusers,
    every_one_in_diffusers,
    latents,
    noise,
    oracle,
    pixels,
    small,
    to_diffusers,
)
from vaezoo._kernels import devices
from vaezoo._kernels.convolution import ConvSpec
from vaezoo._kernels.cpu import matmul, onednn, upsampler, winograd
from vaezoo._kernels.recompute import saving_only_inputs
from vaezoo._kernels.torch.convolution import DirectConv
from vaezoo._kernels.torch.padding import zero_padded
from vaezoo._measure import peak_memory
from vaezoo._ops import conv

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


def convolved(kind, x, weight, bias, pad, upsample=False, stride=1, pieces=None, **spec):
    expected = plain_conv(x, weight, bias, pad, upsample, stride).shape
    strides = (1, stride, stride)[2 - weight.ndim :]
    kernel = kind(ConvSpec(weight.shape, strides, 1, upsample, x.shape, expected, x.dtype, x.device, **spec), x.dtype)
    return kernel(pieces or [x], kernel.prepare(weight), bias, pad, {})


@pytest.mark.parametrize("features", ["zen-3", "zen-4"])
@pytest.mark.parametrize("upsample", [False, True])
@pytest.mark.parametrize("form", ["image", "frames", "clip"])
@given(height=sides, width=sides, pad=pads)
def test_kernels_equal_the_plain_convolution(
    form, upsample, features, processor, monkeypatch, height, width, pad, no_grad
):
    processor(features)
    monkeypatch.setattr(winograd.kernel, "STRIP_BYTES", 1)
    x, weight, bias = operands(height, width, form)
    expected = plain_conv(x, weight, bias, pad, upsample)
    close(convolved(winograd.WinogradBands, x, weight, bias, pad, upsample, pieces=x.split(2, -2)), expected)
    kinds = [winograd.WinogradStrips, DirectConv, onednn.ChannelsLastConv, matmul.MatmulConv]
    for inner in (onednn.ChannelsLastConv, onednn.PackedConv):
        kinds.append(functools.partial(upsampler.PhaseUpsampler, inner=inner) if upsample else inner)
    for kind in kinds:
        close(convolved(kind, x, weight, bias, pad, upsample), expected)


@pytest.mark.parametrize("form", ["image", "clip"])
@pytest.mark.parametrize("kind", [winograd.WinogradBands, matmul.MatmulConv])
@pytest.mark.parametrize("side", [4, 12])
def test_wide_layers_avoid_mkl_where_it_is_slow_without_a_copy_of_all_their_weights(kind, form, side, processor):
    processor("zen-4")
    frames = [3] * (form == "clip")
    x, weight, bias = noise(1, 260, *frames, side, side), noise(272, 260, *frames, 3, 3, seed=2) / 50, noise(272)
    with Operations() as seen:
        y = convolved(kind, x, weight, bias, (1, 1, 1, 1))
    close(y, plain_conv(x, weight, bias, (1, 1, 1, 1)))
    assert seen.count("_linear_pointwise")
    assert not seen.count("mkldnn_convolution") + seen.count("bmm") + seen.count("addmm")


def test_padding_a_lone_frame_keeps_channels_last():
    x = noise(1, 6, 5, 4).movedim(-1, 1).unsqueeze(2)
    assert zero_padded(x, (0, 0, 1, 0)).stride(1) == 1


def test_a_recomputed_formula_sees_the_strides_of_its_input():
    x, strides = noise(1, 6, 5, 4).movedim(-1, 1).requires_grad_(), []

    def formula(x):
        strides.append(x.stride())
        return x.sin()

    saving_only_inputs(formula, formula, x).sum().backward()
    assert strides == [x.stride()] * 2


@pytest.mark.parametrize(("kernel", "stride"), [(1, 1), (3, 1), (3, 2)])
@pytest.mark.parametrize("form", ["image", "frames", "clip"])
@given(height=sides, width=sides, outputs=st.sampled_from([6, 600]))
def test_products_have_the_values_and_gradients_of_a_convolution(form, kernel, stride, height, width, outputs):
    x, pad = operands(height, width, form)[0], (0, kernel // 2) * 2
    inputs = [x, noise(outputs, 5, *[3] * (form == "clip"), kernel, kernel, seed=2), noise(outputs, seed=3)]
    inputs = [t.requires_grad_() for t in inputs]
    results = convolved(matmul.MatmulConv, *inputs, pad, False, stride), plain_conv(*inputs, pad, False, stride)
    for pair in zip(*[(y, *torch.autograd.grad(y.square().mean(), inputs)) for y in results]):
        close(*pair)


@pytest.mark.parametrize(("form", "upsample"), [("image", False), ("image", True), ("frames", False), ("clip", False)])
@pytest.mark.parametrize("kernels", ["c_kernels", "without_c"])
@pytest.mark.quick_cases("c_kernels|without_c-clip")
@given(height=sides, width=sides, pad=pads)
def test_winograd_has_the_first_and_second_gradients_of_a_convolution(
    form, upsample, kernels, request, monkeypatch, height, width, pad
):
    request.getfixturevalue(kernels)
    monkeypatch.setattr(winograd.kernel, "STRIP_BYTES", 1)
    found = []
    for convolve in (functools.partial(convolved, winograd.WinogradWithGradients), plain_conv):
        inputs = [t.requires_grad_() for t in operands(height, width, form)]
        first = torch.autograd.grad(convolve(*inputs, pad, upsample).square().mean(), inputs)
        again = torch.autograd.grad(convolve(*inputs, pad, upsample).square().mean(), inputs, create_graph=True)
        found.append([*first, *torch.autograd.grad(sum(g.square().sum() for g in again), inputs)])
    for ours, theirs in zip(*found):
        close(ours, theirs)


@every_one_in_diffusers
@pytest.mark.parametrize("features", ["zen-3", "zen-4", "graviton-3"])
@pytest.mark.quick_cases("zen-3-kl")
def test_wide_models_match_diffusers_through_each_processors_kernels(kind, features, processor, without_c):
    processor(features)
    vae = small(kind, **WIDE[kind])
    # Winograd is chosen only if its transformed weights are no larger than the largest activation or weight.
    x = pixels(vae, 9, batch=1, latent=(11, 12) if vae.arch.timing.grows else (7, 6) if vae.causal else (17, 19))
    with torch.no_grad():
        encoded = oracle(vae).encode(to_diffusers(vae, x))[0]
        expected = decoded_by_diffusers(vae, encoded.mode() if vae.arch.variational else encoded)
    for recording in (False, True):
        with torch.set_grad_enabled(recording), Operations() as seen:
            close(vae(x)[0], expected, 1e-4)
        assert bool(seen.count("embedding_bag")) == (features != "graviton-3")  # Winograd's transforms.
        assert bool(seen.count("mkldnn_convolution")) == (features == "zen-4")  # Its products, where MKL is slow.


@pytest.mark.parametrize(
    ("features", "dtype"),
    [
        ("zen-3", torch.float32),
        ("ice-lake", torch.float32),
        ("zen-4", torch.bfloat16),
        ("sapphire-rapids", torch.bfloat16),
        ("graviton-3", torch.bfloat16),
    ],
)
def test_bfloat16_is_multiplied_as_it_is_only_where_there_are_instructions(features, dtype, processor, no_grad):
    processor(features)
    vae = small("kl").bfloat16()
    with Operations() as seen:
        assert vae.decode(latents(vae)).dtype == torch.bfloat16
    assert {args[1].dtype for name, args in seen.calls if name in ("convolution", "mm", "addmm")} == {dtype}


@pytest.mark.parametrize("distrusted", [False, True])
def test_video_takes_2d_kernels_where_3d_ones_are_broken(distrusted, monkeypatch, no_grad):
    vae = small("wan")
    z = latents(vae, 3)
    expected = vae.decode(z)
    monkeypatch.setattr(devices, "distrusts_conv3d", lambda device, dtype: distrusted)
    with vaezoo.backend("torch"), Operations() as seen:
        close(vae.decode(z), expected)
    assert any(args[1].ndim == 5 for name, args in seen.calls if name == "convolution") != distrusted


@every_one_in_diffusers
def test_bfloat16_is_as_accurate_as_in_diffusers(kind, no_grad):
    vae = small(kind)
    z = latents(vae, 3, latent=(8, 8))
    exact, theirs = vae.decode(z), decoded_by_diffusers(vae, z.bfloat16())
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


@every_one_in_diffusers
def test_a_weight_edited_in_place_shows_in_the_next_call(kind, no_grad):
    vae = small(kind, **WIDE[kind])
    z = latents(vae, ENTRIES[kind].fewest_latent_frames_in_diffusers, batch=1, latent=(16, 16))
    before = vae.decode(z)
    for weight in vae.decoder.parameters():
        weight.data.mul_(0.9)  # Through .data, which leaves no trace in the version counter.
    assert not torch.allclose(vae.decode(z), before)
    close(vae.decode(z), decoded_by_diffusers(vae, z), 1e-4)


@pytest.mark.parametrize("kind", ["wan22", "cogvideox"])
@pytest.mark.parametrize("recording", [False, True])
def test_no_5d_tensor_is_padded_and_no_global_flag_is_set(kind, recording):
    vae = small(kind)
    with torch.set_grad_enabled(recording), Operations() as seen:
        vae(pixels(vae, 9))
    assert all(args[0].ndim == 4 for name, args in seen.calls if name == "constant_pad_nd")
    assert not torch.backends.cudnn.benchmark


@pytest.mark.parametrize("kind", ["kl", "wan"])
@pytest.mark.slow
def test_a_training_step_peaks_below_diffusers(kind):
    vae = small(kind, **WIDE[kind])
    x = pixels(vae, 5, batch=1, latent=(12, 12) if vae.causal else (24, 24))
    ours, theirs = (peak_memory(lambda m=model: m(x)[0].square().mean().backward())[0] for model in (vae, oracle(vae)))
    assert ours <= theirs


@pytest.mark.parametrize("backend", ["torch", "cpu"])
@pytest.mark.parametrize("frames", [1, 2, 3])
def test_a_short_clips_upsampler_has_the_right_gradient_in_bfloat16(frames, backend, processor):
    processor("zen-4")
    torch.manual_seed(0)
    layer, x = nn.Conv3d(32, 32, 3, padding=(0, 1, 1)), noise(2, 32, frames + 2, 4, 4)
    found = []
    for dtype in (torch.float32, torch.bfloat16):
        with vaezoo.backend(backend), Operations() as seen:
            y = conv(layer.to(dtype), x.to(dtype), upsample=True)
        found.append(torch.autograd.grad(y.square().sum(), layer.weight)[0].float())
    close(found[1], found[0], 0.03)
    # Only processors with AVX-512 bf16 show the fault in the values, so the call itself is checked too.
    transposes_in_3d = any(args[1].ndim == 5 and args[6] for name, args in seen.calls if name == "convolution")
    assert transposes_in_3d == (frames == 3)
