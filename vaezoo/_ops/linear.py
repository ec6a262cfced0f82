"""Linear layers on the channels of each pixel."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .._kernels.tensors import channels_second, split_axis
from . import weights
from .calling import Invoke, call, invoke
from .maps import FeatureMap, backend_of, cast, concat, graph_of, mapped
from .offloading import is_offloaded
from .ordinary import adapters_of, base_of, is_ordinary


def linear(layer: nn.Module, x: FeatureMap, scale: float = 1) -> FeatureMap:
    """`layer(x)`. A LoRA passes a `scale` for its own small layers."""
    adapters = adapters_of(layer)
    if adapters is not None:
        y = linear(base_of(layer), x)
        for adapter in adapters:
            y = y + cast(linear(adapter.up, linear(adapter.down, x), adapter.scale), y.dtype)
        return y
    dtype = weights.compute_dtype(layer, x.dtype, x.device)
    if is_readable(layer, x, nn.Linear):
        weight, bias = weights.read(layer, x, "weight", "bias")
        return _product(cast(x, dtype), weight, bias, scale)

    def on_tokens(invoke: Invoke, rows: Tensor) -> Tensor:
        y = channels_second(split_axis(invoke(rows.to(dtype).movedim(1, -1).flatten(1, -2)), 1, rows.shape[2:]))
        return y if scale == 1 else y * scale

    shape = (x.shape[0], getattr(base_of(layer), "out_features", x.shape[1]), *x.shape[2:])
    return call(layer, x, around=on_tokens, shape=shape, dtype=dtype, local=True)


def linear_joined(layers: Sequence[nn.Module], x: FeatureMap) -> FeatureMap:
    """The results of several layers, one after the other along the channels."""
    alike = all(
        is_readable(layer, x, nn.Linear) and (layer.bias is None) == (layers[0].bias is None) for layer in layers
    )
    if not (alike and backend_of(x).fuses) or torch.is_grad_enabled():
        return concat([linear(layer, x) for layer in layers], 1)
    # Joining the weights moves far fewer bytes than joining the results.
    parts = zip(*(weights.read(layer, x, "weight", "bias") for layer in layers))
    weight, bias = (None if values[0] is None else torch.cat(values) for values in parts)
    return _product(cast(x, weights.compute_dtype(layers[0], x.dtype, x.device)), weight, bias, 1)  # type: ignore[arg-type]


def linear_of_vectors(layer: nn.Module, x: Tensor) -> Tensor:
    """`layer(x)` for (B, C) values, whatever dtype its weights are stored in."""
    x = x.to(weights.compute_dtype(layer, x.dtype, x.device))
    if not is_readable(layer, x, nn.Linear):
        return invoke(layer, x)
    weight, bias = weights.read(layer, x, "weight", "bias")
    return nn.functional.linear(x, weight.to(x.dtype), None if bias is None else bias.to(x.dtype))


def is_readable(layer: nn.Module, x: FeatureMap, *kinds: type) -> bool:
    """True if a kernel may stand in for `layer`. A gradient can reach an offloaded weight only through its hooks."""
    if not is_ordinary(layer, *kinds):
        return False
    return not (is_offloaded(layer) and torch.is_grad_enabled() and layer.weight.requires_grad and not graph_of(x))  # type: ignore[union-attr]


def _product(x: FeatureMap, weight: Tensor, bias: Any, scale: float) -> FeatureMap:
    kernel, dtype, shape = backend_of(x).linear, x.dtype, (x.shape[0], len(weight), *x.shape[2:])
    row_pixels, widest = math.prod(shape) // shape[1] // shape[-2], max(weight.shape)

    def multiply(band: Tensor) -> Tensor:
        values = [v if v is None else v.to(dtype) if scale == 1 else v.to(dtype) * scale for v in (weight, bias)]
        return kernel.run(band, *values)

    def workspace(rows: int) -> float:
        copies = kernel.workspace(dtype, pixels=rows * row_pixels, channels=widest)
        converted = 4 * weight.numel() * (weight.dtype != dtype or dtype.itemsize < 4)
        return copies * rows * row_pixels * widest * dtype.itemsize + converted

    return mapped(multiply, x, shape=shape, extra=workspace)
