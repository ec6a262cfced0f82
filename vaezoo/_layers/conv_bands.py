"""A convolution as a node of a graph: which kernel runs its bands, and the bytes that this costs."""

import math
from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from .._rows.graph import Map, Op, Reach, Rows, Window, join, whole
from . import winograd
from .conv_site import Site
from .direct import Direct, avoids_conv3d, working_dtype
from .leaves import autocasts, input_dtype, is_plain_conv
from .products import FEW_PIXELS, AsStored, strip_rows

MAX_APPETITE = 8 << 20
UNFOLDED_ELEMENTS = 20480
"""Up to this size of input, and in float64, torch's CPU kernel unfolds the input instead of calling oneDNN."""


def record(site: Site, x: Rows) -> Map:
    if site.base.padding_mode != "zeros":
        return whole(lambda all_rows: site.apply(all_rows, site.pad), x, site.output_shape(x.shape, site.pad))
    node = _Convolution(site, x)
    op = Op(node.open, node.scratch, node.held(), min(node.weight_bytes, MAX_APPETITE), tile=1)
    if node.kind is winograd.Winograd:
        op = replace(op, tile=winograd.TILE, pieces=node.pieces, shares=node.tables)
    elif node.kind is AsStored and site.weight_shape[-1] > 1:
        op = replace(op, tile=node.shape[-2])
    return Rows(x.graph, node.shape, op, ((x, node.reach),))


