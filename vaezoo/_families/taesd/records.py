"""The published checkpoints."""

from ..record import Record


def _tiny(name: str, latents: int, *previews: str) -> Record:
    config = {"_class_name": "AutoencoderTiny", "latent_channels": latents}
    return Record(name, config, ("taesd", "8x8", latents), "MIT", f"madebyollin/{name}", None, previews=previews)


RECORDS = (
    _tiny("taesd", 4, "sd15-vae", "sd-vae-ft-mse"),
    _tiny("taesdxl", 4, "sdxl-vae", "sdxl-vae-fp16-fix"),
    _tiny("taesd3", 16, "sd3-vae"),
    _tiny("taef1", 16, "flux1-vae"),
)
