"""The convolution without gradients where the kernels in C are missing, and the memory that it takes."""

import functools
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ...convolution import ConvBand, ConvKernel, ConvSpec, Pad
from ...tensors import empty_channels_last
from .. import processor
from ..matmul import product, product_scratch
from ..pages import empty_in_huge_pages
from .tiles import TILE, Table, framed, into_tiles, matrices, out_of_tiles, runs, table_size

Tables = dict[Hashable, Table]
"""By the geometry of a band. They hold nothing of a layer, so layers can share them."""

STRIP_BYTES = 8 << 20
_MOST_GROUPED = 256 * 256
"""Inputs times outputs. oneDNN's convolution copies all its weights in each call, which only pays if they are few."""


def transformed(weight: Tensor, upsample: bool) -> list[Tensor]:
    """(out, in, [taps,] 3, 3) as one (products, out, in) for each tap in time."""
    transform = matrices(upsample).kernel.to(weight.device)
    results = []
    for tap in weight.unbind(2) if weight.ndim == 5 else [weight]:
        result = empty_in_huge_pages(len(transform), *tap.shape[:2], device=weight.device)
        torch.mm(transform, tap.reshape(-1, 9).T, out=result.flatten(1))
        results.append(result)
    return results


def _product(tiles: Tensor, weight: Tensor, total: Tensor | None) -> Tensor:
    """Add (tiles, products, in) times (products, out, in) to `total`."""
    avoids_mkl = processor.this_processor().slow_products and tiles.is_cpu
    if avoids_mkl and weight[0].numel() > _MOST_GROUPED:
        result = tiles.new_empty(len(weight), len(tiles), weight.shape[1]).transpose(0, 1) if total is None else total
        for place, factor, matrix in zip(result.unbind(1), tiles.unbind(1), weight):
            (place.copy_ if total is None else place.add_)(product(factor, matrix, None))
        return result
    if avoids_mkl:
        # As a grouped pointwise convolution. On one thread `F.conv2d` would not reach oneDNN, and copy each group.
        image, filters = tiles.view(1, 1, len(tiles), -1).movedim(-1, 1), weight.flatten(0, 1)[..., None, None]
        y = torch.mkldnn_convolution(image, filters, None, (0, 0), (1, 1), (1, 1), len(weight))
        y = y.movedim(1, -1).reshape(len(tiles), len(weight), -1).contiguous()
        return y if total is None else total.add_(y)
    if total is None:
        return torch.bmm(tiles.transpose(0, 1), weight.mT).transpose(0, 1)
    total.transpose(0, 1).baddbmm_(tiles.transpose(0, 1), weight.mT)
    return total


def convolve_band(
    pieces: Sequence[Tensor],
    weights: list[Tensor],
    bias: Tensor | None,
    pad: Pad,
    upsample: bool,
    tables: Tables | None,
) -> Tensor:
    x, clips = pieces[0], zip(*(runs(piece, len(weights)) for piece in pieces))
    results = [_convolve_run(run, weights, pad, upsample, tables) for run in clips]
    y = results[0] if len(results) == 1 else torch.cat(results)
    y = y if bias is None else y.add_(bias)
    return (y if x.ndim == 4 else y.unflatten(0, (len(x), -1))).movedim(-1, 1)


