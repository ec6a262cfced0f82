"""diffusers' overlapping tiles. They only approximate the plain result: each has its own padding and statistics."""

import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._chunking import Direction
from .._progress import in_part
from .._run.temporal_tiles import blended

RunTile = Callable[[Tensor, int], Tensor]
"""Takes a tile, and the number of tiles that share the call's budget."""


class Grid(NamedTuple):
    """One axis. Tile and stride count input lines; blend and keep count output lines."""

    tile: int
    stride: int
    blend: int
    keep: int
    grain: int = 1
    """This many output lines share a weight."""

    @classmethod
    def of_overlap(cls, direction: Direction, pixels: int, latents: int, overlap: float) -> "Grid":
        tile, result = (pixels, latents) if direction == "encode" else (latents, pixels)
        return cls(tile, int(tile * (1 - overlap)), int(result * overlap), result - int(result * overlap))

    @classmethod
    def of_stride(cls, direction: Direction, tile: int, stride: int, factor: int, patch: int = 1) -> "Grid":
        tile, stride = int(tile), int(stride)
        if direction == "encode":  # With patches, diffusers counts folded pixels here and only here.
            tile, stride = tile * patch, stride * patch
            return cls(tile, stride, tile // factor - stride // factor, stride // factor)
        kept = stride // patch * patch
        return cls(tile // factor, stride // factor, tile // patch * patch - kept, kept, patch)

    def repaired(self, direction: Direction, factor: int, whole_latents: bool) -> "Grid":
        """This grid if its tiles join up to the untiled shape, and else the nearest one whose tiles do."""
        inputs, outputs = (factor, 1) if direction == "encode" else (1, factor)
        tile = max(1, self.tile // inputs)
        stride = min(tile, max(1, self.stride // inputs))
        fits = self.tile >= inputs and not (whole_latents and self.tile % inputs)
        if fits and (self.stride, self.keep) == (stride * inputs, stride * outputs) and self.blend >= 0:
            return self
        return Grid(tile * inputs, stride * inputs, (tile - stride) * outputs, stride * outputs, self.grain)


def tiled(fn: RunTile, x: Tensor, down: Grid, across: Grid, smallest: int, thinnest: int) -> Tensor:
    """`fn` on each tile of at least `smallest` lines, blended with the finished ones above and to the left.

    A last tile of fewer than `thinnest` lines borrows those before it.
    """
    rows: list[Tensor] = []
    above: list[Tensor] = []
    tops, lefts = (range(0, side - smallest + 1, grid.stride) for side, grid in zip(x.shape[-2:], (down, across)))
    for i, top in enumerate(tops):
        finished: list[Tensor] = []
        for j, left in enumerate(lefts):
            y0, x0 = (max(0, min(start, side - thinnest)) for start, side in zip((top, left), x.shape[-2:]))
            with in_part(i * len(lefts) + j, len(tops) * len(lefts)):
                tile = fn(x[..., y0 : top + down.tile, x0 : left + across.tile], len(tops) * len(lefts))
            tile = tile[..., (top - y0) * down.keep // down.stride :, (left - x0) * across.keep // across.stride :]
            if above:
                tile = blended(above[j], tile, down.blend, -2, down.grain)
            finished.append(blended(finished[-1], tile, across.blend, -1, across.grain) if finished else tile)
        rows.append(torch.cat([tile[..., : down.keep, : across.keep] for tile in finished], -1))
        above = finished
    return torch.cat(rows, -2)


def overlaid(fn: RunTile, x: Tensor, tile: int, overlap: int, scale: float) -> Tensor:
    """The tiny autoencoder's tiles: each result fades in over what is there. `fn` multiplies the sides by `scale`."""
    out: Any = None
    corners = list(itertools.product(*(range(0, side, tile - overlap) for side in x.shape[-2:])))
    for index, (top, left) in enumerate(corners):
        with in_part(index, len(corners)):
            y = fn(x[..., top : top + tile, left : left + tile], len(corners))
        out = y.new_zeros(*y.shape[:-2], *(math.ceil(side * scale) for side in x.shape[-2:])) if out is None else out
        ramp = (torch.arange(max(y.shape[-2:]), device=y.device) / max(int(overlap * scale) - 1, 1)).clamp_max(1)
        rows, columns = (
            ramp[:n] if start else torch.ones_like(ramp[:n]) for n, start in zip(y.shape[-2:], (top, left))
        )
        weights, place = rows[:, None] * columns, out[..., int(top * scale) :, int(left * scale) :]
        place = place[..., : y.shape[-2], : y.shape[-1]]
        place.copy_(weights * y + (1 - weights) * place.clone())
    return out
