"""Small models of every family, and inputs for them."""

import pytest
import torch

import vaezoo
from vaezoo._measure import peak_memory
from vaezoo._registry import RECORDS

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
"""Where the Triton kernels run."""
KL = {"block_out_channels": (8, 16, 16), "layers_per_block": 1, "norm_num_groups": 4}
WAN = {"base_dim": 8, "dim_mult": (1, 2, 2), "num_res_blocks": 1, "temperal_downsample": (True, True)}
DC = {
    "latent_channels": 4,
    "attention_head_dim": 4,
    "encoder_block_types": ("ResBlock", "ResBlock", "EfficientViTBlock"),
    "decoder_block_types": ("ResBlock", "ResBlock", "EfficientViTBlock"),
    "encoder_block_out_channels": (8, 16, 16),
    "decoder_block_out_channels": (8, 16, 16),
    "encoder_layers_per_block": (1, 1, 1),
    "decoder_layers_per_block": (1, 1, 1),
    "encoder_qkv_multiscales": ((), (), (5,)),
    "decoder_qkv_multiscales": ((), (), (5,)),
}
LTX = {
    "latent_channels": 8,
    "patch_size": 2,
    "layers_per_block": (1, 1, 1),
    "spatio_temporal_scaling": (True, True),
    "downsample_type": ("spatiotemporal", "temporal"),
    "decoder_block_out_channels": (16, 32),
    "decoder_layers_per_block": (1, 1, 1),
    "decoder_spatio_temporal_scaling": (True, True),
    "decoder_inject_noise": (False,) * 3,
    "upsample_residual": (True, True),
    "upsample_factor": (2, 2),
    "spatial_compression_ratio": 8,
    "temporal_compression_ratio": 4,
}
LTX_1 = LTX | {
    "block_out_channels": (8, 16, 32),
    "downsample_type": ("spatiotemporal",) * 2,
    "down_block_types": ("LTXVideo095DownBlock3D",) * 2,
}
LTX_STRIDED = LTX_1 | {
    "block_out_channels": (8, 16),
    "down_block_types": ("LTXVideoDownBlock3D",) * 2,
    "downsample_type": ("conv",) * 2,
    "decoder_block_out_channels": (8, 16),
    "upsample_residual": (False, False),
    "upsample_factor": (1, 1),
    "timestep_conditioning": False,
}
TINY = {
    "encoder_block_out_channels": (8,) * 3,
    "decoder_block_out_channels": (8,) * 3,
    "num_encoder_blocks": (1,) * 3,
    "num_decoder_blocks": (1,) * 3,
}
SMALL = {
    "kl": ("sd15-vae", KL),
    "flux2": ("flux2-vae", KL | {"latent_channels": 4}),
    "wan": ("wan2.1-vae", WAN | {"scale_factor_spatial": 4}),
    "qwen": ("qwen-image-vae", WAN),
    "wan22": ("wan2.2-vae", WAN | {"decoder_base_dim": 16, "scale_factor_spatial": 8}),
    "cogvideox": ("cogvideox-5b-vae", KL | {"latent_channels": 4}),
    "dc": ("dc-ae-f32c32-sana-1.0", DC),
    "dc-bn": (
        "dc-ae-f32c32-in-1.0",
        DC
        | {
            "encoder_layers_per_block": (0, 1, 1),
            "decoder_layers_per_block": (0, 1, 1),
            "decoder_norm_types": ("batch_norm", "batch_norm", "rms_norm"),
            "decoder_act_fns": ("relu", "relu", "silu"),
        },
    ),
    "qwen21": ("qwen-image-2.1-vae", WAN | {"decoder_base_dim": 16, "scale_factor_spatial": 4}),
    "taesd": ("taesd", TINY),
    "taehv": ("taew2.1", {"latent_channels": 4, "encoder_width": 8, "decoder_widths": (16, 8, 8, 8)}),
    "ltx": ("ltx-video-0.9.5-vae", LTX_1),
    "ltx-strided": ("ltx-video-0.9.5-vae", LTX_STRIDED),
    "ltx2": (
        "ltx-2-vae",
        LTX
        | {
            "block_out_channels": (16, 32),
            "upsample_type": ("temporal", "spatiotemporal"),
            "spatial_compression_ratio": 4,
        },
    ),
    "hunyuan": ("hunyuan-video-vae", KL | {"latent_channels": 4, "spatial_compression_ratio": 4}),
    "hunyuan15": (
        "hunyuan-video-1.5-vae",
        {
            "block_out_channels": (8, 16, 32),
            "layers_per_block": 1,
            "latent_channels": 4,
            "spatial_compression_ratio": 4,
        },
    ),
}
_SCALED = ("cogvideox", "dc", "dc-bn", "hunyuan", "hunyuan15")
FAMILIES = ["kl", "wan", "cogvideox", "dc", "qwen21", "taesd", "taehv", "ltx", "hunyuan", "hunyuan15"]
CAUSAL = ["wan", "wan22", "cogvideox", "taehv", "ltx", "ltx-strided", "ltx2", "hunyuan15"]
"""Those that stream with a cache."""
IN_DIFFUSERS = [kind for kind in SMALL if kind != "taehv"]


