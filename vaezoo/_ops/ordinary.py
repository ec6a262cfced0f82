"""Decides whether a module is provably ordinary, so that a fast kernel may stand in for it. Otherwise it is called."""

import os
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._errors import UsageError
from .offloading import forward_under_offloading

STOCK_SOURCES = (os.path.dirname(nn.modules.__file__) + os.sep, os.path.dirname(os.path.dirname(__file__)) + os.sep)
"""The folders of torch's layers and of this package."""
HOOKED, SUBCLASSED_WEIGHTS = "it has a hook", "its weights are of a tensor subclass"


class LayerError(UsageError):
    """A layer cannot do what is asked. The message is a predicate: `_run` puts the layer's path before it."""

    def __init__(self, layer: nn.Module, problem: str) -> None:
        super().__init__(f"A {type(layer).__name__} {problem}")
        self.layer, self.problem = layer, problem


def why_called(module: nn.Module) -> str | None:
    """Why `module` must be called as it is, or None if it only does what its stock class does."""
    kind, own = type(module), module.__dict__
    if not _is_stock(kind.forward) or (hasattr(kind, "_conv_forward") and not _is_stock(kind._conv_forward)):
        return f"its class, {kind.__name__}, has code of its own or was patched"
    if "_conv_forward" in own or ("forward" in own and not _has_its_own_forward(module)):
        return "one of its methods was replaced"
    if module._compiled_call_impl is not None:
        return "it was compiled by itself"
    if has_hooks(module):
        return HOOKED
    if not torch.compiler.is_compiling():
        for weight in module._parameters.values():
            if weight is not None and type(weight) not in (nn.Parameter, Tensor):
                return SUBCLASSED_WEIGHTS
    return None


def is_ordinary(module: nn.Module, *kinds: type) -> bool:
    """True if `module` is one of `kinds`, and a kernel that reads its weights gives all that calling it would."""
    return isinstance(module, kinds) and why_called(module) is None


def has_own_hooks(module: nn.Module) -> bool:
    # Only in this form does Dynamo guard on them. Otherwise a hook that is added after compiling would never fire.
    own = module.__dict__
    forward = len(own["_forward_hooks"]) + len(own["_forward_pre_hooks"])
    return forward + len(own["_backward_hooks"]) + len(own["_backward_pre_hooks"]) > 0


def has_hooks(module: nn.Module) -> bool:
    if has_own_hooks(module):
        return True
    every = nn.modules.module
    for hooks in (every._global_forward_hooks, every._global_forward_pre_hooks, every._global_backward_hooks):
        # torch's own counters hook every module, only to label their figures.
        if len(hooks) > 0 and not all(_is_torchs_own(hook) for hook in hooks.values()):
            return True
    return False


def global_hooks() -> tuple[int, ...]:
    """The numbers of the hooks that are on every module."""
    every = nn.modules.module
    return *every._global_forward_hooks, *every._global_forward_pre_hooks, *every._global_backward_hooks


def _is_torchs_own(hook: Any) -> bool:
    return getattr(hook, "__module__", "").startswith("torch.")


def _is_stock(method: Any) -> bool:
    """By where its code lies, since a patch may copy the name and may have come before vaezoo was imported."""
    return hasattr(method, "__code__") and method.__code__.co_filename.startswith(STOCK_SOURCES)


def _has_its_own_forward(module: nn.Module) -> bool:
    """True if the `forward` that was set on the instance is the class's, at most wrapped to move or cast weights."""
    if torch.compiler.is_compiling():
        return False
    forward = forward_under_offloading(module)
    return getattr(forward, "__func__", None) is type(module).forward and forward.__self__ is module


class Adapter(NamedTuple):
    """One LoRA: it adds scale · up(down(x))."""

    down: nn.Module
    up: nn.Module
    scale: float


def is_lora(layer: nn.Module) -> bool:
    return type(layer).__module__ == "peft.tuners.lora.layer" and type(layer).__name__ in ("Conv2d", "Conv3d", "Linear")


def adapters_of(layer: Any) -> list[Adapter] | None:
    """What a PEFT LoRA layer adds to its `base_layer`. None if it is no such layer, or has to be called."""
    if not is_lora(layer) or has_hooks(layer) or ("forward" in layer.__dict__ and not _has_its_own_forward(layer)):
        return None
    if layer.merged or layer.disable_adapters:
        return None if layer.merged and layer.disable_adapters else []  # PEFT unmerges in that call.
    adapters = []
    for name in (name for name in layer.active_adapters if name in layer.lora_A):
        down, up, dropout = layer.lora_A[name], layer.lora_B[name], layer.lora_dropout[name]
        drops = dropout.training and not isinstance(dropout, nn.Identity)
        if name in getattr(layer, "lora_variant", layer.use_dora) or drops or why_called(down) or why_called(up):
            return None
        adapters.append(Adapter(down, up, layer.scaling[name]))
    return adapters


def base_of(layer: nn.Module) -> Any:
    """The layer inside PEFT's wrappers, or `layer` itself."""
    return layer.get_base_layer() if hasattr(layer, "get_base_layer") else layer  # type: ignore[operator]
