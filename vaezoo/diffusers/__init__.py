"""Swap-ins for diffusers' autoencoder classes: change the import, or call `swap(pipe)`."""

from .._errors import missing_extra as _missing_extra

try:
    # To reload a saved pipeline, diffusers looks for this name in the module of each component's class.
    from diffusers import ModelMixin  # noqa: F401
except ModuleNotFoundError as _error:
    raise _missing_extra("diffusers", "diffusers") from _error

import diffusers as _diffusers

from ._classes.cogvideox import AutoencoderKLCogVideoX
from ._classes.dc import AutoencoderDC
from ._classes.h3 import (
    AutoencoderKLMiniMaxH3,
    AutoencoderKLMiniMaxH3Image,
    AutoencoderKLPH3Image,
    AutoencoderKLPImageOSS,
)
from ._classes.hunyuan import AutoencoderKLHunyuanVideo, AutoencoderKLHunyuanVideo15
from ._classes.kl import AutoencoderKL, AutoencoderKLFlux2
from ._classes.ltx import AutoencoderKLLTX2Video, AutoencoderKLLTXVideo
from ._classes.ltx25 import LTX2VideoDiffusionDecoderModel
from ._classes.tiny import AutoencoderTiny
from ._classes.wan import AutoencoderKLQwenImage, AutoencoderKLQwenImage21, AutoencoderKLWan
from ._deriving import their_class as _their_class
from ._swap import load, swap

__all__ = [
    "AutoencoderDC",
    "AutoencoderKL",
    "AutoencoderKLCogVideoX",
    "AutoencoderKLFlux2",
    "AutoencoderKLHunyuanVideo",
    "AutoencoderKLHunyuanVideo15",
    "AutoencoderKLLTX2Video",
    "AutoencoderKLLTXVideo",
    "AutoencoderKLMiniMaxH3",
    "AutoencoderKLMiniMaxH3Image",
    "AutoencoderKLPH3Image",
    "AutoencoderKLPImageOSS",
    "AutoencoderKLQwenImage",
    "AutoencoderKLQwenImage21",
    "AutoencoderKLWan",
    "AutoencoderTiny",
    "LTX2VideoDiffusionDecoderModel",
    "load",
    "swap",
]

# Each class derives from diffusers' own, so an older diffusers has fewer.
_ABSENT = [name for name in __all__ if name[0].isupper() and _their_class(name) is None]
for _name in _ABSENT:
    __all__.remove(_name)
    del globals()[_name]


def __getattr__(name: str) -> object:
    cause = f": diffusers {_diffusers.__version__} lacks that class. Upgrade it" if name in _ABSENT else ""
    raise AttributeError(f"module 'vaezoo.diffusers' has no attribute {name!r}{cause}")
