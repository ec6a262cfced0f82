"""The published checkpoints."""

from typing import Any

from ..record import APACHE, Record


def _cogvideox(name: str, licence: str, repo: str, **config: Any) -> Record:
    return Record(name, {"_class_name": "AutoencoderKLCogVideoX", **config}, ("cogvideox", "4x8x8", 16), licence, repo)


RECORDS = (
    _cogvideox("cogvideox-2b-vae", APACHE, "zai-org/CogVideoX-2b"),
    _cogvideox("cogvideox-5b-vae", "CogVideoX's own", "zai-org/CogVideoX-5b", scaling_factor=0.7),
    _cogvideox(
        "cogvideox1.5-vae", "CogVideoX's own", "zai-org/CogVideoX1.5-5B", scaling_factor=0.7, invert_scale_latents=True
    ),
)
