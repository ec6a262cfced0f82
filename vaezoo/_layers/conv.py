"""Applies a convolution layer by the fastest route that gives its result."""

import math
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

from .._latents import widen
from .._rows.graph import Map, Op, Reach, Rows, Window, join, laid_out, rowwise, whole
from . import winograd
from .direct import Direct, Pad, avoids_conv3d, doubled, from_frames, padded, to_frames, working_dtype
from .leaves import autocasts, base_of, input_dtype, is_eager, is_plain, is_plain_conv

History = Literal["zeros", "copies"]
"""What a causal convolution sees before a clip: zeros, or copies of the first frame."""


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
    site = _Site(layer, base, (before, after, before, after), upsample, lone_frame)
    return _record(site, x) if isinstance(x, Rows) else site.apply(x, site.pad)


def linear(layer: Any, x: Map) -> Map:
    """A linear layer on the channels of each pixel."""

    def apply(band: Tensor) -> Tensor:
        tokens = band.to(input_dtype(layer, band.dtype, band.device)).movedim(1, -1)
        if is_plain(layer, nn.Linear) and layer.weight.itemsize == 1:  # Stored in float8.
            bias = None if layer.bias is None else layer.bias.to(tokens.dtype)
            return nn.functional.linear(tokens, layer.weight.to(tokens.dtype), bias).movedim(-1, 1)
        return layer(tokens).movedim(-1, 1)

    shape = (x.shape[0], base_of(layer).out_features, *x.shape[2:])
    return rowwise(apply, x, shape=shape, copies=0.5 if type(layer) is nn.Linear else 3)


def cast_for(layer: nn.Module, x: Map) -> Map:
    """`x` in the dtype that `layer` computes in."""
    return rowwise(lambda band: band.to(input_dtype(layer, band.dtype, band.device)), x, shape=x.shape)


