"""The published checkpoints. The two have the same decoder's shapes, and other weights."""

from ..record import Record

_CONFIG = {"_class_name": "LTX2VideoDiffusionDecoderModel"}
_SUMMARY = ("ltx25", "8x32x32", 128)
_LICENCE = "LTX-2.x Community; paid from $10M of yearly revenue"

RECORDS = (
    Record(
        "ltx-2.5-vae",
        _CONFIG,
        _SUMMARY,
        _LICENCE,
        "Lightricks/LTX-2.5",
        file="vae/ltx-2.5-video-vae-bf16.safetensors",
    ),
    Record(
        "ltx-2.5-diffusers-vae",
        _CONFIG,
        _SUMMARY,
        _LICENCE,
        "Lightricks/LTX-2.5-Diffusers",
        "diffusion_decoder",
        gated=True,
        lies_beside_a_vae=True,
        absent_halves=("encoder",),
    ),
)
