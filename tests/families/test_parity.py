"""Small models with random weights give diffusers' numbers, for every config option."""

import pytest
import torch

from tests.entries import ENTRIES
from tests.zoo import (
    IN_DIFFUSERS,
    close,
    from_diffusers,
    gradients,
    latents,
    loss_of,
    oracle,
    pixels,
    same_gradients,
    small,
    to_diffusers,
)

ATTENDING = {
    "down_block_types": ("DownEncoderBlock2D", "AttnDownEncoderBlock2D", "AttnDownEncoderBlock2D"),
    "up_block_types": ("AttnUpDecoderBlock2D", "UpDecoderBlock2D", "AttnUpDecoderBlock2D"),
}
OPTIONS = [
    *((kind, {}) for kind in IN_DIFFUSERS),
    *((kind, {"act_fn": name}) for kind in ("kl", "cogvideox") for name in ("swish", "Mish", "gelu", "relu")),
    ("kl", ATTENDING),
    ("kl", {"in_channels": 1, "out_channels": 5, "latent_channels": 3, "layers_per_block": 2, "norm_num_groups": 2}),
    ("kl", {"use_quant_conv": False, "mid_block_add_attention": False}),
    ("kl", {"use_post_quant_conv": False, "block_out_channels": (8,)}),
    ("flux2", {"decoder_block_out_channels": (4, 8, 12), "patch_size": (1, 2), "batch_norm_eps": 0.01}),
    ("wan", {"dim_mult": (1, 2, 4, 4), "temperal_downsample": (False, True, True), "num_res_blocks": 2, "z_dim": 3}),
    ("wan", {"dim_mult": (2, 2, 3, 3), "temperal_downsample": (True, False, True), "decoder_base_dim": 4}),
    ("wan", {"in_channels": 4, "out_channels": 2, "dropout": 0.5}),
    ("wan", {"in_channels": 12, "out_channels": 12, "patch_size": 2}),
    ("wan22", {"dim_mult": (1, 2, 4, 4), "temperal_downsample": (False, True, True), "num_res_blocks": 2}),
    ("wan22", {"in_channels": 3, "out_channels": 3, "patch_size": None}),
    ("qwen", {"input_channels": 4}),
    ("cogvideox", {"block_out_channels": (8, 8, 16, 16), "layers_per_block": 2, "norm_eps": 0.1, "norm_num_groups": 2}),
    ("cogvideox", {"temporal_compression_ratio": 2, "in_channels": 2, "out_channels": 4}),
    ("cogvideox", {"temporal_compression_ratio": 1}),
    ("cogvideox", {"temporal_compression_ratio": 8, "block_out_channels": (8, 8, 8, 8)}),
    ("cogvideox", {"use_quant_conv": True, "use_post_quant_conv": True, "latent_channels": 3}),
    ("dc", {"encoder_out_shortcut": False, "decoder_in_shortcut": False, "decoder_conv_act_fn": "silu"}),
    ("dc", {"encoder_layers_per_block": (0, 2, 1), "decoder_layers_per_block": (0, 1, 2), "in_channels": 4}),
    ("dc", {"downsample_block_type": "pixel_unshuffle", "upsample_block_type": "pixel_shuffle"}),
    ("dc", {"encoder_qkv_multiscales": ((), (), (3, 5)), "decoder_qkv_multiscales": ((), (), ())}),
    ("dc", {"encoder_block_types": "EfficientViTBlock", "decoder_block_types": "ResBlock", "attention_head_dim": 6}),
    ("dc", {"decoder_norm_types": "batch_norm", "decoder_act_fns": ("gelu", None, "mish")}),
    ("dc", {"decoder_block_out_channels": (4, 8, 32), "attention_head_dim": 16, "downsample_block_type": "conv"}),
    ("qwen21", {"is_residual": False, "in_channels": 3, "out_channels": 3}),
    ("qwen21", {"patch_size": 2, "in_channels": 16, "out_channels": 16, "temperal_downsample": (False, True)}),
    ("taesd", {"act_fn": "gelu", "upsample_fn": "bilinear", "latent_channels": 16, "num_decoder_blocks": (2, 0, 1)}),
    ("ltx", {"decoder_causal": True, "timestep_conditioning": False, "upsample_residual": (False, True)}),
    ("ltx", {"decoder_inject_noise": (True, False, True)}),
    ("ltx-strided", {"encoder_causal": False, "patch_size": 1, "resnet_norm_eps": 0.1}),
    (
        "ltx2",
        {
            "encoder_spatial_padding_mode": "reflect",
            "decoder_spatial_padding_mode": "zeros",
            "timestep_conditioning": True,
        },
    ),
    (
        "ltx2",
        {
            "downsample_type": ("spatial", "temporal"),
            "upsample_type": ("temporal", "spatial"),
            "upsample_residual": (False, False),
        },
    ),
    ("hunyuan", {"block_out_channels": (8, 8, 16, 16), "spatial_compression_ratio": 8, "act_fn": "mish"}),
    ("hunyuan", {"mid_block_add_attention": False, "spatial_compression_ratio": 2}),
    (
        "hunyuan15",
        {"temporal_compression_ratio": 2, "downsample_match_channel": False, "upsample_match_channel": False},
    ),
]


