"""Activations, gates and dropout."""

from typing import Any

from torch import nn

from .._kernels import torch_private
from .calling import call
from .maps import FeatureMap, apply, backend_of, mapped, section
from .ordinary import is_ordinary
from .pending import Pending

_LAYERS = {"silu": nn.SiLU, "mish": nn.Mish, "gelu": nn.GELU, "relu": nn.ReLU}
ACTIVATIONS = (*_LAYERS, "swish")
"""As configs name them."""


def activation_layer(name: str | None) -> nn.Module:
    """The layer for one of `ACTIVATIONS`. None is the identity."""
    return nn.Identity() if name is None else _LAYERS.get(name.lower(), nn.SiLU)()


def fusable(layer: nn.Module | None) -> tuple[str | None, nn.Module | None]:
    """An activation as the name that kernels know it by, or else as a layer that is left to apply."""
    if layer is None or is_ordinary(layer, nn.Identity):
        return None, None
    for name, kind in _LAYERS.items():
        if is_ordinary(layer, kind) and getattr(layer, "approximate", "none") == "none":
            return name, None
    return None, layer


def activate(layer: nn.Module | None, x: FeatureMap) -> FeatureMap:
    name, other = fusable(layer)
    if other is not None and is_ordinary(other, nn.LeakyReLU):
        slope: Any = other.negative_slope
        return mapped(lambda band: nn.functional.leaky_relu(band, slope), x)
    if other is not None:
        return call(other, x, local=isinstance(other, (*_LAYERS.values(), nn.LeakyReLU)))
    if name is None:
        return x
    if isinstance(x, Pending):
        return Pending(x.backend, x.finishing(name))
    return apply(backend_of(x).finish, x, {"activation": name})


def gate(layer: nn.Module, x: FeatureMap) -> FeatureMap:
    """The first half of the channels, times the activation `layer` of the second."""
    half, name = x.shape[1] // 2, fusable(layer)[0]
    if name is None:
        return mapped(lambda a, b: a * b, section(x, 1, 0, half), activate(layer, section(x, 1, half, 2 * half)))
    return apply(backend_of(x).gate, x, {"activation": name}, shape=(x.shape[0], half, *x.shape[2:]))


def dropout(layer: nn.Module, x: FeatureMap) -> FeatureMap:
    if not is_ordinary(layer, nn.Dropout, nn.Identity):
        return call(layer, x, local=isinstance(layer, nn.Dropout) and not is_dropping(layer))
    if not is_dropping(layer):
        return x
    # torch draws in the order of memory, and the layout differs between a pass with gradients and one without.
    return mapped(lambda band: nn.functional.dropout(band.contiguous(), layer.p), x, copies=2)  # type: ignore[arg-type]


def is_dropping(layer: nn.Module) -> bool:
    return isinstance(layer, torch_private.Dropout) and layer.training and layer.p > 0
