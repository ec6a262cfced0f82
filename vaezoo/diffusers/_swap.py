"""`swap` and `load`."""

import importlib
import inspect
from typing import Any

import diffusers
import torch
from torch import nn

from .. import _loading
from .._autoencoder import Autoencoder
from .._checkpoints.folders import COMPONENTS
from .._errors import UsageError
from .._ops.offloading import is_group_offloaded
from ._adapter import Adapter
from ._deriving import current_name
from ._native import from_native
from ._transplant import transplant

_PEFT_STATE = ("_hf_peft_config_loaded",)


def load(source: Any, **options: Any) -> Any:
    """`vaezoo.load`, with all its arguments, but the result is the class that pipelines take."""
    return swap(_loading.load(source, **options))


def swap(pipe: Any) -> Any:
    """Put our class in place of `pipe.vae` and `pipe.diffusion_decoder`, and return the pipeline.

    Given an autoencoder, return its swap-in. That may be diffusers' or one from `vaezoo.load`. Its weights are shared,
    not copied. Device, dtype, mode, slicing, tiling, checkpointing, model and sequential offloading, and what was done
    to single layers stay as they were.

    Raises:
        UsageError: We have no such autoencoder, or it carries something that would be lost. Nothing is changed.
    """
    if isinstance(pipe, nn.Module) and not any(hasattr(pipe, name) for name in COMPONENTS):
        return _twin(pipe)
    olds = components_of(pipe)
    if not olds:
        raise UsageError(f"{type(pipe).__name__} is no autoencoder, and has no vae to swap.")
    news = {name: _twin(old) for name, old in olds.items()}
    for name, old in olds.items():
        if news[name] is not old:
            setattr(pipe, name, news[name])
        for handle in getattr(pipe, "_all_hooks", ()):  # With these, the pipeline sends each model back to the CPU.
            handle.model = news[name] if handle.model is old else handle.model
    return pipe


def components_of(pipe: Any) -> dict[str, Any]:
    """A pipeline's autoencoders, by name."""
    return {name: getattr(pipe, name) for name in COMPONENTS if isinstance(getattr(pipe, name, None), nn.Module)}


def _twin(old: Any) -> Adapter:
    if isinstance(old, Adapter):
        return old
    if any(map(is_group_offloaded, old.modules())):
        raise UsageError("Call swap before the line that switches group offloading on. Nothing was changed.")
    if isinstance(old, Autoencoder):
        return from_native(old, _class_named(current_name(old.arch.config_class)))
    name = type(old).__name__
    if hasattr(old, "_orig_mod"):
        raise UsageError("Call swap before torch.compile, and then use vae.compile(). Nothing was changed.")
    kind = _class_named(name)
    if type(old) is not getattr(diffusers, name, None):
        raise UsageError(f"vaezoo has no swap-in for {type(old).__module__}.{name}. Nothing was changed.")
    accepted = inspect.signature(type(old).__init__).parameters
    with torch.device("meta"):
        arguments = {key: old.config[key] for key in kind._arch_kind.keys() if key in old.config}  # noqa: SIM118
        stock, new = type(old)(**{key: value for key, value in arguments.items() if key in accepted}), kind(**arguments)
    new.register_to_config(**old.config)
    transplant(old, stock, new)
    if hasattr(new, "set_attn_processor"):
        new.set_attn_processor(old.attn_processors)
    switches = {key: value for key, value in vars(old).items() if key in _PEFT_STATE or not key.startswith("_")}
    vars(new).update({key: value for key, value in switches.items() if key not in ("forward", "to", "cuda")})
    return new.set_checkpointing(old.is_gradient_checkpointing)


def _class_named(name: str) -> Any:
    package = importlib.import_module(__package__)
    if not (name[0].isupper() and name in package.__all__):
        raise UsageError(
            f"vaezoo has no swap-in for {name} with diffusers {diffusers.__version__}. Nothing was changed."
        )
    return getattr(package, name)
