"""The published checkpoints."""

from typing import Any

from ..record import Record


def _tiny(name: str, latents: int, *previews: str) -> Record:
    config = {"_class_name": "AutoencoderTiny", "latent_channels": latents}
    return Record(name, config, ("taesd", "8x8", latents), "MIT", f"madebyollin/{name}", None, previews=previews)


def _variant(name: str, variant: str, side: int, latents: int, *previews: str, pixels: int = 3, **where: Any) -> Record:
    config = {"_class_name": "TAESD", "arch_variant": variant, "latent_channels": latents, "image_channels": pixels}
    return Record(name, config, ("taesd", f"{side}x{side}", latents), "MIT", previews=previews, **where)


RECORDS = (
    _tiny("taesd", 4, "sd15-vae", "sd-vae-ft-mse"),
    _tiny("taesdxl", 4, "sdxl-vae", "sdxl-vae-fp16-fix"),
    _tiny("taesd3", 16, "sd3-vae"),
    _tiny("taef1", 16, "flux1-vae"),
    _variant(
        "taef2", "flux_2", 8, 32, "flux2-vae", "flux2-small-vae", repo="madebyollin/taef2", file="taef2.safetensors"
    ),
    _variant(
        "taeqi2.1",
        "f16",
        16,
        64,
        "qwen-image-2.1-vae",
        pixels=4,
        repo="madebyollin/taeqi2_1",
        file="taeqi2_1.safetensors",
    ),
    _variant(
        "taesana",
        "f32",
        32,
        32,
        "dc-ae-f32c32-sana-1.0",
        home="https://github.com/madebyollin/taesd/raw/main/taesana_decoder.pth",
    ),
)
