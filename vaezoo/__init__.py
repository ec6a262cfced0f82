"""The autoencoders of image and video diffusion models. All that is public is listed in `__all__`."""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING as _TYPE_CHECKING

from ._errors import BudgetError, CheckpointError, MediaError, PrecisionError, ShapeError, UsageError, VaezooError
from ._registry import list_models, preview_for

if _TYPE_CHECKING:
    from ._autoencoder import Autoencoder
    from ._kernels.select import backend
    from ._latents import Posterior
    from ._loading import CheckpointInfo, create, inspect, load
    from ._overwriting import check_outputs
    from ._progress import progress
    from ._run.explain import Explanation as Plan
    from ._saving import save
    from ._swapping import swap
    from .data._dataset import LatentDataset

__version__ = "0.3.0"
__all__ = [
    "Autoencoder",
    "BudgetError",
    "CheckpointError",
    "CheckpointInfo",
    "LatentDataset",
    "MediaError",
    "Plan",
    "Posterior",
    "PrecisionError",
    "ShapeError",
    "UsageError",
    "VaezooError",
    "backend",
    "check_outputs",
    "create",
    "inspect",
    "list_models",
    "load",
    "preview_for",
    "progress",
    "save",
    "swap",
]

# These need torch, which takes seconds to import, so they are imported on first use.
_HOMES = {
    "Autoencoder": "_autoencoder",
    "CheckpointInfo": "_loading",
    "LatentDataset": "data._dataset",
    "Posterior": "_latents",
    "Plan": "_run.explain:Explanation",
    "backend": "_kernels.select",
    "check_outputs": "_overwriting",
    "create": "_loading",
    "inspect": "_loading",
    "load": "_loading",
    "progress": "_progress",
    "save": "_saving",
    "swap": "_swapping",
}
_SUBPACKAGES = ("comfyui", "data", "diffusers", "training")


def __getattr__(name: str) -> object:
    if name in _SUBPACKAGES:
        return _import_module(f".{name}", __name__)
    if name not in _HOMES:
        raise AttributeError(f"module 'vaezoo' has no attribute {name!r}")
    module, _, name_there = _HOMES[name].partition(":")
    globals()[name] = getattr(_import_module(f".{module}", __name__), name_there or name)
    return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
