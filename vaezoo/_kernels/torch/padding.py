"""Borders around a frame, and frames before and after a clip."""

from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from ..convolution import Pad
from ..tensors import from_frames, is_channels_last, join, may_overwrite, to_frames

History = Literal["zeros", "copies"]
"""What a convolution sees beyond the ends of a clip: zeros, or copies of the end frame."""
Modes = tuple[str, str]
"""How the columns and the rows are padded, by the names of `padding_mode` in torch's layers."""


def zero_padded(x: Tensor, pad: Pad) -> Tensor:
    # Frame by frame, because constant padding of a 5-D tensor corrupts values on Apple GPUs.
    return from_frames(F.pad(to_frames(x), pad), x) if any(pad) else x


def pads_in_one_launch(x: Tensor) -> bool:
    """True if torch's own padding suits `x`. It may lose the channels-last layout, and its gradient uses atomics."""
    return may_overwrite(x) and not is_channels_last(x)


def padded(x: Tensor, pad: Pad, modes: Modes) -> tuple[Tensor, Pad]:
    """`x` with each border that is not zeros, and the borders of zeros, which are left to the convolution."""
    if modes[0] == modes[1] in ("reflect", "replicate") and any(pad) and pads_in_one_launch(x):
        return F.pad(x, pad + (0, 0) * (x.ndim - 4), modes[0]), (0, 0, 0, 0)
    left, right, top, bottom = pad
    if modes[0] != "zeros":
        x, left, right = _extended(x, -1, left, right, modes[0]), 0, 0
    if modes[1] != "zeros":
        x, top, bottom = _extended(x, -2, top, bottom, modes[1]), 0, 0
    return x, (left, right, top, bottom)


def fill_border(buffer: Tensor, *, pad: Pad, modes: Modes) -> Tensor:
    """Write the border of a padded map whose inside is there already, and return the map."""
    for axis, before, after, mode in ((-1, *pad[:2], modes[0]), (-2, *pad[2:], modes[1])):
        size = buffer.shape[axis] - before - after
        for line in (*range(-before, 0), *range(size, size + after)):
            target = buffer.narrow(axis, before + line, 1)
            if mode == "zeros":
                target.zero_()
            else:
                target.copy_(buffer.narrow(axis, before + _source_line(line, size, mode), 1))
    return buffer


def _extended(x: Tensor, axis: int, before: int, after: int, mode: str) -> Tensor:
    size = x.shape[axis]
    first = [x.narrow(axis, _source_line(line - before, size, mode), 1) for line in range(before)]
    last = [x.narrow(axis, _source_line(size + line, size, mode), 1) for line in range(after)]
    return join([*first, x, *last], axis)


def _source_line(line: int, size: int, mode: str) -> int:
    """Which of `size` lines the padding repeats at the position `line` outside them."""
    if mode == "circular":
        return line % size
    if mode == "replicate":
        return 0 if line < 0 else size - 1
    return -line if line < 0 else 2 * (size - 1) - line


def with_history(x: Tensor, history: History, before: int, after: int = 0) -> Tensor:
    """The clip `x` with more frames before and after it."""
    first, last = x[:, :, :1], x[:, :, -1:]
    if history == "zeros":
        first = last = torch.zeros_like(first)
    return join([first] * before + [x] + [last] * after, 2)


def doubled(x: Tensor) -> Tensor:
    """Every pixel repeated 2×2."""
    return from_frames(F.interpolate(to_frames(x), scale_factor=2.0, mode="nearest"), x)