@pytest.mark.parametrize(("kind", "options"), OPTIONS, ids=lambda v: v if isinstance(v, str) else "+".join(v))
@pytest.mark.quick_cases("-$")
def test_small_models_match_diffusers(kind, options):
    vae = small(kind, **options)
    theirs = oracle(vae)
    theirs.use_framewise_encoding = theirs.use_framewise_decoding = False
    timesteps = [torch.tensor([0.05, 0.3])] * getattr(vae.arch, "timestep_conditioning", False)
    for frames, latent_frames in (
        [(1, ENTRIES[kind].fewest_latent_frames_in_diffusers), (17, 5)] if vae.causal else [(1, 1)]
    ):
        x, z = pixels(vae, frames), latents(vae, latent_frames)
        with torch.no_grad():
            torch.manual_seed(5)
            encoded = theirs.encode(to_diffusers(vae, x))[0]
            decoded = from_diffusers(vae, theirs.decode(z, *timesteps).sample)
        for recording in (False, True):  # In bands, and whole.
            with torch.set_grad_enabled(recording):
                posterior = vae.encode(x)
                close(posterior.mean, encoded.mean if hasattr(encoded, "logvar") else encoded)
                if hasattr(encoded, "logvar"):
                    close(posterior.logvar, encoded.logvar)
                torch.manual_seed(5)
                close(vae.decode(z, timestep=timesteps[0] if timesteps else None), decoded)


@pytest.mark.parametrize("frames", [2, 3, 4, 6, 7])
def test_cogvideox_decodes_any_length_as_diffusers_does(frames, no_grad):
    vae = small("cogvideox")
    z = latents(vae, frames)
    close(vae.decode(z), oracle(vae).decode(z).sample)


@pytest.mark.parametrize("kind", [kind for kind in IN_DIFFUSERS if kind != "taesd"])
@pytest.mark.quick_cases("^(kl|wan|dc)$")
def test_gradients_match_diffusers(kind):
    vae = small(kind).train()
    theirs, x = oracle(vae).train(), pixels(vae, 13 if kind == "hunyuan" else 17)
    loss_of(vae(x)[0]).backward()
    timestep = {"temb": x.new_zeros(len(x))} if getattr(vae.arch, "timestep_conditioning", False) else {}
    loss_of(from_diffusers(vae, theirs(to_diffusers(vae, x), **timestep).sample)).backward()
    # A weight that a call does not use has a gradient of zero here, which DDP needs, and none in diffusers.
    unused = {name: torch.zeros_like(weight) for name, weight in theirs.named_parameters()}
    same_gradients(gradients(vae), unused | gradients(theirs))


@pytest.mark.parametrize("kind", ["kl", "wan"])
def test_a_seed_gives_diffusers_sample(kind, no_grad):
    vae = small(kind)
    x = pixels(vae)
    ours, theirs = vae.encode(x), oracle(vae).encode(x).latent_dist
    for seeded in (
        lambda: torch.Generator().manual_seed(3),
        lambda: [torch.Generator().manual_seed(n) for n in (4, 5)],
    ):
        close(ours.sample(seeded()), theirs.sample(seeded()))
    close(ours.kl(), theirs.kl().reshape(2, -1).sum(1))
