"""Moves a model's layers into its swap-in. What its user did to it comes along, or is refused by name."""

import copy
import os
from typing import Any

import diffusers
from torch import nn

from .._errors import UsageError
from .._ops import Block, offloading
from .._ops.ordinary import STOCK_SOURCES, has_own_hooks
from ._attention import require_equivalent

_SOURCES = (*STOCK_SOURCES, os.path.dirname(diffusers.__file__) + os.sep)
_PLAIN_VALUES = (bool, int, float, str, tuple, type(None))
_CARRIED = ("training", "is_causal")
_WITHOUT_EFFECT = ("gradient_checkpointing", "checkpointing", "fused_projections", "padding_mode")
_METHODS = ("encode", "decode", "_encode", "_decode", "tiled_encode", "tiled_decode", "_conv_forward")


def transplant(old: nn.Module, stock: nn.Module, new: nn.Module) -> None:
    """Fill `new`, which is on the meta device.

    `stock` is what `old` was like when it was built. `old` is not changed.
    """
    hooked: list[tuple[nn.Module, nn.Module]] = []
    _visit("", old, stock, new.train(old.training), hooked)
    for theirs, ours in hooked:
        _copy_hooks(theirs, ours)


def _visit(path: str, old: Any, stock: Any, new: Any, hooked: list[tuple[nn.Module, nn.Module]]) -> None:
    """`new` is None for a module that only diffusers has."""
    _refuse_changes(path, old, stock)
    if new is not None:
        for name in (*new._parameters, *new._buffers):
            setattr(new, name, getattr(old, name, None))
        _carry_added_tensors(old, stock, new)
        vars(new).update({name: vars(old)[name] for name in _CARRIED if name in vars(old) and name in vars(new)})
        if isinstance(old, nn.Conv2d | nn.Conv3d) and any(old.padding):  # With no padding, the mode does nothing.
            new.padding_mode = old.padding_mode
        hooked += [(old, new)] if "forward" in vars(old) else []
    elif tensors := _added_tensors(old, stock):
        raise _refusal(f"{path}.{tensors[0]}", "was added")
    added = {name for name, child in old._modules.items() if child is not None} - stock._modules.keys()
    # The fused projection is a copy of to_q, to_k and to_v.
    if added := added - ({"to_qkv"} if getattr(old, "fused_projections", False) else set()):
        raise _refusal(f"{path}.{min(added)}", "was added")
    for name, original in stock._modules.items():
        child, place = getattr(old, name, None), None if new is None else new._modules.get(name)
        if original is None or (child is None and not path):
            if child is not None:
                raise _refusal(f"{path}.{name}", "was added")
            if place is not None:
                setattr(new, name, None)
        elif child is not None and _is_same_layer(original, place):
            new._modules[name] = child  # With all its hooks and patches, even if it is the user's own layer.
        else:
            _visit(f"{path}.{name}", child, original, place, hooked)


def _added_tensors(old: nn.Module, stock: nn.Module) -> list[str]:
    return [name for name in (*old._parameters, *old._buffers) if not hasattr(stock, name)]


def _carry_added_tensors(old: nn.Module, stock: nn.Module, new: nn.Module) -> None:
    """Trainers keep things of their own on the model, such as the latent statistics as buffers."""
    for name in _added_tensors(old, stock):
        if hasattr(new, name) and name not in (*new._parameters, *new._buffers):
            raise _refusal(f".{name}", "is a tensor with a name that vaezoo's class uses itself")
        if name in old._parameters:
            new._parameters[name] = old._parameters[name]
        else:
            new.register_buffer(name, old._buffers[name], persistent=name not in old._non_persistent_buffers_set)
    taken = {*vars(stock), *vars(new), *dir(type(new))}
    vars(new).update(
        {
            name: value
            for name, value in vars(old).items()
            if name not in taken and name[0] != "_" and not callable(value)
        }
    )


def _is_same_layer(original: nn.Module, ours: nn.Module | None) -> bool:
    if ours is None or isinstance(ours, Block | nn.ModuleList) or type(ours) is not type(original):
        return False
    return ours.extra_repr() == original.extra_repr() or not list(ours.parameters())


def _refuse_changes(path: str, old: Any, stock: nn.Module) -> None:
    if type(old) is not type(stock):
        raise _refusal(path, "was removed" if old is None else f"was replaced by a {type(old).__name__}")
    code = getattr(type(old).forward, "__code__", None)
    if code is None or not code.co_filename.startswith(_SOURCES):
        raise _refusal(path, f"is a {type(old).__name__}, whose forward was patched")
    replaced = (
        "forward" in vars(old)
        and getattr(offloading.forward_under_offloading(old), "__func__", None) is not type(old).forward
    )
    if replaced or vars(old).keys() & set(_METHODS) or has_own_hooks(old) or old._compiled_call_impl is not None:
        raise _refusal(path, "is hooked or patched")
    if hasattr(stock, "processor") and type(old.processor) is not type(stock.processor):
        require_equivalent(old.processor)
    for name, value in vars(stock).items() if path else ():
        matters = isinstance(value, _PLAIN_VALUES) and name not in (*_CARRIED, *_WITHOUT_EFFECT)
        if matters and not name.startswith("_gradient") and vars(old).get(name, value) != value:
            raise _refusal(path, f"has a changed {name}")


def _copy_hooks(old: Any, new: nn.Module) -> None:
    """Those that offload or cast weights. They know a module's weights by name, and ours have the same names."""
    if "_hf_hook" in vars(old):
        from accelerate.hooks import add_hook_to_module

        add_hook_to_module(new, old._hf_hook)
    for name, hook in old._diffusers_hook.hooks.items() if "_diffusers_hook" in vars(old) else ():
        diffusers.hooks.HookRegistry.check_if_exists_or_initialize(new).register_hook(copy.copy(hook), name)


def _refusal(path: str, change: str) -> UsageError:
    return UsageError(
        f"vae{path} {change}, which swap cannot carry over. Swap first, and make that change afterwards. "
        "Nothing was changed."
    )
