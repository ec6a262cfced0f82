"""Parameter-free moves of values between channels, space and time."""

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


def move(x: Tensor, source: str, target: str, **sizes: int) -> Tensor:
    """`einops.rearrange`, written with the channels last, in one copy that keeps them so in memory."""
    return rearrange(x.movedim(1, -1), f"{source} -> {target}", **sizes).movedim(-1, 1)


def unshuffle(x: Tensor) -> Tensor:
    return move(x, "b (h i) (w j) c", "b h w (c i j)", i=2, j=2)


def shuffle(x: Tensor) -> Tensor:
    return move(x, "b h w (c i j)", "b (h i) (w j) c", i=2, j=2)


def mean_to(x: Tensor, channels: int) -> Tensor:
    """Each output is the mean of consecutive input channels."""
    group = x.shape[1] // channels
    if group == 1:
        return x.clone()
    if group > 8:
        return x.movedim(1, -1).unflatten(-1, (channels, group)).mean(-1).movedim(-1, 1)
    # A reduction over so short an axis is several times slower than adding its slices.
    parts = x.unflatten(1, (channels, group)).unbind(2)
    total = parts[0].to(torch.promote_types(x.dtype, torch.float32))
    for part in parts[1:]:
        total = total + part
    return (total / group).to(x.dtype)


def repeat_to(x: Tensor, channels: int) -> Tensor:
    """Adjacent copies of each channel. An expand and a reshape, because ONNX export trips on `repeat_interleave`."""
    last = x.movedim(1, -1).unsqueeze(-1)
    return last.expand(*last.shape[:-1], channels // x.shape[1]).flatten(-2).movedim(-1, 1)


def with_history(x: Tensor, frames: int, copies: bool) -> Tensor:
    """`x` after `frames` frames of zeros, or of copies of its first frame."""
    first = x[:, :, :1]
    return join([first if copies else torch.zeros_like(first)] * frames + [x], 2)


def entering(x: Map) -> Map:
    """A network's input, in the layout that its device prefers."""
    return x if isinstance(x, Rows) else laid_out(x)
