"""Folds cells into channels and unfolds them again, with the bias before and the shortcut after."""

from collections.abc import Iterator
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from ..tensors import empty_channels_last
from ..torch import cells
from ..torch.cells import Cell
from ..torch.padding import History
from .launching import SIZES, Tiling, addressed, dense, operator, readable, strided
from .self_check import Examples, checked
from .tiles import address_at, locate, pixels_of, position, read, write


@triton.jit(do_not_specialize=[*SIZES, "lead"])
def fold_kernel(
    out, x, bias, residual, lead, channels, pixels, height, width, parts,
    PIXELS: tl.constexpr, CHANNELS: tl.constexpr, INPUTS: tl.constexpr, TIME: tl.constexpr, SPACE: tl.constexpr,
    C_STEP: tl.constexpr, T_STEP: tl.constexpr, H_STEP: tl.constexpr, W_STEP: tl.constexpr,
    GROUP: tl.constexpr, COPIES: tl.constexpr,
):  # fmt: skip
    """A folded channel is c · C_STEP + t · T_STEP + h · H_STEP + w · W_STEP. GROUP of them make one output."""
    sample, tile, channel = locate(channels, parts, CHANNELS)
    pixel = pixels_of(tile, PIXELS)
    inside = (pixel < pixels) & (channel < channels)
    frame, row, column = position(pixel, height, width)
    total = tl.zeros((PIXELS, CHANNELS), tl.float32)
    for member in range(GROUP):
        folded = channel * GROUP + member
        source = folded // C_STEP % INPUTS
        source_frame = frame * TIME + folded // T_STEP % TIME - lead
        present = inside
        if not COPIES:
            present = inside & (source_frame >= 0)
        source_row, source_column = row * SPACE + folded // H_STEP % SPACE, column * SPACE + folded // W_STEP % SPACE
        place = address_at(x, sample, tl.maximum(source_frame, 0), source_row, source_column)
        values = tl.load(place + source, present, 0.0).to(tl.float32)
        if bias is not None:
            values += tl.where(present, tl.load(bias + source).to(tl.float32), 0.0)
        total += values
    total *= 1 / GROUP
    if residual is not None:
        total += read(residual, sample, pixel, channel, inside, height, width)
    write(out, total, sample, pixel, channel, inside, height, width)


@triton.jit(do_not_specialize=[*SIZES, "skip"])
def unfold_kernel(
    out, x, bias, residual, skip, channels, pixels, height, width, parts,
    PIXELS: tl.constexpr, CHANNELS: tl.constexpr, INPUTS: tl.constexpr, TIME: tl.constexpr, SPACE: tl.constexpr,
    C_STEP: tl.constexpr, T_STEP: tl.constexpr, H_STEP: tl.constexpr, W_STEP: tl.constexpr,
    REPEATS: tl.constexpr,
):  # fmt: skip
    """The steps are those of `fold_kernel`. REPEATS consecutive folded channels are the same input channel."""
    sample, tile, channel = locate(channels, parts, CHANNELS)
    pixel = pixels_of(tile, PIXELS)
    inside = (pixel < pixels) & (channel < channels)
    frame, row, column = position(pixel, height, width)
    frame += skip
    source = channel * C_STEP + frame % TIME * T_STEP + row % SPACE * H_STEP + column % SPACE * W_STEP
    source = source // REPEATS % INPUTS
    place = address_at(x, sample, frame // TIME, row // SPACE, column // SPACE)
    values = tl.load(place + source, inside, 0.0).to(tl.float32)
    if bias is not None:
        values += tl.load(bias + source).to(tl.float32)
    if residual is not None:
        values += read(residual, sample, pixel, channel, inside, height, width)
    write(out, values, sample, pixel, channel, inside, height, width)


def _cell_constants(cell: Cell, channels: int) -> dict[str, int]:
    """`channels` are those of the unfolded side."""
    sizes, step = {"c": channels, "t": cell.time, "h": cell.space, "w": cell.space}, 1
    constants = {"TIME": cell.time, "SPACE": cell.space}
    for axis in reversed(cell.order.split()):
        constants[f"{axis.upper()}_STEP"] = step
        step *= sizes[axis]
    return constants


@operator("out")
def _fold(
    out: Tensor,
    x: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    time: int,
    space: int,
    order: str,
    lead: int,
    copies: bool,
) -> None:
    cell, inputs = Cell(time, space, order), x.shape[1]
    constants = {"INPUTS": inputs, "GROUP": inputs * cell.size // out.shape[1], "COPIES": copies}
    arguments = addressed(out), strided(x), bias, addressed(residual), lead
    Tiling.of(out, gathering=True).launch(
        fold_kernel, x.device, *arguments, **constants, **_cell_constants(cell, inputs)
    )


@operator("out")
def _unfold(
    out: Tensor,
    x: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    time: int,
    space: int,
    order: str,
    skip: int,
    tiled: bool,
) -> None:
    cell, inputs, outputs = Cell(time, space, order), x.shape[1], out.shape[1]
    constants = _cell_constants(cell, outputs) | {
        "INPUTS": inputs,
        "REPEATS": 1 if tiled else outputs * cell.size // inputs,
    }
    if constants["REPEATS"] == constants["C_STEP"] == cell.size:  # Whole pixels are copied, so the loads can be wide.
        constants |= {"C_STEP": 1, "T_STEP": 0, "H_STEP": 0, "W_STEP": 0, "REPEATS": 1}
    Tiling.of(out).launch(
        unfold_kernel, x.device, addressed(out), strided(x), bias, addressed(residual), skip, **constants
    )


def _fold_examples(make: Examples) -> Iterator[tuple[Tensor, dict[str, Any]]]:
    settings = {"cell": Cell(2, 2), "channels": 96, "lead": 1, "bias": make.values(48), "residual": make.map()}
    yield make.map(48, 3, 12, 20), settings | {"out": make.place()}


@checked(cells.fold, _fold_examples)
def fold(
    x: Tensor,
    *,
    cell: Cell,
    channels: int,
    lead: int = 0,
    history: History = "zeros",
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    out = empty_channels_last(cell.folded(x.shape, channels, lead), x.dtype, x.device) if out is None else out
    _fold(out, readable(x), dense(bias), readable(residual), *cell, lead, history == "copies")
    return out


def _unfold_examples(make: Examples) -> Iterator[tuple[Tensor, dict[str, Any]]]:
    settings = {"cell": Cell(2, 2), "channels": 96, "skip": 2, "bias": make.values(192), "residual": make.map()}
    yield make.map(192, 2, 3, 5), settings | {"out": make.place()}


@checked(cells.unfold, _unfold_examples)
def unfold(
    x: Tensor,
    *,
    cell: Cell,
    channels: int,
    skip: int = 0,
    tiled: bool = False,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    out = empty_channels_last(cell.unfolded(x.shape, channels, skip), x.dtype, x.device) if out is None else out
    _unfold(out, readable(x), dense(bias), readable(residual), *cell, skip, tiled)
    return out
