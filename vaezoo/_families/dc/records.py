"""The published checkpoints."""

from typing import Any

from ..record import Record


def _dc(factor: int, latents: int, flavour: str, scale: float) -> Record:
    stages = factor.bit_length()
    widths, attending = (128, 256, 512, 512, 1024, 1024, 2048, 2048)[:stages], stages - 3
    config: dict[str, Any] = {"_class_name": "AutoencoderDC", "latent_channels": latents, "scaling_factor": scale}
    for half in ("encoder", "decoder"):
        config[f"{half}_block_out_channels"] = widths
        config[f"{half}_block_types"] = ("ResBlock",) * 3 + ("EfficientViTBlock",) * attending
    if flavour.startswith("sana"):
        config |= {"downsample_block_type": "Conv", "upsample_block_type": "interpolate"}
    else:
        config |= {
            "encoder_layers_per_block": (0, 4, 8) + (2,) * attending,
            "decoder_layers_per_block": (0, 5, 10) + (2,) * attending,
            "encoder_qkv_multiscales": ((),) * stages,
            "decoder_qkv_multiscales": ((),) * stages,
            "decoder_norm_types": ("batch_norm",) * 3 + ("rms_norm",) * attending,
            "decoder_act_fns": ("relu",) * 3 + ("silu",) * attending,
        }
    name = f"dc-ae-f{factor}c{latents}-{flavour}"
    repo, summary = f"mit-han-lab/{name}", ("dc", f"{factor}x{factor}", latents)
    return Record(
        name, config, summary, "See the model card", f"{repo}-diffusers", None, False, (repo, "model.safetensors")
    )


RECORDS = (
    _dc(32, 32, "sana-1.0", 0.41407),
    _dc(32, 32, "sana-1.1", 0.41407),
    _dc(32, 32, "in-1.0", 0.3189),
    _dc(32, 32, "mix-1.0", 0.4552),
    _dc(64, 128, "in-1.0", 0.2889),
    _dc(64, 128, "mix-1.0", 0.4538),
    _dc(128, 512, "in-1.0", 0.4883),
    _dc(128, 512, "mix-1.0", 0.362),
)
