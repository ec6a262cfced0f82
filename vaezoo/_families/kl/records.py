"""The published checkpoints."""

from typing import Any

from ..record import APACHE, Record


def _kl(name: str, config: dict[str, Any], *where: Any, **more: Any) -> Record:
    common = {
        "_class_name": "AutoencoderKL",
        "block_out_channels": (128, 256, 512, 512),
        "down_block_types": ("DownEncoderBlock2D",) * 4,
        "up_block_types": ("UpDecoderBlock2D",) * 4,
        "layers_per_block": 2,
        "sample_size": 1024,
    }
    return Record(name, common | config, ("kl", "8x8", config.get("latent_channels", 4)), *where, **more)


_SIXTEEN = {"latent_channels": 16, "use_quant_conv": False, "use_post_quant_conv": False}

RECORDS = (
    _kl("sd15-vae", {"sample_size": 512}, "CreativeML OpenRAIL-M", "stable-diffusion-v1-5/stable-diffusion-v1-5"),
    _kl(
        "sd-vae-ft-mse",
        {"sample_size": 256},
        "MIT",
        "stabilityai/sd-vae-ft-mse",
        None,
        original=("stabilityai/sd-vae-ft-mse-original", "vae-ft-mse-840000-ema-pruned.safetensors"),
        encoder_sample=("quant_conv.bias", (0.1933, 0.1149, -0.1076, -0.3428, -2.314, -2.0757, -2.1832, -2.2297)),
    ),
    _kl(
        "sdxl-vae",
        {"scaling_factor": 0.13025},
        "MIT",
        "stabilityai/sdxl-vae",
        None,
        original=("stabilityai/sdxl-vae", "sdxl_vae.safetensors"),
        encoder_sample=("quant_conv.bias", (0.1222, 0.0646, -0.2366, -0.4371, -21.428, -21.595, -22.133, -22.395)),
    ),
    _kl(
        "sdxl-vae-fp16-fix",
        {"scaling_factor": 0.13025, "sample_size": 512, "force_upcast": False},
        "MIT",
        "madebyollin/sdxl-vae-fp16-fix",
        None,
    ),
    _kl(
        "playground-v2.5-vae",
        {
            "scaling_factor": 0.5,
            "latents_mean": (-1.6574, 1.886, -1.383, 2.5155),
            "latents_std": (8.4927, 5.9022, 6.5498, 5.2299),
        },
        "Playground v2.5 Community",
        "playgroundai/playground-v2.5-1024px-aesthetic",
    ),
    _kl(
        "sd3-vae",
        _SIXTEEN | {"scaling_factor": 1.5305, "shift_factor": 0.0609},
        "Stability AI's own",
        "stabilityai/stable-diffusion-3-medium-diffusers",
        gated=True,
    ),
    _kl(
        "flux1-vae",
        _SIXTEEN | {"scaling_factor": 0.3611, "shift_factor": 0.1159},
        APACHE,
        "black-forest-labs/FLUX.1-schnell",
        gated=True,
        original=("black-forest-labs/FLUX.1-schnell", "ae.safetensors"),
    ),
    _kl(
        "flux2-vae",
        {"_class_name": "AutoencoderKLFlux2", "latent_channels": 32},
        APACHE,
        "black-forest-labs/FLUX.2-dev",
        gated=True,
        original=("black-forest-labs/FLUX.2-dev", "ae.safetensors"),
        advice_if_gated="Third parties say that black-forest-labs/FLUX.2-klein-4B, under Apache-2.0, "
        "has the same autoencoder: try loading that.",
    ),
    _kl(
        "flux2-small-vae",
        {"_class_name": "AutoencoderKLFlux2", "latent_channels": 32, "decoder_block_out_channels": (96, 192, 384, 384)},
        APACHE,
        "black-forest-labs/FLUX.2-small-decoder",
        file="full_encoder_small_decoder.safetensors",
    ),
)