def _convolve_run(
    pieces: Sequence[Tensor], weights: list[Tensor], pad: Pad, upsample: bool, tables: Tables | None
) -> Tensor:
    """One run of frames, along which the kernel's taps in time slide."""
    scale = 2 if upsample else 1
    height = scale * (sum(piece.shape[-2] for piece in pieces) + sum(pad[2:]) - 2)
    width, hop = scale * (pieces[0].shape[-1] + sum(pad[:2]) - 2), TILE // scale
    pixels = framed(pieces, pad, hop, 2)
    size, across = pixels.shape[:3], -(-width // TILE)
    frames = size[0] - len(weights) + 1

    def table(name: str, make: Callable[[], Table]) -> Table:
        key = (name, upsample, frames, size)
        return make() if tables is None else tables.get(key) or tables.setdefault(key, make())

    tiles = table("data", lambda: into_tiles(size, "data", upsample, hop + 2, hop))(pixels.flatten(0, 2))
    del pixels
    tiles = tiles.view(size[0], -1, len(weights[0]), tiles.shape[1])
    total = _product(tiles[:frames].flatten(0, 1), weights[0], None)
    for tap, weight in enumerate(weights[1:], 1):
        _product(tiles[tap : tap + frames].flatten(0, 1), weight, total)
    del tiles
    channels = total.shape[2]
    y = total.as_strided((total.numel() // channels, channels), (channels, 1))
    y = table("result", functools.partial(out_of_tiles, total, upsample, across))(y)
    del total
    return y.view(frames, -1, across * TILE, channels)[:, :height, :width].contiguous()


def strip_rows(shape: Sequence[int], channels: int) -> int:
    """The rows of a map of `shape` that, at this many channels, stay in the processor's cache."""
    row_bytes = 4 * channels * math.prod(shape) // (shape[1] * shape[-2])
    return max(1, STRIP_BYTES // (row_bytes * TILE)) * TILE


def strips(x: Tensor, pad: Pad, channels: int) -> Iterator[tuple[slice, Tensor, Pad]]:
    """Cut a 3×3 convolution into strips: each one's output rows, its input and that input's padding."""
    left, right, top, bottom = pad
    height, step = x.shape[-2] + top + bottom - 2, strip_rows(x.shape, channels)
    for start in range(0, height, step):
        stop = min(start + step, height)
        low, high = start - top, stop + 2 - top
        margins = (left, right, max(-low, 0), max(high - x.shape[-2], 0))
        yield slice(start, stop), x[..., max(low, 0) : high, :], margins


def convolve_in_strips(x: Tensor, weights: list[Tensor], bias: Tensor | None, pad: Pad, upsample: bool) -> Tensor:
    scale, (outputs, inputs) = 2 if upsample else 1, weights[0].shape[1:]
    frames = [x.shape[2] - len(weights) + 1] if x.ndim == 5 else []
    sides = (scale * (x.shape[-2] + sum(pad[2:]) - 2), scale * (x.shape[-1] + sum(pad[:2]) - 2))
    y, tables = empty_channels_last((len(x), outputs, *frames, *sides), x.dtype, x.device), Tables()
    for rows, strip, margins in strips(x, pad, max(inputs, outputs) * scale**2):
        y[..., scale * rows.start : scale * rows.stop, :] = convolve_band(
            [strip], weights, bias, margins, upsample, tables
        )
    return y


class _Geometry(NamedTuple):
    """Of a band: its runs of frames, each run's frames before and after, and each frame's tiles."""

    runs: int
    read: int
    written: int
    down: int
    across: int


class WinogradBands(ConvKernel):
    """For the bands of the banded route."""

    tile_rows = TILE

    def __init__(self, spec: ConvSpec, dtype: torch.dtype) -> None:
        super().__init__(spec, dtype)
        self.takes_pieces = spec.banded and dtype == spec.dtype

    @property
    def form(self) -> Hashable:
        return "winograd", self.spec.weight_shape, self.spec.upsample, self.spec.sliced

    def prepare(self, weight: Tensor) -> list[Tensor]:
        return transformed(weight, self.spec.upsample)

    def convolve(
        self, pieces: Sequence[Tensor], prepared: list[Tensor], bias: Tensor | None, pad: Pad, tables: Tables | None
    ) -> Tensor:
        return convolve_band(pieces, prepared, bias, pad, self.spec.upsample, tables)

    def prepared_bytes(self) -> int:
        return self.weight_bytes // 9 * len(matrices(self.spec.upsample).kernel)

    def preparing_bytes(self) -> float:
        return self.weight_bytes * (self.weight_is_converted + 1 / math.prod(self.spec.weight_shape[2:-2]))

    def _geometry(self, shape: tuple[int, ...]) -> _Geometry:
        taps = math.prod(self.spec.weight_shape[2:-2])
        clips, frames = (shape[0], shape[2]) if taps > 1 else (1, math.prod(shape[2:-2]) * shape[0])
        return _Geometry(clips, frames + taps - 1, frames, -(-shape[-2] // TILE), -(-shape[-1] // TILE))

    def table_bytes(self, band: ConvBand) -> tuple[Hashable, int]:
        upsample = self.spec.upsample
        _, read, written, down, across = geometry = self._geometry(band.output_shape)
        size = down * across * (read * table_size("data", upsample)[0] + written * table_size("result", upsample)[0])
        return (upsample, geometry[1:]), size

    def convolve_workspace(self, band: ConvBand, read: int, written: int) -> float:
        return self._peak(band.output_shape, kept_tables=band.repeats) - written

    def _peak(self, shape: tuple[int, ...], kept_tables: bool) -> int:
        """The most that `convolve_band` holds for an output of `shape`, its result included."""
        (outputs, inputs), upsample = self.spec.weight_shape[:2], self.spec.upsample
        clips, read, written, down, across = self._geometry(shape)
        products, hop, count = len(matrices(upsample).kernel), TILE // 2 if upsample else TILE, down * across
        pixels = 4 * read * (down * hop + 2) * (across * hop + 2) * inputs
        tiles, total = 4 * read * count * products * inputs, 4 * written * count * products * outputs
        result = 4 * written * count * TILE * TILE * outputs
        table_in, table_out = (sum(table_size(name, upsample)[kept_tables:]) for name in ("data", "result"))
        table_in, table_out = table_in * read * count, table_out * (written * count + 2 * across)
        copies = 0
        if processor.this_processor().slow_products and inputs * outputs > _MOST_GROUPED:  # One product at a time.
            copies = (tiles + total) // products + product_scratch(torch.float32, inputs)
        elif processor.this_processor().slow_products:  # A later tap's product, and oneDNN's copy of the weights.
            copies = total * (read > written) + 4 * products * math.prod(-(-n // 16) * 16 for n in (inputs, outputs))
        most = max(pixels + tiles + table_in, tiles + total + copies, total + result + table_out)
        return max(most + (clips - 1) * result, 2 * clips * result)


class WinogradStrips(WinogradBands):
    """For whole tensors, which it cuts into strips itself."""

    def convolve(
        self, pieces: Sequence[Tensor], prepared: list[Tensor], bias: Tensor | None, pad: Pad, tables: Tables | None
    ) -> Tensor:
        return convolve_in_strips(pieces[0], prepared, bias, pad, self.spec.upsample)

    def convolve_workspace(self, band: ConvBand, read: int, written: int) -> float:
        spec, scale = self.spec, 2 if self.spec.upsample else 1
        rows = scale * strip_rows(spec.input_shape, max(spec.weight_shape[:2]) * scale**2)
        strip = (*band.output_shape[:-2], min(rows, band.output_shape[-2]), band.output_shape[-1])
        return self._peak(strip, kept_tables=True) + 2 * self.table_bytes(band._replace(output_shape=strip))[1]
