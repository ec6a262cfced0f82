"""Shapes, dtypes, the posterior and latent scaling: what holds of every model's calls."""

import copy
import pickle

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils import _pytree

import vaezoo
from tests.entries import ENTRIES
from tests.spies import Operations
from tests.zoo import close, every_causal, every_family, every_model, latents, noise, pixels, small

pytestmark = pytest.mark.usefixtures("no_grad")


@every_model
@pytest.mark.filterwarnings("ignore:With trained weights")
@given(frames=st.integers(1, 20), height=st.integers(1, 21), width=st.integers(1, 21))
@pytest.mark.quick_cases("kl")
def test_any_size_comes_back_or_is_refused(kind, frames, height, width):
    vae = small(kind)
    height, width = (n + vae.spatial_factor * (ENTRIES[kind].least_side - 1) for n in (height, width))
    x = noise(1, vae.pixel_channels, *[frames] * vae.causal, height, width)
    z = vae.encode(x, pad=True).mode()
    assert z.shape == vae.latent_shape(x.shape, pad=True)
    y = vae.decode(z)
    assert y.shape == vae.pixel_shape(z.shape)
    close(vae.decode(z, size=x.shape[2:]), y[(..., *(slice(n) for n in x.shape[2:]))])
    if y.shape == x.shape:
        assert vae.encode(x).mode().shape == vae.latent_shape(x.shape)
    else:
        with pytest.raises(vaezoo.ShapeError, match="pad=True"):
            vae.encode(x)


@every_family
@pytest.mark.parametrize("recording", [False, True])
def test_padding_repeats_the_edges(kind, recording):
    vae = small(kind)
    x = noise(1, vae.pixel_channels, *[14] * vae.causal, 7, 14)
    padded = torch.nn.functional.pad(
        x, (0, 2, 0, 1, *[0, vae.arch.timing.next_safe(14) - 14] * vae.causal), mode="replicate"
    )
    with torch.set_grad_enabled(recording):
        close(vae.encode(x, pad=True).mean, vae.encode(padded).mean)
        assert vae(x, pad=True)[0].shape == x.shape


@pytest.mark.parametrize(
    ("name", "shape", "words"),
    [
        ("wan2.1-vae", (1, 3, 31, 8, 8), "29 and 33"),
        ("wan2.1-vae", (1, 3, 3, 8, 8), "1 and 5"),
        ("cogvideox-2b-vae", (1, 3, 13, 8, 8), "9 and 17"),
        ("flux1-vae", (1, 3, 37, 45), "multiples of 8.*32x40 or 40x48"),
        ("wan2.2-vae", (1, 3, 40, 40), "multiples of 16"),
        ("dc-ae-f32c32-sana-1.0", (1, 3, 37, 45), "multiples of 32"),
        ("sd15-vae", (1, 3, 2, 64), "at least 8x8"),
        ("sd15-vae", (3, 8, 8), r"\(B, C, H, W\)"),
        ("sd15-vae", (1, 3, 1, 8, 8), r"\(B, C, H, W\)"),
        ("qwen-image-layered-vae", (1, 3, 8, 8), "4 channels.*has 3"),
        ("qwen-image-2.1-vae", (1, 4, 5, 16, 16), "a single frame"),
        ("hunyuan-video-vae", (1, 3, 8, 16, 16), "5 and 9"),
        ("qwen-image-vae", (0, 3, 8, 8), "empty"),
    ],
)
def test_a_wrong_shape_gets_one_line_before_any_work(name, shape, words):
    vae, x = vaezoo.create(name, device="meta"), torch.zeros(shape)
    with Operations() as seen, pytest.raises(vaezoo.ShapeError, match=words) as error:
        vae.encode(x)
    assert not seen.calls
    assert "\n" not in str(error.value)


@every_family
def test_wrong_latents_and_dtypes_are_named(kind):
    vae = small(kind)
    with pytest.raises(vaezoo.ShapeError, match=f"{vae.latent_channels} channels.*has 48"):
        vae.decode(torch.zeros(1, 48, 4, 4))
    with pytest.raises(vaezoo.ShapeError, match=r"torch\.uint8"):
        vae.encode(pixels(vae).byte())
    with pytest.raises(vaezoo.ShapeError, match=r"posterior\.sample"):
        vae.decode(vae.encode(pixels(vae)))
    with pytest.raises(vaezoo.ShapeError, match="must lie within"):
        vae.decode(latents(vae), size=(99, 99))


