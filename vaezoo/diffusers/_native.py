"""Turns a model from `vaezoo.load` into the class that pipelines take."""

import copy
import warnings
from typing import Any

import torch

from .._autoencoder import Autoencoder
from .._errors import UsageError
from .._families.family import arch_of
from .._registry import RECORDS
from ._transplant import transplant

_USUAL = ("sd15-vae", "flux1-vae", "cogvideox-5b-vae")
"""Among published models of the same shapes, the one that diffusers assumes."""


def from_native(vae: Autoencoder, kind: Any) -> Any:
    arch, keys = vae.arch, kind._arch_kind.keys()
    config = arch.config_for_diffusers() | {"input_channels": arch.channels[0]}
    assumed = vae._assumed_statistics
    if arch.statistics() is None and arch.unknown_statistics:
        statistics, is_guess = _statistics_by_shapes(vae._candidates, kind._arch_kind)
        config, assumed = config | statistics, statistics if is_guess else {}
    arguments = {key: list(v) if isinstance(v, tuple) else v for key, v in config.items() if key in keys}
    with torch.device("meta"):
        stock, new = arch.build(), kind(**{k: v for k, v in arguments.items() if k not in kind._arch_kind.extensions})
    vae, stock = (_without(arch.absent_in_diffusers, model) for model in (vae, stock))
    shapes = [{name: tensor.shape for name, tensor in model.state_dict().items()} for model in (stock, new)]
    if shapes[0] != shapes[1] or config.keys() & set(kind._arch_kind.extensions):
        raise UsageError(f"This model fits no {kind.__name__}. It is a kind of {arch.config_class}.")
    transplant(vae, stock, new)
    for name, statistics in new.named_buffers():  # Pipelines expect those in the model's dtype.
        if name.partition(".")[0] in arch.stored_statistics and statistics.is_floating_point():
            owner, _, leaf = name.rpartition(".")
            setattr(new.get_submodule(owner), leaf, statistics.to(vae.dtype))
    new._candidates, new._compiled_steps = vae._candidates, vae._compiled_steps
    new._assumed_statistics, new._comfyui_settings = assumed, vae._comfyui_settings
    new._passed_on = vae._passed_on
    return new.set_checkpointing(vae._checkpointing, offload=vae._offload_borders)


def _without(halves: tuple[str, ...], model: Autoencoder) -> Autoencoder:
    """`model` for a class that lacks those `halves`. It shares the others, and is not changed."""
    if not halves:
        return model
    part = copy.copy(model)
    part._modules = {name: child for name, child in model._modules.items() if name not in halves}
    return part


def _statistics_by_shapes(candidates: tuple[str, ...], kind: Any) -> tuple[dict[str, Any], bool]:
    """Pipelines need some. Also says whether they are a guess, which is announced and never stored."""
    options = {name: arch_of(RECORDS[name].config) for name in candidates}
    name = next((name for name in (*_USUAL, *candidates) if name in options), None)
    config = (options[name] if name else kind()).to_config()
    if is_guess := len({repr(arch.statistics()) for arch in options.values()}) != 1:
        warnings.warn(
            f"Shapes do not tell this autoencoder's latent statistics; those of {name or 'the defaults'} are assumed. "
            f"To choose, pass config= or like= ({', '.join(candidates) or 'a name from vaezoo.list_models()'}).",
            stacklevel=3,
        )
    return {key: value for key, value in config.items() if key in kind.statistics_keys}, is_guess
