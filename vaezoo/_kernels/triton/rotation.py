"""The norm of each head and its rotary positions, in one pass."""

from collections.abc import Iterator
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..tensors import empty_channels_last
from ..torch import rotation
from .launching import TILE_ELEMENTS, addressed, dense, divided_up, launch, next_power_of_2, operator, readable
from .self_check import Examples, checked
from .tiles import pixels_of, position, read, read_channels, write


@triton.jit(do_not_specialize=["first_row", "pixels", "height", "width", "parts"])
def rotated_heads_kernel(
    out, x, weight, turns, eps, first_row, heads, pixels, height, width, parts,
    HEAD: tl.constexpr, PIXELS: tl.constexpr, CHANNELS: tl.constexpr,
):  # fmt: skip
    """Each program takes one head of a tile of pixels."""
    program = tl.program_id(0)
    sample = (program // heads // parts).to(tl.int64)
    pixel = pixels_of(program // heads % parts, PIXELS)
    in_head = tl.arange(0, CHANNELS)[None, :]
    channel = program % heads * HEAD + in_head
    inside = (pixel < pixels) & (in_head < HEAD)
    values = read(x, sample, pixel, channel, inside, height, width)
    if weight is not None:
        values *= tl.rsqrt(tl.sum(values * values, 1)[:, None] / HEAD + eps)
        values *= read_channels(weight, in_head, HEAD)

    frame, row, column = position(pixel, height, width)
    on_own_axis = tl.where(in_head < HEAD // 4, frame, tl.where(in_head < 5 * HEAD // 8, first_row + row, column))
    turn = tl.load(turns + on_own_axis * HEAD + in_head, inside, 0.0)
    cosine, sine = tl.split(tl.reshape(turn, (PIXELS, CHANNELS // 2, 2)))
    first, second = tl.split(tl.reshape(values, (PIXELS, CHANNELS // 2, 2)))
    pairs = tl.join(first * cosine - second * sine, first * sine + second * cosine)
    write(out, tl.reshape(pairs, (PIXELS, CHANNELS)), sample, pixel, channel, inside, height, width)


@operator("out")
def _rotated_heads(out: Tensor, x: Tensor, weight: Tensor | None, turns: Tensor, eps: float, first_row: int) -> None:
    head = 2 * turns.shape[1]
    heads, pixels = x.shape[1] // head, x.shape[2:].numel()
    tile_pixels = max(1, TILE_ELEMENTS // 2 // next_power_of_2(head))
    parts = divided_up(pixels, tile_pixels)
    arguments = addressed(out), addressed(x), weight, turns, eps, first_row, heads, pixels, *x.shape[-2:], parts
    sizes = {"HEAD": head, "PIXELS": tile_pixels, "CHANNELS": next_power_of_2(head)}
    launch(rotated_heads_kernel, len(x) * parts * heads, x.device, *arguments, **sizes)


def _examples(make: Examples) -> Iterator[tuple[Tensor, dict[str, Any]]]:
    turns = rotation.table_of_turns(16, 64, torch.float32, make.device)
    yield make.map(128), {"turns": turns, "weight": make.values(64), "eps": 1e-6, "first_row": 7}


@checked(rotation.rotated_heads, _examples)
def rotated_heads(x: Tensor, *, turns: Tensor, weight: Tensor | None, eps: float, first_row: int) -> Tensor:
    out = empty_channels_last(x.shape, x.dtype, x.device)
    _rotated_heads(out, readable(x), dense(weight), turns, eps, first_row)
    return out
