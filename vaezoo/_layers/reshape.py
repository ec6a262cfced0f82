"""Parameter-free moves of values between channels, space and time."""

from typing import Any

import torch
from einops import rearrange
from torch import Tensor

from .._rows.graph import Map, Rows, join, laid_out, rowwise


def concat(maps: list[Map], dim: int) -> Map:
    """Join along channels (1) or frames (2)."""
    if len(maps) == 1:
        return maps[0]
    shape = list(maps[0].shape)
    shape[dim] = sum(x.shape[dim] for x in maps)
    return rowwise(lambda *bands: join([band.to(bands[-1].dtype) for band in bands], dim), *maps, shape=shape)


def section(x: Map, dim: int, start: int, stop: int) -> Map:
    """A range of channels (1) or frames (2)."""
    if not isinstance(x, Rows):
        return x.narrow(dim, start, stop - start)
    return rowwise(lambda band: band.narrow(dim, start, stop - start).clone(), x)


def pick_frames(x: Map, frames: list[int]) -> Map:
    """The listed frames, which may repeat."""
    if frames == list(range(x.shape[2])):
        return x
    return rowwise(lambda band: join([band[:, :, t : t + 1] for t in frames], 2), x)


def move(x: Map, source: str, target: str, **sizes: int) -> Any:
    """`einops.rearrange`, written with the channels last, in one copy that keeps them so in memory."""
    return rowwise(lambda band: rearrange(band.movedim(1, -1), f"{source} -> {target}", **sizes).movedim(-1, 1), x)


def unshuffle(x: Map) -> Any:
    return move(x, "b (h i) (w j) c", "b h w (c i j)", i=2, j=2)


def shuffle(x: Map) -> Any:
    return move(x, "b h w (c i j)", "b (h i) (w j) c", i=2, j=2)


def average_pairs(x: Map) -> Map:
    """The mean of each two frames. An odd chunk keeps its first frame."""
    alone = x.shape[2] % 2

    def apply(band: Tensor) -> Tensor:
        pairs = (band[:, :, alone::2] + band[:, :, alone + 1 :: 2]) / 2
        return join([band[:, :, :1], pairs], 2) if alone else pairs

    return rowwise(apply, x, copies=0.5)


def with_history(x: Tensor, frames: int, copies: bool) -> Tensor:
    """`x` after `frames` frames of zeros, or of copies of its first frame."""
    first = x[:, :, :1]
    return join([first if copies else torch.zeros_like(first)] * frames + [x], 2)


def entering(x: Map) -> Map:
    """A network's input, in the layout that its device prefers."""
    return x if isinstance(x, Rows) else laid_out(x)