class _Site(NamedTuple):
    layer: nn.Module
    base: nn.Conv2d | nn.Conv3d
    pad: Pad
    upsample: bool
    lone_frame: History | None

    @property
    def weight_shape(self) -> tuple[int, ...]:
        """After folding: without a time axis unless the kernel really spans frames."""
        base = self.base
        spans = len(base.kernel_size) == 3 and base.kernel_size[0] > 1 and self.lone_frame is None
        return (base.out_channels, base.in_channels // base.groups, *base.kernel_size[0 if spans else -2 :])

    def weights(self, dtype: torch.dtype, device: torch.device) -> tuple[Tensor, Tensor | None]:
        """Read on every call, so that they are never stale."""
        weight, bias = self.base.weight, self.base.bias
        if weight.ndim > len(self.weight_shape):
            folded = widen(weight).sum(2) if self.lone_frame == "copies" else weight[:, :, -1]
            return folded.to(device, dtype), None if bias is None else bias.to(device, dtype)
        return weight.to(device, dtype), None if bias is None else bias.to(device, dtype)

    def output_shape(self, shape: tuple[int, ...], pad: Pad) -> tuple[int, ...]:
        kernel, stride = self.weight_shape[2:], self.base.stride
        sides = (shape[-2] + pad[2] + pad[3], shape[-1] + pad[0] + pad[1])
        sides = tuple(((n - kernel[-1]) // stride[-1] + 1) * (2 if self.upsample else 1) for n in sides)
        frames = ((shape[2] - kernel[0]) // stride[0] + 1,) if len(kernel) == 3 else shape[2:-2]
        return (shape[0], self.base.out_channels, *frames, *sides)

    def suits_winograd(self, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> bool:
        simple = self.base.groups == 1 and max(self.base.stride) == 1 and not autocasts(device)
        return simple and winograd.suits(self.weight_shape, dtype, device, math.prod(shape) // shape[1])

    def apply(self, x: Tensor, pad: Pad) -> Tensor:
        x = x.to(input_dtype(self.layer, x.dtype, x.device))
        if not is_plain_conv(self.layer):
            return self.call(x, pad)
        dtype = self.base.weight.dtype if autocasts(x.device) and self.base.weight.dtype.itemsize > 1 else x.dtype
        working = working_dtype(dtype, x.device)
        weight, bias = self.weights(working, x.device)
        given = x.dtype
        if not autocasts(x.device):
            x = x.to(working)
        whole_map = pad == self.pad or not self.upsample
        if is_eager(x) and whole_map and self.suits_winograd(self.output_shape(x.shape, pad), working, x.device):
            y = winograd.convolve(x, weight, bias, pad, self.upsample)
        else:
            y = Direct(weight, bias, self.base.stride, self.base.groups, self.upsample)(x, pad)
        return y if working == dtype else y.to(given)

    def call(self, x: Tensor, pad: Pad) -> Tensor:
        """Call the layer itself. It adds its own padding everywhere, so what that spoils is cropped."""
        own, stride = self.base.padding[-1], self.base.stride[-1]
        assert isinstance(own, int)
        height, width = self.output_shape(x.shape, pad)[-2:]
        if self.upsample:  # Of a doubled halo, only the nearer line is needed.
            left, right, top, bottom = (2 * n - 1 for n in pad)
            x, pad = doubled(x), (left, right, top, bottom)
        left, top = (n - own if n >= own else (n - own) % stride for n in pad[::2])
        x = padded(x, (left, max(pad[1] - own, 0), top, max(pad[3] - own, 0)))
        y = self.layer(x) if len(self.base.kernel_size) == 3 else from_frames(self.layer(to_frames(x)), x)
        if pad == self.pad:
            return y
        column, row = (own + left - pad[0]) // stride, (own + top - pad[2]) // stride
        return y[..., row : row + height, column : column + width].clone()


def _record(site: _Site, x: Rows) -> Map:
    graph, base, shape = x.graph, site.base, site.output_shape(x.shape, site.pad)
    if base.padding_mode != "zeros":
        return whole(lambda all_rows: site.apply(all_rows, site.pad), x, shape)
    before, stride = site.pad[0], base.stride[-1]
    reach = Reach(2 if site.upsample else 1, stride, before, base.kernel_size[-1] - stride - before)
    working = working_dtype(graph.dtype, graph.device)
    prepared = is_plain_conv(site.layer) and not torch.is_grad_enabled() and not autocasts(graph.device)
    transformed = winograd.held_bytes(site.weight_shape, site.upsample)
    fast = prepared and site.suits_winograd(shape, working, graph.device) and transformed <= graph.weight_limit

    def open_kernel() -> Callable[[Window, Tensor], Tensor]:
        convolve: Callable[[Tensor, Pad], Tensor] = site.apply
        dtype = input_dtype(site.layer, graph.dtype, graph.device)
        inner = working_dtype(dtype, graph.device)
        if fast and inner == torch.float32:
            convolve = winograd.Winograd(*site.weights(inner, graph.device), site.upsample)
        elif prepared:
            convolve = Direct(*site.weights(inner, graph.device), base.stride, base.groups, site.upsample)

        def kernel(window: Window, band: Tensor) -> Tensor:
            sides = site.pad[:2]
            if graph.wrap_columns and (reach.above or reach.below):
                band, sides = _wrapped(band, reach.above, reach.below), (0, 0)
            pad = (*sides, window.above, window.below)
            return convolve(band.to(inner), pad).to(dtype) if prepared else convolve(band, pad)

        return kernel

    weight_bytes = math.prod(site.weight_shape) * working.itemsize * (16 if site.upsample else 9) // 9
    rearranged = prepared and (graph.device.type == "cpu" or site.upsample or site.lone_frame is not None)

    def scratch(window: Window) -> float:
        low, high = reach.rows(window.start, window.stop)
        rows = window.stop - window.start
        read = (high - low) * x.row_size // x.shape[-1] * (x.shape[-1] + 2 * before) * working.itemsize
        written = rows * math.prod(shape) // shape[-2] * working.itemsize
        converted = working != graph.dtype
        total = read * (converted + (graph.wrap_columns and before > 0))
        if fast:
            inside = winograd.scratch_bytes(site.weight_shape, (*shape[:-2], rows, shape[-1]), site.upsample)
            total += inside - (0 if converted else written)
            opening = weight_bytes * (converted + 1 / (site.weight_shape[2] if len(site.weight_shape) == 5 else 1))
        else:
            total += _direct_scratch(site, window, read, written, weight_bytes, working, graph.device)
            total += written * (converted + (0 if prepared else 3))
            merging = 45 / 16 * graph.wide_itemsize / working.itemsize - 1 if site.upsample else 0
            opening = weight_bytes * rearranged * (merging + converted + (site.lone_frame is not None))
        return max(total, opening - written if window.start == 0 or reach.above > window.above else 0)

    op = Op(open_kernel, scratch, transformed if fast else weight_bytes * rearranged, winograd.TILE if fast else 1)
    return Rows(graph, shape, op, ((x, reach),))


def _direct_scratch(
    site: _Site, window: Window, read: int, written: int, weights: int, dtype: torch.dtype, device: torch.device
) -> float:
    """What `Direct` and the kernel under it hold beside a band of `read` bytes and a result of `written`."""
    shape = site.weight_shape
    stacked = len(shape) == 5 and avoids_conv3d(device, dtype)
    lopsided = window.above != window.below or site.pad[0] != site.pad[1]
    total: float = read * lopsided
    if stacked:
        read = written * math.prod(shape[1:3]) // shape[0]
        read += read * 2 // (window.stop - window.start) if shape[-1] > 1 else 0
    total += read * (stacked or not (window.dense or lopsided))
    if device.type != "cpu":
        return total + read  # A guess at the library's workspace.
    # oneDNN copies the weights into blocks of 16 channels. Small or float64 inputs are unfolded instead.
    unfolded = 16 * read * shape[0] // shape[1] if site.upsample else written * math.prod(shape[1:]) // shape[0]
    if dtype == torch.float64 or read <= 20480 * dtype.itemsize * 1.2:
        total += unfolded * (shape[-1] > 1) + written * (site.base.groups > 1)
    blocked = weights * math.prod(-(-n // 16) * 16 / n for n in shape[: 2 if shape[1] > 4 else 1])
    return total + blocked


def _wrapped(x: Tensor, left: int, right: int) -> Tensor:
    """`x` with columns from the opposite edges on either side."""
    width = x.shape[-1]
    before, after = ([x[..., i % width, None] for i in columns] for columns in (range(-left, 0), range(right)))
    return laid_out(join([*before, x, *after], -1))
