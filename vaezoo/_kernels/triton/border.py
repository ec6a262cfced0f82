"""Writes a border of one line around a map, by repeating or reflecting its edge, in one launch instead of four."""

from collections.abc import Iterator
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from ..convolution import Pad
from ..torch import padding
from ..torch.padding import Modes
from .launching import SIZES, Tiling, operator, strided
from .self_check import Examples, checked
from .tiles import address_at, locate, pixels_of

_DEPTHS = {"replicate": 1, "reflect": 2}
"""How far from the border the line lies that it copies."""


@triton.jit(do_not_specialize=[*SIZES, "rows", "columns"])
def border_kernel(
    x, rows, columns, channels, pixels, height, width, parts,
    PIXELS: tl.constexpr, CHANNELS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """A frame's border is `width` places: the first row, the last row, and then both ends of each row between."""
    sample, tile, channel = locate(channels, parts, CHANNELS)
    pixel = pixels_of(tile, PIXELS)
    inside = (pixel < pixels) & (channel < channels)
    frame, place = pixel // width, pixel % width
    beyond = place - 2 * columns
    row = tl.where(beyond < 0, place // columns * (rows - 1), 1 + beyond // 2)
    column = tl.where(beyond < 0, place % columns, beyond % 2 * (columns - 1))
    source_row = tl.where(row == 0, DEPTH, tl.where(row == rows - 1, row - DEPTH, row))
    source_column = tl.where(column == 0, DEPTH, tl.where(column == columns - 1, column - DEPTH, column))
    values = tl.load(address_at(x, sample, frame, source_row, source_column) + channel, inside)
    tl.store(address_at(x, sample, frame, row, column) + channel, values, inside)


@operator("first_row", "last_row", "first_column", "last_column")
def _border(first_row: Tensor, last_row: Tensor, first_column: Tensor, last_column: Tensor, depth: int) -> None:
    """The four lines are views of one map. They are the operator's arguments, as they are all that it touches."""
    *outer, rows, _ = first_column.shape
    columns, x = first_row.shape[-1], strided(first_row)
    assert x is not None
    tiling = Tiling.of(first_row)._replace(shape=(*outer, 1, 2 * (rows + columns) - 4))
    tiling.launch(border_kernel, first_row.device, (*x[:3], *first_row.stride()[-2:]), rows, columns, DEPTH=depth)


def _examples(make: Examples) -> Iterator[tuple[Tensor, dict[str, Any]]]:
    for mode in _DEPTHS:
        yield make.map(), {"pad": (1, 1, 1, 1), "modes": (mode, mode)}


@checked(padding.fill_border, _examples)
def fill_border(buffer: Tensor, *, pad: Pad, modes: Modes) -> Tensor:
    if pad != (1, 1, 1, 1) or modes[0] != modes[1] or modes[0] not in _DEPTHS:
        return padding.fill_border(buffer, pad=pad, modes=modes)
    _border(buffer[..., :1, :], buffer[..., -1:, :], buffer[..., :1], buffer[..., -1:], _DEPTHS[modes[0]])
    return buffer