def case(kind, *values):
    """One case of a law, whose first parameter is the model. The quick tests take each law on `kl` and `wan`."""
    return pytest.param(kind, *values, marks=() if kind in ("kl", "wan") else pytest.mark.slow)


def cases(rows):
    """`case` for each of `rows`, which are models or tuples that begin with one."""
    return [case(row) if isinstance(row, str) else case(*row) for row in rows]


def on(*kinds):
    """Runs a law on those models."""
    return pytest.mark.parametrize("kind", [case(kind) for kind in kinds])


every_model = on(*SMALL)
every_family = on(*FAMILIES)
every_one_in_diffusers = on(*(kind for kind in FAMILIES if kind in IN_DIFFUSERS))
every_causal = on(*CAUSAL)


def small(kind, **overrides):
    """In eval mode, with no weight left at the 0 or 1 that would hide a misplaced one."""
    name, config = SMALL[kind]
    torch.manual_seed(0)
    # With other latent channels than the published model's, a new model has no statistics of its own.
    published = RECORDS[name].config.get("scaling_factor")
    statistics = {"scaling_factor": published or 0.7} if "latent_channels" in config and kind in _SCALED else {}
    vae = vaezoo.create(name, **(statistics | config | overrides)).eval()
    with torch.no_grad():
        for name, tensor in vae.state_dict().items():
            if tensor.is_floating_point() and (tensor.ndim == 1 or name.endswith(("gamma", "scale1", "scale2"))):
                tensor.add_(torch.rand_like(tensor) * 0.2 - 0.1)
    return vae


def fewest_stages(kind):
    """One of each block, for tests whose time goes into compiling."""
    if kind == "hunyuan15":
        return {"block_out_channels": (8, 16), "spatial_compression_ratio": 2, "temporal_compression_ratio": 2}
    if kind == "taesd":
        return {key: value[1:] for key, value in TINY.items()}
    if kind == "ltx":
        return {key: value[1:] for key, value in LTX_1.items() if isinstance(value, tuple)} | {
            "decoder_block_out_channels": (16,)
        }
    if kind.startswith(("wan", "qwen")):
        return {"dim_mult": (1, 1), "temperal_downsample": (True,)}
    if kind.startswith(("tae", "ltx", "hunyuan")):
        return {}
    if kind.startswith("dc"):
        return {key: value[1:] for key, value in SMALL[kind][1].items() if isinstance(value, tuple)}
    return {"block_out_channels": (8, 8)}


def least(kind):
    return small(kind, **fewest_stages(kind))


def noise(*shape, seed=1):
    return torch.rand(shape, generator=torch.Generator().manual_seed(seed)) * 2 - 1


def pixels(vae, frames=17, batch=2, latent=(4, 6), seed=1):
    """A clip for a causal model (unless `frames` is None), and else an image, whose latents have those sides."""
    time = [frames if vae.causal else 1] if vae.arch.has_frame_axis and frames else []
    return noise(batch, vae.pixel_channels, *time, *(n * vae.spatial_factor for n in latent), seed=seed)


