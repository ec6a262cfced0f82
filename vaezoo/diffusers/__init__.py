"""Swap-ins for diffusers' autoencoder classes: change the import, or call `swap(pipe)`."""

from .._errors import missing_extra as _missing_extra

try:
    # To reload a saved pipeline, diffusers looks for this name in the module of each component's class.
    from diffusers import ModelMixin  # noqa: F401
except ModuleNotFoundError as _error:
    raise _missing_extra("diffusers", "diffusers") from _error

from ._classes import (
    AutoencoderDC,
    AutoencoderKL,
    AutoencoderKLCogVideoX,
    AutoencoderKLFlux2,
    AutoencoderKLQwenImage,
    AutoencoderKLWan,
)
from ._swap import swap

__all__ = [
    "AutoencoderDC",
    "AutoencoderKL",
    "AutoencoderKLCogVideoX",
    "AutoencoderKLFlux2",
    "AutoencoderKLQwenImage",
    "AutoencoderKLWan",
    "swap",
]
