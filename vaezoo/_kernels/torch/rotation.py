"""Rotary positions for the queries and the keys of a clip's tokens."""

from typing import Any

import torch
from torch import Tensor

from ..tensors import at_least_fp32, channels_second, empty_channels_last, may_overwrite, split_axis, wide_dtype

BASE = 10000.0
PARTS = 8
"""Without gradients, the frames are taken in this many parts, so that the copies in float32 stay small."""
WIDE_COPIES = 7
"""Of a part: the widened and the normed heads, the products, the stacked result, and the tables of a single head."""


def pairs_by_axis(head: int) -> tuple[int, int, int]:
    """How many of a head's pairs of neighbouring channels turn with the frame, with the row and with the column."""
    return head // 8, 3 * head // 16, 3 * head // 16


def table_of_turns(positions: int, head: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """(positions, pairs, 2): the cosine and the sine of each pair's angle, at each position on the pair's own axis."""
    exponents = [torch.arange(count, dtype=dtype, device=device) / -count for count in pairs_by_axis(head)]
    angles = torch.arange(positions, dtype=dtype, device=device)[:, None] * BASE ** torch.cat(exponents)
    return torch.stack([angles.cos(), angles.sin()], -1)


def rotated_heads(x: Tensor, *, turns: Tensor, weight: Tensor | None, eps: float, first_row: int) -> Tensor:
    """Each head's channels, turned by their token's position. With a `weight`, they first go through an RMS norm.

    `x` is a band of a clip that begins at `first_row`, and `turns` is a `table_of_turns` for all of that clip.
    """
    frames, rows, columns = x.shape[2:]
    of_frames, of_rows, of_columns = turns.split(pairs_by_axis(2 * turns.shape[1]), 1)
    of_rows, of_columns = of_rows[first_row : first_row + rows, None], of_columns[:columns]

    def rotated(start: int, stop: int) -> Tensor:
        tables = of_frames[start:stop, None, None], of_rows, of_columns
        of_tokens = torch.cat([one.expand(stop - start, rows, columns, -1, -1) for one in tables], -2)
        return _rotated(x[:, :, start:stop], of_tokens, weight, eps)

    if not may_overwrite(x):
        return rotated(0, frames).to(x.dtype)
    y = empty_channels_last(x.shape, x.dtype, x.device)
    step = _frames_in_a_part(frames)
    for start in range(0, frames, step):
        y[:, :, start : start + step] = rotated(start, min(start + step, frames))
    return y


def rotated_heads_workspace(dtype: torch.dtype, *, frames: int, **_: Any) -> float:
    return WIDE_COPIES * _frames_in_a_part(frames) / frames * wide_dtype(dtype).itemsize / dtype.itemsize


def _frames_in_a_part(frames: int) -> int:
    return -(-frames // PARTS)


def _rotated(x: Tensor, of_tokens: Tensor, weight: Tensor | None, eps: float) -> Tensor:
    """`of_tokens` are the turns of each token, as (T, H, W, pairs, 2)."""
    heads = split_axis(at_least_fp32(x).movedim(1, -1), -1, (-1, 2 * of_tokens.shape[-2]))
    if weight is not None:
        heads = heads * (heads.square().mean(-1, keepdim=True) + eps).rsqrt() * weight.to(heads.dtype)
    first, second = split_axis(heads, -1, (-1, 2)).unbind(-1)
    cosine, sine = of_tokens[:, :, :, None].unbind(-1)
    pairs = torch.stack([first * cosine - second * sine, first * sine + second * cosine], -1)
    return channels_second(pairs.flatten(-3))
