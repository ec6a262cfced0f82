"""Convolutions and linear layers, on tensors or `Rows`."""

from typing import Any

from torch import Tensor, nn

from .._rows.graph import Map, Rows, rowwise
from .conv_bands import record
from .conv_site import History, Site
from .leaves import base_of, input_dtype, is_eager, is_plain
from .products import FEW_PIXELS, product


def conv(
    layer: nn.Module | None,
    x: Map,
    *,
    pad: tuple[int, int] | None = None,
    upsample: bool = False,
    lone_frame: History | None = None,
) -> Map:
    """`layer(x)`. No layer is the identity, and a 2-D layer acts on each frame of a clip.

    Args:
        pad: Zeros before and after on both image axes, for a layer that has no padding of its own.
        upsample: Repeat every pixel 2×2 first.
        lone_frame: `x` is one frame with this history, so a 2-D kernel does. Only for plain layers.
    """
    if layer is None:
        return x
    base = base_of(layer)
    before, after = pad or (base.padding[-1], base.padding[-1])
    site = Site(layer, base, (before, after, before, after), upsample, lone_frame)
    return record(site, x) if isinstance(x, Rows) else site.apply(x, site.pad)


def linear(layer: Any, x: Map) -> Map:
    """A linear layer on the channels of each pixel."""

    def apply(band: Tensor) -> Tensor:
        tokens = band.to(input_dtype(layer, band.dtype, band.device)).movedim(1, -1)
        if is_plain(layer, nn.Linear) and layer.weight.itemsize == 1:  # Stored in float8.
            bias = None if layer.bias is None else layer.bias.to(tokens.dtype)
            return nn.functional.linear(tokens, layer.weight.to(tokens.dtype), bias).movedim(-1, 1)
        if is_plain(layer, nn.Linear) and band.device.type == "cpu" and is_eager(band):
            return product(tokens, layer.weight, layer.bias).movedim(-1, 1)
        return layer(tokens).movedim(-1, 1)

    shape = (x.shape[0], base_of(layer).out_features, *x.shape[2:])

    def turned(rows: int) -> float:
        assert isinstance(x, Rows)
        pixels = rows * x.row_size // x.shape[1]
        return pixels * shape[1] * x.graph.dtype.itemsize / 2 if pixels <= FEW_PIXELS else 0

    return rowwise(apply, x, shape=shape, copies=0.5 if type(layer) is nn.Linear else 3, extra=turned)


def cast_for(layer: nn.Module, x: Map) -> Map:
    """`x` in the dtype that `layer` computes in."""
    return rowwise(lambda band: band.to(input_dtype(layer, band.dtype, band.device)), x, shape=x.shape)
