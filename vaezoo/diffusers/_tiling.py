"""diffusers' overlapping tiles. They only approximate the plain result: each has its own padding and statistics."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from .._chunking import Direction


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


def tiled(fn: Callable[[Tensor], Tensor], x: Tensor, down: Grid, across: Grid, smallest: int) -> Tensor:
    """`fn` on each tile of at least `smallest` lines, blended with the finished ones above and to the left."""
    rows: list[Tensor] = []
    above: list[Tensor] = []
    for top in range(0, x.shape[-2] - smallest + 1, down.stride):
        finished: list[Tensor] = []
        for j, left in enumerate(range(0, x.shape[-1] - smallest + 1, across.stride)):
            tile = fn(x[..., top : top + down.tile, left : left + across.tile])
            if above:
                tile = _blend(above[j], tile, down, -2)
            finished.append(_blend(finished[-1], tile, across, -1) if finished else tile)
        rows.append(torch.cat([tile[..., : down.keep, : across.keep] for tile in finished], -1))
        above = finished
    return torch.cat(rows, -2)


def _blend(before: Tensor, tile: Tensor, grid: Grid, axis: int) -> Tensor:
    extent = min(grid.blend, before.shape[axis], tile.shape[axis])
    if not extent:
        return tile
    ramp = (torch.arange(extent, device=tile.device) // grid.grain / (extent // grid.grain)).view(
        -1, *(1,) * (-1 - axis)
    )
    old, (new, rest) = before.narrow(axis, -extent, extent), tile.split([extent, tile.shape[axis] - extent], axis)
    return torch.cat([(old * (1 - ramp)).to(tile.dtype) + (new * ramp).to(tile.dtype), rest], axis)