class _Convolution:
    def __init__(self, site: Site, x: Rows) -> None:
        self.site, self.graph, self.given, self.shape = site, x.graph, x.shape, site.output_shape(x.shape, site.pad)
        before, stride, device = site.pad[0], site.base.stride[-1], x.graph.device
        self.reach = Reach(2 if site.upsample else 1, stride, before, site.base.kernel_size[-1] - stride - before)
        self.dtype, self.weight_shape = working_dtype(x.graph.dtype, device), site.weight_shape
        self.converted = self.dtype != x.graph.dtype
        self.weight_bytes = math.prod(self.weight_shape) * self.dtype.itemsize
        self.kind: type | None = None
        """None: nothing can be prepared, and each band is a call of its own."""
        if is_plain_conv(site.layer) and not torch.is_grad_enabled() and not autocasts(device):
            affordable = winograd.held_bytes(self.weight_shape, site.upsample) <= x.graph.weight_limit
            affordable &= self.dtype == working_dtype(input_dtype(site.layer, x.graph.dtype, device), device)
            fast = affordable and site.suits_winograd(self.shape, self.dtype, device)
            self.kind = winograd.Winograd if fast else AsStored if site.suits_product(x.shape, device) else Direct
        self.pieces = self.kind is winograd.Winograd and not (self.converted or x.graph.wrap_columns)

    def open(self) -> Callable[[Window, Any], Tensor]:
        site, graph, reach = self.site, self.graph, self.reach
        dtype = input_dtype(site.layer, graph.dtype, graph.device)  # A model may be cast in part.
        working = working_dtype(dtype, graph.device)
        convolve: Callable[..., Tensor] = site.apply
        if self.kind is winograd.Winograd:
            convolve = winograd.Winograd(*site.weights(working, graph.device), site.upsample)
        elif self.kind is not None:
            convolve = site.kernel(self.kind, working, graph.device)

        def kernel(window: Window, band: Any) -> Tensor:
            sides = site.pad[:2]
            if graph.wrap_columns and (reach.above or reach.below):
                band, sides = _wrapped(band, reach.above, reach.below), (0, 0)
            pad = (*sides, window.above, window.below)
            if self.kind is winograd.Winograd:
                pieces = [piece.to(working) for piece in (band if self.pieces else [band])]
                return convolve(pieces, pad, graph.shared if window.usual else None).to(dtype)
            return convolve(band.to(working), pad).to(dtype) if self.kind else convolve(band, pad)

        return kernel

    def tables(self, window: Window) -> tuple[Hashable, int]:
        return winograd.table_bytes(self.weight_shape, self._band(window), self.site.upsample)

    def _band(self, window: Window) -> tuple[int, ...]:
        return (*self.shape[:-2], window.stop - window.start, self.shape[-1])

    def held(self) -> int:
        site = self.site
        if self.kind is winograd.Winograd:
            return winograd.held_bytes(self.weight_shape, site.upsample)
        if self.kind is Direct and site.upsample:
            return self.weight_bytes * 16 // 9
        cpu, taps = self.graph.device.type == "cpu", math.prod(self.weight_shape[2:])
        relaid = self.kind is Direct and cpu and taps > 1 and self.weight_shape[1] > 1
        copied = relaid or self.converted or site.lone_frame == "copies"
        copied |= self.kind is AsStored and site.lone_frame is not None
        return self.weight_bytes if self.kind and copied else 0

    def scratch(self, window: Window) -> float:
        low, high = self.reach.rows(window.start, window.stop)
        rows, before, size = window.stop - window.start, self.site.pad[0], self.dtype.itemsize
        read = math.prod(self.given[:-2]) * (high - low) * (self.given[-1] + 2 * before) * size
        written = math.prod(self.shape[:-2]) * rows * self.shape[-1] * size
        work: float
        if self.kind is winograd.Winograd:
            work = winograd.scratch_bytes(self.weight_shape, self._band(window), self.site.upsample, window.usual)
            work -= written
        elif self.kind is AsStored:
            work = self._as_stored(window, read, written)
        else:
            work = self._direct(window, read, written) + (0 if self.kind else 3 * written + self.weight_bytes)
        if self.converted:  # An upsampler's large workspace is gone by the time that its result is narrowed.
            work = read + written + max(work - self.site.upsample * written * self.graph.dtype.itemsize / size, 0)
        return max(work + read * (self.graph.wrap_columns and before > 0), self._opening() - written)

    def _opening(self) -> float:
        """What preparing the weights takes beside the prepared ones."""
        taps = math.prod(self.weight_shape[2:-2])
        copies: float = self.converted + (self.site.lone_frame == "copies")
        if self.kind is winograd.Winograd:
            copies += 1 / taps
        elif self.kind is Direct and self.site.upsample:
            copies += (25 + 20) / 9 * self.graph.wide_itemsize / self.dtype.itemsize - 16 / 9
        return copies * self.weight_bytes if self.kind in (winograd.Winograd, Direct) else 0

    def _as_stored(self, window: Window, read: int, written: int) -> float:
        rows, row_pixels = window.stop - window.start, math.prod(self.shape) // self.shape[1] // self.shape[-2]
        if math.prod(self.weight_shape[2:]) == 1:
            return read * (not (window.dense or self.converted)) + written * (rows * row_pixels <= FEW_PIXELS)
        strip, planar = min(rows, strip_rows(self.shape[1], row_pixels)), (4 if self.site.upsample else 1) * read
        turned = written * (strip * row_pixels <= FEW_PIXELS)
        return planar + max(
            planar - written, (self._unfolded(written) + turned) * strip / rows, written * (strip < rows)
        )

    def _direct(self, window: Window, read: int, written: int) -> float:
        site, shape = self.site, self.weight_shape
        stacked = len(shape) == 5 and avoids_conv3d(self.graph.device, self.dtype)
        lopsided = window.above != window.below or site.pad[0] != site.pad[1]
        total: float = read * lopsided
        if stacked:
            read = written * math.prod(shape[1:3]) // shape[0]
            read += read * 2 // (window.stop - window.start) if shape[-1] > 1 else 0
        total += read * (stacked or not (window.dense or lopsided))
        if self.graph.device.type != "cpu":
            return total + read  # A guess at the library's workspace.
        low, high = self.reach.rows(window.start, window.stop)
        least = math.prod(shape[1:-2]) * (high - low - 2 * min(window.above, window.below)) * self.given[-1]
        batch = self.shape[0] * math.prod(self.shape[2:-2])
        # oneDNN copies the weights into blocks of 16 channels.
        blocked = self.weight_bytes * math.prod(-(-n // 16) * 16 / n for n in shape[: 2 if shape[1] > 4 else 1])
        if site.upsample:
            workspace = 16 * read * shape[0] // shape[1] if self.dtype == torch.float64 else written + read
            return total + workspace + blocked * 16 / 9
        if self._unfolds(batch, least):
            unfolded = self._unfolded(written) * (shape[-1] > 1) + written * (site.base.groups > 1)
            surely = self._unfolds(batch, read // self.dtype.itemsize)
            return total + max(unfolded, 0 if surely else blocked)
        return total + blocked

    def _unfolds(self, batch: int, elements: int) -> bool:
        small = batch == 1 and elements <= UNFOLDED_ELEMENTS and self.site.base.groups == 1
        return small or self.dtype == torch.float64

    def _unfolded(self, written: int) -> int:
        return written * math.prod(self.weight_shape[1:]) // self.weight_shape[0]


def _wrapped(x: Tensor, left: int, right: int) -> Tensor:
    """`x` with columns from the opposite edges on either side."""
    width = x.shape[-1]
    before, after = ([x[..., i % width, None] for i in columns] for columns in (range(-left, 0), range(right)))
    return join([*before, x, *after], -1)