def test_cogvideox_warns_of_ghosting_counts():
    vae = small("cogvideox")
    with pytest.warns(UserWarning, match="16 frames opens ghosted.*9 and 17"):
        assert vae(pixels(vae, 16))[0].shape[2] == 16


@every_causal
@pytest.mark.parametrize("recording", [False, True])
def test_images_are_independent_and_use_2d_kernels(kind, recording):
    vae = small(kind).requires_grad_(False)
    x = pixels(vae, None, batch=3).requires_grad_(recording)
    with torch.set_grad_enabled(recording), Operations() as seen:
        y, posterior = vae(x)
    kernels = [args[1].shape for name, args in seen.calls if name == "convolution" and args[0].shape[-1] > 1]
    assert kernels
    assert all(len(shape) == 4 for shape in kernels)
    close(posterior.mean, torch.cat([vae.encode(one[None, :, None]).mean[:, :, 0] for one in x]))
    assert y.shape == x.shape


@every_family
@pytest.mark.parametrize("recording", [False, True])
def test_float16_overflow_is_no_silent_black_image(kind, recording):
    vae = small(kind)
    next(vae.encoder.parameters()).mul_(2e5)
    x = pixels(vae, 9)
    assert vae(x)[0].isfinite().all()
    with torch.set_grad_enabled(recording), pytest.raises(vaezoo.PrecisionError, match="bfloat16"):
        vae.half()(x)


@pytest.mark.parametrize("autocast", [False, True])
def test_dc_attention_sums_in_float32(autocast):
    attention = small("dc").encoder.down_blocks[2][0].attn
    x = noise(1, 16, 32, 32) * 500
    expected = attention(x) - x
    with torch.autocast("cpu", torch.float16, enabled=autocast):
        y = attention(x) if autocast else attention.half()(x.half())
    assert (y.float() - x - expected).abs().max() <= 0.25  # float16 steps by 0.25 at 500.


@every_family
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_inputs_are_cast_to_the_model(kind, dtype):
    vae = small(kind)
    z = latents(vae)
    expected = vae.decode(z)
    y = vae.to(dtype).decode(z)
    assert y.dtype == dtype
    assert y.is_contiguous()
    assert (y - expected).abs().mean() < (0.02 if dtype == torch.bfloat16 else 1e-6)


@every_model
def test_the_posterior_is_alike_in_every_family(kind):
    vae = small(kind)
    posterior = vae.encode(pixels(vae))
    leaves, spec = _pytree.tree_flatten(posterior)
    assert type(_pytree.tree_unflatten(leaves, spec)) is type(posterior)
    assert [leaf.shape for leaf in leaves] == [posterior.sample().shape] * 2
    if kind.startswith(("dc", "tae")):
        assert torch.equal(posterior.sample(), posterior.mode())
        assert posterior.kl().tolist() == [0, 0]
    else:
        normal = torch.distributions.Normal
        close(
            posterior.kl(),
            torch.distributions.kl_divergence(normal(posterior.mean, posterior.std), normal(0, 1)).flatten(1).sum(1),
        )


@pytest.mark.parametrize("logvar", [12.0, -10.0])
def test_kl_does_not_overflow_float16(logvar):
    mean = torch.zeros(1, 4, 64, 64, dtype=torch.float16)
    assert vaezoo.Posterior(mean, mean + logvar).kl().isfinite().all()


@pytest.mark.parametrize("name", vaezoo.list_models())
def test_normalize_follows_the_config_and_inverts(name):
    vae = vaezoo.create(name, device="meta")
    config, z = vae.arch.to_config(), latents(vae, 2)
    if hasattr(vae, "bn") and vae.bn is not None:
        vae.bn.to_empty(device="cpu")
        mean, variance = vae.bn.running_mean.copy_(noise(128)), vae.bn.running_var.copy_(noise(128) + 2)
        expected = (torch.pixel_unshuffle(z, 2) - mean[:, None, None]) / (variance[:, None, None] + 1e-4).sqrt()
    elif name == "taef2":  # It takes FLUX.2's normalised latents, unpacked.
        expected = torch.pixel_unshuffle(z, 2)
    elif name.startswith("ltx"):
        vae.latents_mean, vae.latents_std = noise(128), noise(128) + 2
        expected = (z - vae.latents_mean.view(-1, 1, 1, 1)) / vae.latents_std.view(-1, 1, 1, 1)
    else:
        mean, std = (
            torch.tensor(values).view(-1, *[1] * (z.ndim - 2))
            for values in (
                config.get("latents_mean") or config.get("shift_factor") or 0,
                config.get("latents_std") or 1,
            )
        )
        expected = (z - mean) / std * config.get("scaling_factor", 1)
    vae.to(torch.bfloat16)  # This must not round the statistics.
    close(vae.normalize(z), expected)
    close(vae.denormalize(expected), z)


