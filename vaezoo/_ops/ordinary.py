"""Decides whether a module is provably ordinary, so that a fast kernel may stand in for it. Otherwise it is called."""

import os
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._errors import UsageError
from .._kernels.torch_private import global_module_hooks
from . import scope
from .offloading import forward_under_offloading

STOCK_SOURCES = (os.path.dirname(nn.modules.__file__) + os.sep, os.path.dirname(os.path.dirname(__file__)) + os.sep)
"""The folders of torch's layers and of this package."""
LAYER_WEIGHTS = ("weight", "bias", "gamma", "running_mean", "running_var")
"""What our kernels read from a layer. A block lists the weights that it reads itself in `own_weights`."""
HOOKED = "it has a hook"
COMPILED = "it was compiled by itself"
COMPUTED_WEIGHTS = "its weights are computed, as by a parametrization"
SUBCLASSED_WEIGHTS = "its weights are of a tensor subclass"


class LayerError(UsageError):
    """A layer cannot do what is asked. The message is a predicate: `_run` puts the layer's path before it."""

    def __init__(self, layer: nn.Module, problem: str) -> None:
        super().__init__(f"A {type(layer).__name__} {problem}")
        self.layer, self.problem = layer, problem


def fallback_reason(module: nn.Module) -> str | None:
    """Why `module` must be called as it is, or None if it only does what its stock class does."""
    kind, own = type(module), module.__dict__
    if _has_code_of_its_own(kind):
        return f"its class, {kind.__name__}, has code of its own or was patched"
    if "_conv_forward" in own or ("forward" in own and not _has_its_own_forward(module)):
        return "one of its methods was replaced"
    if has_hooks(module):
        return HOOKED
    if module._compiled_call_impl is not None:
        return COMPILED
    if torch.compiler.is_compiling():  # The compiler follows whatever gives the weights.
        return None
    if _computes_weights(kind):
        return COMPUTED_WEIGHTS
    for weight in module._parameters.values():
        if weight is not None and type(weight) not in (nn.Parameter, Tensor):
            return SUBCLASSED_WEIGHTS
    return None


def is_ordinary(module: nn.Module, *kinds: type) -> bool:
    """True if `module` is one of `kinds`, and a kernel that reads its weights gives all that calling it would."""
    if not isinstance(module, kinds) or fallback_reason(module) is not None:
        return False
    # A rerun must save the same tensors as the forward pass, even if a hook has been removed since.
    witness = scope.current().witness
    return witness is None or module not in witness.paths


def weight_names(kind: type) -> tuple[str, ...]:
    return getattr(kind, "own_weights", LAYER_WEIGHTS)


def declared_weight(layer: Any) -> Any:
    """A tensor with the shape, the dtype and the device of `layer.weight`, or None. Its values are meaningless.

    Reading a computed weight would run its code, which may draw random numbers or update a state.
    """
    if torch.compiler.is_compiling() or not isinstance(getattr(type(layer), "weight", None), property):
        return getattr(layer, "weight", None)
    stored = max(layer.parameters(), key=Tensor.numel, default=None)
    if stored is None or not isinstance(layer, nn.Conv2d | nn.Conv3d | nn.Linear):
        return layer.weight
    if isinstance(layer, nn.Linear):
        shape = [layer.out_features, layer.in_features]
    else:
        shape = [layer.out_channels, layer.in_channels // layer.groups, *layer.kernel_size]
    return stored.detach().as_strided(shape, [0] * len(shape))


def _has_code_of_its_own(kind: Any) -> bool:
    if not _is_stock(kind.forward) or (hasattr(kind, "_conv_forward") and not _is_stock(kind._conv_forward)):
        return True
    if torch.compiler.is_compiling() or kind.__module__.startswith(("torch.", "vaezoo.")):
        return False
    is_block = hasattr(kind, "own_weights")  # Its `forward` calls other methods, which a subclass may replace.
    return is_block or kind.__call__ is not nn.Module.__call__


def _computes_weights(kind: type) -> bool:
    """`torch.nn.utils.parametrize` makes a subclass in which the weight is a property, and so do some users."""
    if kind.__module__.startswith(("torch.nn.modules.", "vaezoo.")):
        return False
    return any(isinstance(getattr(kind, name, None), property) for name in weight_names(kind))


def has_own_hooks(module: nn.Module) -> bool:
    # Only in this form does Dynamo guard on them. Otherwise a hook that is added after compiling would never fire.
    own = module.__dict__
    forward = len(own["_forward_hooks"]) + len(own["_forward_pre_hooks"])
    return forward + len(own["_backward_hooks"]) + len(own["_backward_pre_hooks"]) > 0


def has_hooks(module: nn.Module) -> bool:
    if has_own_hooks(module):
        return True
    for hooks in global_module_hooks():
        # torch's own counters hook every module, only to label their figures.
        if len(hooks) > 0 and not all(_is_torchs_own(hook) for hook in hooks.values()):
            return True
    return False


def global_hooks() -> tuple[int, ...]:
    """The numbers of the hooks that are on every module."""
    return tuple([number for hooks in global_module_hooks() for number in hooks])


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


def is_changed_lora(layer: nn.Module) -> bool:
    """True if PEFT's wrapper itself has a hook or a patch."""
    return has_hooks(layer) or ("forward" in layer.__dict__ and not _has_its_own_forward(layer))


def adapters_of(layer: Any) -> list[Adapter] | None:
    """What a PEFT LoRA layer adds to its `base_layer`. None if it is no such layer, or has to be called."""
    if not is_lora(layer) or is_changed_lora(layer):
        return None
    if layer.merged or layer.disable_adapters:
        return None if layer.merged and layer.disable_adapters else []  # PEFT unmerges in that call.
    adapters = []
    for name in (name for name in layer.active_adapters if name in layer.lora_A):
        down, up, dropout = layer.lora_A[name], layer.lora_B[name], layer.lora_dropout[name]
        drops = dropout.training and not isinstance(dropout, nn.Identity)
        is_variant = name in getattr(layer, "lora_variant", layer.use_dora)
        if is_variant or drops or fallback_reason(down) or fallback_reason(up) or fallback_reason(dropout):
            return None
        adapters.append(Adapter(down, up, layer.scaling[name]))
    return adapters


def base_of(layer: nn.Module) -> Any:
    """The layer inside PEFT's wrappers, or `layer` itself."""
    return layer.get_base_layer() if hasattr(layer, "get_base_layer") else layer  # type: ignore[operator]
