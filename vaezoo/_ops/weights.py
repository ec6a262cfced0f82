"""Reads a layer's weights for a kernel that stands in for it."""

from typing import Any

import torch
from torch import Tensor, nn

from .._kernels.devices import keep_until_used
from .._kernels.tensors import autocast_dtype
from .maps import FeatureMap, cast, is_dry
from .offloading import casting_dtype, fetched, is_offloaded
from .ordinary import base_of, declared_weight


def read(layer: nn.Module, x: FeatureMap, *names: str) -> list[Any]:
    """The named parameters, on the device of `x`. They are read on every call, so that they are never stale."""
    if is_dry(x):
        return [getattr(layer, name) for name in names]
    return [v if v is None else v.to(x.device) for v in stored(layer, *names)]


def stored(layer: nn.Module, *names: str) -> list[Any]:
    """The named parameters where they are, or where the layer's offloading hooks put them."""
    if not is_offloaded(layer):
        return [_snapshot(getattr(layer, name)) for name in names]
    with fetched(layer):
        values = [_snapshot(getattr(layer, name)) for name in names]
    for value in values:
        if value is not None:
            keep_until_used(value)
    return values


def _snapshot(weight: Tensor | None) -> Tensor | None:
    """An offloader swaps a parameter's data, perhaps before the kernel has run. An alias keeps what is there now."""
    return weight if weight is None or torch.is_grad_enabled() or torch.compiler.is_compiling() else weight.detach()


def compute_dtype(layer: nn.Module, given: torch.dtype, device: torch.device) -> torch.dtype:
    """The dtype in which a convolution or a linear layer computes, for an input of the dtype `given`."""
    base = base_of(layer)
    weight = declared_weight(base)
    dtype = casting_dtype(base) or (weight.dtype if isinstance(weight, Tensor) else given)
    if dtype.itemsize == 1 or not dtype.is_floating_point:  # A format for storage only.
        dtype = given
    return dtype if dtype == torch.float64 else autocast_dtype(device) or dtype


def cast_for(block: nn.Module, x: FeatureMap) -> FeatureMap:
    """`x` in the dtype of the first convolution of `block`."""
    first = next((m for m in block.modules() if isinstance(m, nn.Conv2d | nn.Conv3d)), None)
    return x if first is None else cast(x, compute_dtype(first, x.dtype, x.device))
