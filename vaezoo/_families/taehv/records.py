"""The published checkpoints. Many have the same shapes, so each has the stem of its file's name."""

from typing import Any

from ..record import APACHE, Record
from ..wan.records import WAN22_MEAN, WAN22_STD, WAN_MEAN, WAN_STD

_GITHUB = "https://github.com/madebyollin/taehv/raw/main/safetensors/{}.safetensors"
_WAN22, _HUNYUAN15 = {"latent_channels": 48, "patch_size": 2}, {"latent_channels": 32, "patch_size": 2}
_LTX = {
    "latent_channels": 128,
    "patch_size": 4,
    "encoder_time_downscale": (True,) * 3,
    "decoder_time_upscale": (True,) * 3,
}
_OF_LTX23 = ("ltx-2.3-vae", "ltx-2.3-pruna-vae", "ltx-2.5-vae", "ltx-2.5-diffusers-vae")
_SUPER = {"arch_variant": "super"}


def _tiny(name: str, stem: str, config: dict[str, Any], *previews: str, **where: Any) -> Record:
    side, frames = 8 * config.get("patch_size", 1), 8 if "decoder_time_upscale" in config else 4
    summary = ("taehv", f"{frames}x{side}x{side}", config.get("latent_channels", 16))
    details: dict[str, Any] = {"licence": "MIT"} | (where or {"home": _GITHUB.format(stem)})
    return Record(name, {"_class_name": "TAEHV"} | config, summary, stem=stem, previews=previews, **details)


def _light(name: str, stem: str, config: dict[str, Any], sibling: str) -> Record:
    """These take raw latents."""
    return _tiny(name, stem, config, sibling, licence=APACHE, repo="lightx2v/Autoencoders", file=f"{stem}.safetensors")


RECORDS = (
    _tiny(
        "taew2.1",
        "taew2_1",
        {},
        "wan2.1-vae",
        "qwen-image-vae",
        "lightvaew2.1",
        "qwen2d-vae",
        url=_GITHUB.format("taew2_1"),
    ),
    _tiny("taew2.2", "taew2_2", _WAN22, "wan2.2-vae"),
    _tiny("taehv", "taehv", {}, "hunyuan-video-vae"),
    _tiny("taehv1.5", "taehv1_5", _HUNYUAN15, "hunyuan-video-1.5-vae"),
    _tiny("taeltx2", "taeltx_2", _LTX, "ltx-2-vae"),
    _tiny("taeltx2.3", "taeltx2_3", _LTX, *_OF_LTX23),
    _tiny("taecvx", "taecvx", {"scaling_factor": 0.7, "trim_if_even": False}, "cogvideox1.5-vae", "cogvideox-5b-vae"),
    _tiny(
        "taeh3",
        "taeh3",
        {"latent_channels": 24, "patch_size": 2, "clip_length": 17, "token_drop": 3},
        *("minimax-h3-vae", "minimax-h3-image-vae", "p-h3-image-vae"),
    ),
    _tiny("taew2.2-super", "taew2_2_super", _WAN22 | _SUPER, "wan2.2-vae"),
    _tiny("taehv1.5-super", "taehv1_5_super", _HUNYUAN15 | _SUPER, "hunyuan-video-1.5-vae"),
    _tiny("taeltx2.3-wide", "taeltx2_3_wide", _LTX | {"arch_variant": "wide"}, *_OF_LTX23),
    _light("lighttaew2.1", "lighttaew2_1", {"latents_mean": WAN_MEAN, "latents_std": WAN_STD}, "wan2.1-vae"),
    _light(
        "lighttaew2.2", "lighttaew2_2", _WAN22 | {"latents_mean": WAN22_MEAN, "latents_std": WAN22_STD}, "wan2.2-vae"
    ),
    _light(
        "lighttaehy1.5",
        "lighttaehy1_5",
        _HUNYUAN15 | {"negative_slope": 0.2, "pixel_range": (-1, 1), "scaling_factor": 1.03682},
        "hunyuan-video-1.5-vae",
    ),
)
