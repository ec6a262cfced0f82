"""`swap`."""

import importlib
from typing import TypeVar

from torch import nn

from ._autoencoder import Autoencoder
from ._errors import UsageError
from ._hosts import halves
from ._run.options import parse_bytes

T = TypeVar("T")


def swap(obj: T, max_memory: int | str | None = None) -> T:
    """Have the autoencoder of another program compute through vaezoo, on its own weights. Returns `obj`.

    The program's methods, names, state dict and optimiser stay as they are. vaezoo serves the encoders and decoders of
    the KL, FLUX.2, Wan, Qwen-Image and HunyuanVideo 1.5 families. A diffusers pipeline gets `vaezoo.diffusers.swap`.

    Args:
        obj: What has an `encoder` and a `decoder`, itself or in its `vae`, `model` or `first_stage_model`.
        max_memory: As for `decode`. It bounds each call of the encoder or the decoder, such as one on a chunk.

    Raises:
        UsageError: We have no such autoencoder, or this one computes something else. Nothing is changed.
    """
    budget = None if max_memory is None else parse_bytes(max_memory)
    if _is_from("comfy", obj):
        raise UsageError("For ComfyUI's VAE, use the node or vaezoo.comfyui.swap. Nothing was changed.")
    if _is_from("diffusers", obj) and not isinstance(obj, nn.Module):
        swapping = importlib.import_module(".diffusers._swap", __package__)
        for component in swapping.components_of(swapping.swap(obj)).values():
            component.set_max_memory(budget)
        return obj
    owner = halves.owner_in(obj)
    if isinstance(owner, Autoencoder):
        owner._max_memory = budget
    else:
        halves.swap_halves(owner, budget)
    return obj


def _is_from(package: str, obj: object) -> bool:
    return any(kind.__module__.partition(".")[0] == package for kind in type(obj).__mro__)
