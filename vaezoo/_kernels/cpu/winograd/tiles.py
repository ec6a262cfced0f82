"""The transforms into and out of the tiles.

They are sparse sums over channels-last pixels. `embedding_bag` computes exactly that in one pass, several times faster
than dense products or chains of additions. Pixels repeated 2×2 before the convolution make 11 of the 36 products zero,
and those are left out.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ...convolution import Pad

TILE = 4


class _Matrices(NamedTuple):
    """The 2-D transforms: of an input tile, of a 3×3 kernel, and from the products to 16 outputs."""

    data: Tensor
    kernel: Tensor
    result: Tensor


@functools.cache
def matrices(upsample: bool) -> _Matrices:
    # Points near 1 keep rounding errors small. Repeated pixels cancel only at the point −1.
    a, b = (1.0, 0.5) if upsample else (0.625, 1.5)
    points = torch.tensor([0, a, -a, b, -b], dtype=torch.float64, device="cpu")

    def evaluation(terms: int) -> Tensor:
        at_infinity = torch.eye(terms, dtype=torch.float64, device="cpu")[-1:]
        return torch.cat([torch.vander(points, terms, increasing=True), at_infinity])

    data, kernel, result = torch.linalg.inv(evaluation(6)).T, evaluation(3), evaluation(TILE).T
    if upsample:
        data = torch.stack([data[:, 0], data[:, 1] + data[:, 2], data[:, 3] + data[:, 4], data[:, 5]], 1)
    data = data.where(data.abs() > 1e-9, 0)
    used = data.any(1)
    lines = (m.contiguous() for m in (data[used], kernel[used], result[:, used]))
    return _Matrices(*(torch.kron(m, m).float() for m in lines))


class Table(NamedTuple):
    """Sums of pixels. Each starts at an offset into the pixels' numbers and their factors."""

    numbers: Tensor
    offsets: Tensor
    factors: Tensor

    def __call__(self, pixels: Tensor) -> Tensor:
        if pixels.is_meta:
            return pixels.new_empty(len(self.offsets), pixels.shape[1])
        return F.embedding_bag(self.numbers, pixels, self.offsets, mode="sum", per_sample_weights=self.factors)


def _repeated(index: Tensor, factors: Tensor, counts: Tensor, origins: Tensor) -> Table:
    """For each origin, the sums of `counts` consecutive entries: `factors` times the pixels at origin + `index`."""
    starts = counts.cumsum(0, dtype=torch.int32) - counts
    offsets = (_steps(len(origins), len(index))[:, None] + starts).flatten()
    return Table((origins[:, None] + index).flatten(), offsets, factors.repeat(len(origins)))


def _steps(count: int, size: int) -> Tensor:
    return torch.arange(0, count * size, size, dtype=torch.int32, device="cpu")


@functools.cache
def _entries(name: str, upsample: bool) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Rows, columns and values of a transform's non-zero entries, and their number in each row."""
    with torch.inference_mode(False):
        matrix = matrices(upsample).result.T if name == "gradient" else getattr(matrices(upsample), name)
        rows, columns = matrix.nonzero().T
        return rows.int(), columns.int(), matrix[rows, columns], torch.bincount(rows).int()


def table_size(name: str, upsample: bool) -> tuple[int, int]:
    """For one tile, the bytes of a table, and those that `embedding_bag` adds while it runs."""
    rows, _, _, counts = _entries(name, upsample)
    return 8 * len(rows) + 4 * len(counts), 12 * len(counts)


def into_tiles(shape: Sequence[int], name: str, upsample: bool, side: int, hop: int) -> Table:
    """Transforms the side × side tiles, `hop` apart, of (frames, h, w, c) into (tiles, products, c)."""
    frames, height, width = shape[:3]
    _, columns, factors, counts = _entries(name, upsample)
    down, across = (height - side) // hop + 1, (width - side) // hop + 1
    origins = _steps(frames, height * width)[:, None, None] + _steps(down, hop * width)[:, None] + _steps(across, hop)
    return _repeated(columns // side * width + columns % side, factors, counts, origins.flatten())


def out_of_tiles(products: Tensor, upsample: bool, across: int) -> Table:
    """Transforms (tiles, products, c), with `across` tiles to a row, into pixels in reading order."""
    rows, columns, factors, counts = _entries("result", upsample)
    per_tile, per_product = (stride // products.shape[2] for stride in products.stride()[:2])
    lines = torch.bincount(rows // TILE).tolist()
    origins = _steps(across, per_tile)[:, None]
    index = torch.cat([(origins + line).flatten() for line in (columns * per_product).split(lines)])
    factors = torch.cat([line.repeat(across) for line in factors.split(lines)])
    counts = counts.view(TILE, TILE).repeat(1, across).flatten()
    return _repeated(index, factors, counts, _steps(len(products) // across, across * per_tile))


def framed(pieces: Sequence[Tensor], pad: Pad, multiple: int, margin: int) -> Tensor:
    """Consecutive rows (..., c, h, w) as one dense (frames, h, w, c) with `pad`, and more zeros up to whole tiles."""
    left, right, top, bottom = pad
    *frames, channels, _, width = pieces[0].shape
    height = sum(piece.shape[-2] for piece in pieces)
    rows, columns = (n + (margin - n) % multiple for n in (top + height + bottom, left + width + right))
    y, row = pieces[0].new_empty(*frames, rows, columns, channels), top
    for piece in pieces:
        y[..., row : row + piece.shape[-2], left : left + width, :] = piece.movedim(-3, -1)
        row += piece.shape[-2]
    y = y.view(-1, rows, columns, channels)
    for border in (y[:, :top], y[:, row:], y[:, :, :left], y[:, :, left + width :]):
        border.zero_()
    return y


def runs(x: Tensor, taps: int) -> Sequence[Tensor]:
    """`x` as runs of frames (..., c, h, w) along which the kernel slides."""
    if x.ndim == 4:
        return [x]
    return [x.transpose(1, 2)] if taps == 1 else x.transpose(1, 2).unbind()