def test_cogvideox_15_inverts_its_scale_for_conditioning():
    new, old = (vaezoo.create(name, device="meta") for name in ("cogvideox1.5-vae", "cogvideox-5b-vae"))
    z = latents(new)
    close(new.normalize(z, conditioning=True), z / 0.7)
    close(new.denormalize(z / 0.7, conditioning=True), z)
    close(old.normalize(z, conditioning=True), z * 0.7)


def test_each_preview_model_has_its_siblings_latents():
    previews = {name: vaezoo.preview_for(name) for name in vaezoo.list_models()}
    expected = {"flux1-vae": "taef1", "sd15-vae": "taesd", "qwen-image-vae": "taew2.1", "wan2.2-vae": "taew2.2"}
    expected |= {"flux2-small-vae": "taef2", "minimax-h3-vae": "taeh3", "ltx-2.3-vae": "taeltx2.3", "seedvr2-vae": None}
    assert {name: previews[name] for name in expected} == expected
    for name in filter(previews.get, previews):
        large, tiny = (vaezoo.create(one, device="meta") for one in (name, previews[name]))
        frames = [large.arch.timing.next_safe(9)] if large.causal else []
        shape = (1, large.pixel_channels, *frames, 64, 64)
        assert large.latent_shape(shape) == tiny.latent_shape(shape)


def test_wan_clamps_unless_told_not_to():
    vae = small("wan")
    vae.decoder.conv_out.weight.mul_(10)
    free = vae.decode(latents(vae), clamp=False)
    assert free.abs().max() > 1
    assert torch.equal(vae.decode(latents(vae)), free.clamp(-1, 1))


@every_family
def test_a_model_can_be_copied_and_pickled(kind):
    vae = small(kind)
    z = latents(vae)
    for twin in (copy.deepcopy(vae), pickle.loads(pickle.dumps(vae))):
        with torch.inference_mode():
            assert torch.equal(twin.decode(z), vae.decode(z))


@pytest.mark.parametrize(
    ("kind", "options", "words"),
    [
        ("kl", {"base_dim": 8}, "no config key 'base_dim'"),
        ("kl", {"down_block_types": ("DownEncoderBlock2D",) * 2}, "2 entries where 3"),
        ("kl", {"norm_num_groups": 3}, "must divide"),
        ("wan", {"base_dim": "8"}, "base_dim cannot be '8'"),
        ("dc", {"downsample_block_type": "pixel_unshufle"}, "pixel_unshufle"),
        ("dc", {"decoder_norm_types": "layer_norm"}, "layer_norm"),
        ("dc", {"encoder_layers_per_block": (1, 0, 1)}, "encoder_layers_per_block"),
    ],
)
def test_a_wrong_config_is_refused(kind, options, words):
    with pytest.raises(vaezoo.UsageError, match=words):
        small(kind, **options)


@pytest.mark.parametrize(
    ("kind", "options", "frames"),
    [
        ("wan", {"dim_mult": (1, 1, 2, 2), "temperal_downsample": (True, True, True)}, 17),
        ("wan", {"temperal_downsample": (False, True)}, 7),
        ("wan", {"attn_scales": (1.0, 0.5)}, 9),
        ("cogvideox", {"use_quant_conv": True, "use_post_quant_conv": True}, 9),
    ],
)
def test_configs_that_diffusers_cannot_run_work(kind, options, frames):
    vae = small(kind, **options)
    x = pixels(vae, frames)
    y, posterior = vae(x)
    assert y.shape == x.shape
    close(vae.quant_conv(vae.encoder(x)[0]).chunk(2, 1)[0], posterior.mean)


@pytest.mark.parametrize("kind", ["ltx", "kl"])
@pytest.mark.parametrize("generator", [5, [5], "seed"], ids=str)
def test_a_seed_is_no_generator(kind, generator):
    vae = small(kind)
    for call in (
        lambda: vae.decode(latents(vae), generator=generator),
        lambda: vae.encode(pixels(vae)).sample(generator),
    ):
        with pytest.raises(vaezoo.UsageError, match="manual_seed"):
            call()
