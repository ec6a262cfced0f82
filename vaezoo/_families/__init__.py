"""The families. Each file is a frozen dataclass, its blocks, an encoder and a decoder, with diffusers' names."""

from collections.abc import Mapping
from typing import Any

from .._arch import Arch
from .._autoencoder import Autoencoder
from .._errors import UsageError
from .cogvideox.model import CogVideoX, CogVideoXArch
from .dc.model import DC, DCArch
from .kl.model import KL, Flux2Arch, KLArch
from .wan.model import QwenImageArch, Wan, WanArch

MODELS: dict[type[Arch], Any] = {
    KLArch: KL,
    Flux2Arch: KL,
    WanArch: Wan,
    QwenImageArch: Wan,
    CogVideoXArch: CogVideoX,
    DCArch: DC,
}


def arch_of(config: Mapping[str, Any]) -> Arch:
    """The architecture that a diffusers config describes."""
    for kind in MODELS:
        if kind.config_class == config.get("_class_name"):
            return kind.from_config(config)
    raise UsageError(f"The config is of {config.get('_class_name')!r:.80}, which is no supported autoencoder.")


def build(arch: Arch) -> Autoencoder:
    return MODELS[type(arch)](arch)