def latents(vae, frames=5, batch=2, latent=(4, 6), seed=2):
    time = [frames if vae.causal else 1] if vae.arch.has_frame_axis and frames else []
    return noise(batch, vae.latent_channels, *time, *latent, seed=seed)


def close(actual, expected, tolerance=1e-5):
    """The largest difference is within `tolerance` × max(1, the largest expected value)."""
    assert actual.shape == expected.shape
    scale = max(1.0, expected.detach().abs().max().item())
    torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance * scale)


def oracle(vae):
    """diffusers' model with the same config and weights."""
    import diffusers

    config = vae.arch.to_config()
    config = {key: list(value) if isinstance(value, tuple) else value for key, value in config.items()}
    model = getattr(diffusers, config["_class_name"]).from_config(config)
    model.load_state_dict(vae.state_dict())
    return model.eval()


def decoded_by_diffusers(vae, z):
    theirs = oracle(vae).to(z.dtype)
    theirs.use_slicing, theirs.use_framewise_decoding = vae.arch.family == "hunyuan15", False
    return theirs.decode(z, *[z.new_zeros(len(z))] * getattr(vae.arch, "timestep_conditioning", False)).sample


def settled(vae, frames=3):
    """A count of latent frames after which a stream gives output, and every layer has its entry in the cache."""
    return frames + vae.arch.timing.settling("decode")


def loss_of(recon, posterior=None):
    weights = noise(*recon.shape[1:], seed=7).to(recon.device)
    return (recon * weights).square().mean() + (0 if posterior is None else 1e-3 * posterior.kl().mean())


def gradients(vae):
    return {name: p.grad.clone() for name, p in vae.named_parameters() if p.grad is not None}


def same_gradients(actual, expected, tolerance=1e-4):
    """Each gradient is within `tolerance` of its own largest value, however small that is beside the others.

    Some gradients are zero in exact arithmetic, such as that of a bias in front of a group norm, and hold nothing but
    the rounding of larger ones. So eight units of rounding of the model's largest gradient are allowed on top.
    """
    assert actual.keys() == expected.keys()
    largest = {name: grad.abs().max().item() for name, grad in expected.items()}
    overall = max(largest.values())
    assert overall > 0
    for name, grad in expected.items():
        allowed = tolerance * largest[name] + 8 * torch.finfo(grad.dtype).eps * overall
        allowed = min(allowed, tolerance * overall)
        torch.testing.assert_close(actual[name], grad, rtol=0, atol=allowed, msg=lambda why, n=name: f"{n}: {why}")


both_ways = pytest.mark.parametrize("direction", ["encode", "decode"])
WIDE = {
    "kl": {"block_out_channels": (64, 64, 128)},
    "wan": {"base_dim": 64},
    "cogvideox": {"block_out_channels": (64, 64, 128)},
    "qwen21": {"base_dim": 64, "decoder_base_dim": 64},
    "taesd": {"encoder_block_out_channels": (64,) * 3, "decoder_block_out_channels": (64,) * 3},
    "taehv": {"encoder_width": 64, "decoder_widths": (64,) * 4},
    "ltx": {"block_out_channels": (64, 64, 128), "decoder_block_out_channels": (128, 256)},
    "hunyuan": {"block_out_channels": (64, 64, 128)},
    "hunyuan15": {"block_out_channels": (64, 64, 128)},
    "dc": {"encoder_block_out_channels": (64, 64, 128), "decoder_block_out_channels": (64, 64, 128)},
}


def call(vae, direction, x, **options):
    return vae.encode(x, **options).mean if direction == "encode" else vae.decode(x, **options)


def input_for(vae, direction, frames=5, **sizes):
    return pixels(vae, 4 * frames - 3, **sizes) if direction == "encode" else latents(vae, frames, **sizes)


def smallest(vae, direction, shape, **options):
    with pytest.raises(vaezoo.BudgetError, match="smallest budget") as error:
        vae.estimate_memory(direction, shape, 0, **options)
    assert str(error.value.minimum) in str(error.value)
    return error.value.minimum


def working_memory(vae, direction, x, **options):
    peak, y = peak_memory(lambda: call(vae, direction, x, **options))
    return peak - y.untyped_storage().nbytes()
