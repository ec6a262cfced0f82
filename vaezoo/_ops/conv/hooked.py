"""A convolution layer that has to be called as it is."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from ..._bands.graph import LazyMap, Operation, Window
from ..._kernels.convolution import Pad
from ..._kernels.tensors import from_frames, to_frames
from ..._kernels.torch.padding import Modes, doubled, padded, zero_padded
from ..calling import Invoke, call, invoke_on_band, may_split
from ..maps import FeatureMap, computed, graph_of, like
from ..ordinary import declared_weight
from .banded import band_modes, window_pad
from .call import ConvCall


def call_as_is(
    layer: nn.Module, x: FeatureMap, geometry: ConvCall | None, pad: Pad, mode: str, upsample: bool, dtype: torch.dtype
) -> FeatureMap:
    """`layer` on `x`, doubled if `upsample` and then padded. `geometry` is that of the whole step, if it is known."""
    graph = graph_of(x)
    if geometry is not None and may_split(layer, x):
        return like(x, _in_bands(layer, computed(x), geometry, dtype))

    def around(invoke: Invoke, rows: Tensor) -> Tensor:
        if geometry is not None and graph is not None and (graph.wrap_rows or graph.wrap_columns):
            return _with_halo(invoke, rows.to(dtype), geometry, geometry.pad, geometry.modes)
        rows = zero_padded(*padded(doubled(rows) if upsample else rows, pad, (mode, mode))).to(dtype)
        return _on_clips(invoke, layer, rows)

    sides = [n * (1 + upsample) + sum(lines) for n, lines in zip(x.shape[-2:], (pad[2:], pad[:2]))]
    shape = (*x.shape[:-2], *sides) if geometry is None else geometry.output_shape(tuple(x.shape), geometry.pad)
    return call(layer, x, around=around, shape=shape, dtype=dtype)


def _on_clips(invoke: Invoke, layer: nn.Module, x: Tensor) -> Tensor:
    """A 2-D layer acts on each frame."""
    flat = x.ndim == 5 and any(isinstance(module, nn.Conv2d) for module in layer.modules())
    return from_frames(invoke(to_frames(x)), x) if flat else invoke(x)


def _in_bands(layer: nn.Module, x: LazyMap, geometry: ConvCall, dtype: torch.dtype) -> LazyMap:
    shape, field, row_bytes = geometry.output_shape(x.shape, geometry.pad), geometry.field, x.row_bytes
    weight = declared_weight(geometry.layer)
    taps, weight_bytes = math.prod(weight.shape[2:]), weight.nbytes

    def convolve(window: Window, band: Tensor) -> Tensor:
        pad = window_pad(geometry, window)
        return _with_halo(
            lambda given: invoke_on_band(layer, given), band.to(dtype), geometry, pad, band_modes(geometry)
        )

    def workspace(window: Window) -> float:
        """torch may unfold the input, and the layer runs twice."""
        low, high = field.rows(window.start, window.stop)
        read = (high - low + 2) * row_bytes * field.up**2
        return (3 + taps) * read + 3 * read * shape[1] / x.shape[1] + 2 * weight_bytes

    return LazyMap(x.graph, shape, dtype, Operation(lambda: convolve, workspace, tile_rows=1), ((x, field),))


def _with_halo(invoke: Invoke, x: Tensor, geometry: ConvCall, pad: Pad, modes: Modes) -> Tensor:
    """Call the layer on `x` with real lines around it. The layer pads as well, and what that spoils is cropped."""
    base: Any = geometry.layer
    own, stride = base.padding[-1], base.stride[-1]
    height, width = geometry.output_shape(tuple(x.shape), pad)[-2:]
    x = zero_padded(*padded(x, pad, modes))
    x = doubled(x)[..., 1:-1, 1:-1] if geometry.upsample else x
    extra = -own % stride  # So that the layer's own padding is a whole number of steps.
    y = _on_clips(invoke, base, zero_padded(x, (extra, 0, extra, 0)))
    first = (own + extra) // stride
    return y[..., first : first + height, first : first + width].clone()
