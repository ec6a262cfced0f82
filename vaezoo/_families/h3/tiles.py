"""H3 is defined on overlapping tiles. They all have one size, so they run as a batch, and are then blended."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._bands.graph import LazyMap
from ..._errors import UsageError
from ..._ops import FeatureMap
from ..._ops.maps import computed, entering, graph_of
from ..._run.temporal_tiles import blended

Pixels = tuple[range, ...] | None
"""Rows and columns of the output. None stands for all."""


class Tiles(NamedTuple):
    """In pixels, down and across."""

    size: tuple[int, ...] = (256, 256)
    overlap: tuple[int, ...] = (64, 64)
    """The least."""

    def checked(self, factor: int) -> "Tiles":
        if not all(0 < o < s and s % factor == o % factor == 0 for s, o in zip(self.size, self.overlap)):
            raise UsageError(
                f"A tile's size and overlap must be multiples of {factor}, and the overlap above 0 and below the size. "
                f"They are {self.size} and {self.overlap}."
            )
        return self

    def starts(self, axis: int, latents: int, factor: int) -> list[int]:
        """Of the tiles along a side of that many latents, in latents. The first overlaps take what is left over."""
        size, overlap = self.size[axis] // factor, self.overlap[axis] // factor
        if latents <= size:
            return [0]
        seams = -(-(latents - size) // (size - overlap))
        spare, extra = divmod(size + seams * (size - overlap) - latents, seams)
        return [i * (size - overlap - spare) - min(i, extra) for i in range(seams + 1)]


def over_tiles(
    network: Callable[[Any], Any],
    x: FeatureMap,
    tiles: Tiles,
    factor: int,
    encodes: bool,
    at_once: int,
    wanted: Pixels = None,
) -> FeatureMap:
    """`network` on the tiles of `x`, `at_once` of them in a batch. `factor` is the pixels for each latent.

    A tile changes no pixel outside itself. So the tiles that have none of the `wanted` ones are left as zeros.
    """
    source, (given, gives) = computed(x), (factor, 1) if encodes else (1, factor)
    latents = [side // given for side in x.shape[-2:]]
    rows, columns = (tiles.starts(axis, side, factor) for axis, side in enumerate(latents))
    height, width = (min(side, size // factor) for side, size in zip(latents, tiles.size))
    corners = [(top, left) for top in rows for left in columns]
    if len(corners) == 1:
        return network(x)
    needed = [corner for corner in corners if _touches(wanted, corner, (height, width), gives)]
    if (graph := graph_of(x)) is not None:
        count = min(at_once, len(needed))
        shape = (count * x.shape[0], *x.shape[1:-2], height * given, width * given)
        return _counted(
            network, LazyMap(graph, shape, x.dtype), x, count, len(columns), latents[0] * gives, latents[1] * gives
        )
    parts = [source[..., t * given : (t + height) * given, u * given : (u + width) * given] for t, u in needed]
    results = _with_zeros(_in_batches(network, parts, at_once), [corner in needed for corner in corners])
    above: list[Any] = [None] * len(columns)
    strips: list[Tensor] = []
    strip: list[Tensor] = []
    beside = source
    for number, tile in enumerate(results):
        i, j = divmod(number, len(columns))
        # A tile is blended with its neighbours as the network gave them, and gives way where the next one starts.
        y = blended(above[j], tile, (rows[i - 1] + height - rows[i]) * gives, -2) if i else tile
        y = blended(beside, y, (columns[j - 1] + width - columns[j]) * gives, -1) if j else y
        down, across = (_share(starts, k, size) * gives for starts, k, size in ((rows, i, height), (columns, j, width)))
        strip.append(y[..., :down, :across])
        above[j] = beside = tile
        if j == len(columns) - 1:
            strips, strip = [*strips, torch.cat(strip, -1)], []
    return torch.cat(strips, -2)


def _touches(wanted: Pixels, corner: Sequence[int], size: Sequence[int], factor: int) -> bool:
    """Whether a tile has any of the `wanted` pixels. Its `corner` and its `size` are in latents."""
    if wanted is None:
        return True
    axes = zip(wanted, corner, size)
    return all(start * factor < pixels.stop and pixels.start < (start + side) * factor for pixels, start, side in axes)


def _in_batches(network: Callable[[Any], Any], tiles: list[Tensor], at_once: int) -> Iterator[Tensor]:
    for first in range(0, len(tiles), at_once):
        yield from computed(network(entering(torch.cat(tiles[first : first + at_once])))).split(len(tiles[0]))


def _with_zeros(results: Iterator[Tensor], are_computed: list[bool]) -> Iterator[Tensor]:
    """One tile for each of `are_computed`: the next of `results`, or else zeros of that shape."""
    if all(are_computed):
        yield from results
        return
    first = [next(results)]
    zeros = first[0].new_zeros(()).expand(first[0].shape)
    for is_computed in are_computed:
        if not is_computed:
            yield zeros
        else:
            yield first.pop() if first else next(results)


def _share(starts: list[int], index: int, size: int) -> int:
    return starts[index + 1] - starts[index] if index + 1 < len(starts) else size


def _counted(network: Any, batch: LazyMap, x: FeatureMap, count: int, columns: int, *sides: int) -> LazyMap:
    """For a count of bytes: what `over_tiles` holds, without its values."""
    graph = batch.graph
    y = computed(network(entering(batch)))
    whole, tile, dtype = (x.shape[0], *y.shape[1:-2], *sides), y.nbytes // count, y.dtype
    del y
    # The batches that hold a row of tiles, a row of blended ones, the products of blending, and the finished rows.
    size = (2 * columns + count + 8 // min(dtype.itemsize, 4)) * tile + math.prod(whole) * dtype.itemsize
    held = LazyMap(graph, (1, size), torch.uint8)
    # Changing the layout copies the batch.
    result = computed(network(entering(LazyMap(graph, batch.shape, batch.dtype))))
    joined = LazyMap(graph, whole, dtype)
    del held, result
    return joined
