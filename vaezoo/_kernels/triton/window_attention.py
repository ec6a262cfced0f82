"""Window attention that reads its keys in place. Each program takes one head of a box of queries.

It goes through the keys that any query of the box sees, a block at a time, with a running softmax.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from ..tensors import empty_channels_last
from ..torch import window_attention as formulas
from .launching import divided_up, launch, next_power_of_2, operator, readable, strided
from .self_check import Examples, checked
from .tiles import address_at, position

WARPS = 4
"""Each takes 16 of a box's 64 queries, the height of a tensor core's product."""
BLOCK_BYTES = 8192
"""Of the keys that are read at a time. Three such blocks of keys and of values fit in any GPU's shared memory."""
_BOX = tl.constexpr(formulas.BOX)


@triton.constexpr_function
def _is_interpreted():
    return not tl.core.is_builtin(tl.dot)


@triton.jit
def _product(left, right):
    if _is_interpreted():  # The interpreter would multiply the bits of bfloat16 as integers.
        left = left.to(tl.float32)
        right = right.to(tl.float32)
    return tl.dot(left, right, input_precision="ieee")


@triton.jit
def _first_seen(place, window, length):
    return tl.minimum(tl.maximum(place - window // 2, 0), length - window)


@triton.jit
def _sees(first_seen, key, window):
    """(queries, keys). As an unsigned number, a distance below 0 is above any window."""
    return (key[None, :] - first_seen[:, None]).to(tl.uint32) < window


@triton.jit
def _read_heads(x, sample, frame, row, column, channel, inside):
    return tl.load(address_at(x, sample, frame, row, column)[:, None] + channel, inside, 0.0)


@triton.jit(do_not_specialize=["heads", "frames", "rows", "columns", "key_rows", "first_row"])
def window_attention_kernel(
    out, x, keys, values, scale, heads, frames, rows, columns, key_rows, first_row,
    FRAMES: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
    HEAD: tl.constexpr, CHANNELS: tl.constexpr, KEYS: tl.constexpr, BLOCKS: tl.constexpr,
):  # fmt: skip
    """`FRAMES`, `ROWS` and `COLUMNS` are the window. `scale` takes a product to a power of two."""
    # Neighbouring programs take neighbouring boxes of one head, and so find most of their keys in the cache.
    row_boxes = (rows + _BOX - 1) // _BOX
    column_boxes = (columns + _BOX - 1) // _BOX
    boxes = (frames + _BOX - 1) // _BOX * row_boxes * column_boxes
    program = tl.program_id(0)
    sample = (program // boxes // heads).to(tl.int64)
    in_head = tl.arange(0, CHANNELS)[None, :]
    channel = program // boxes % heads * HEAD + in_head
    box_frame, box_row, box_column = position(program % boxes, row_boxes, column_boxes)

    frame, row, column = position(tl.arange(0, _BOX * _BOX * _BOX), _BOX, _BOX)
    frame += box_frame * _BOX
    row += box_row * _BOX
    column += box_column * _BOX
    asks = ((frame < frames) & (row < rows) & (column < columns))[:, None] & (in_head < HEAD)
    queries = _read_heads(x, sample, frame, row, column, channel, asks)
    first_frame_seen = _first_seen(frame, FRAMES, frames)
    first_row_seen = _first_seen(first_row + row, ROWS, key_rows)
    first_column_seen = _first_seen(column, COLUMNS, columns)

    largest = tl.full((_BOX * _BOX * _BOX,), -1e30, tl.float32)  # Finite, for a block of which a query sees nothing.
    total = tl.zeros((_BOX * _BOX * _BOX,), tl.float32)
    weighted = tl.zeros((_BOX * _BOX * _BOX, CHANNELS), tl.float32)
    for block in range(BLOCKS):
        key_frame, key_row, key_column = position(
            block * KEYS + tl.arange(0, KEYS), ROWS + _BOX - 1, COLUMNS + _BOX - 1
        )
        key_frame += _first_seen(box_frame * _BOX, FRAMES, frames)
        key_row += _first_seen(first_row + box_row * _BOX, ROWS, key_rows)
        key_column += _first_seen(box_column * _BOX, COLUMNS, columns)
        exists = ((key_frame < frames) & (key_row < key_rows) & (key_column < columns))[:, None] & (in_head < HEAD)
        seen = _read_heads(keys, sample, key_frame, key_row, key_column, channel, exists)
        is_seen = _sees(first_frame_seen, key_frame, FRAMES) & _sees(first_row_seen, key_row, ROWS)
        is_seen &= _sees(first_column_seen, key_column, COLUMNS)
        scores = tl.where(is_seen, _product(queries, tl.trans(seen)) * scale, float("-inf"))

        new_largest = tl.maximum(largest, tl.max(scores, 1))
        shares = tl.exp2(scores - new_largest[:, None])
        decay = tl.exp2(largest - new_largest)
        answers = _read_heads(values, sample, key_frame, key_row, key_column, channel, exists)
        weighted = weighted * decay[:, None] + _product(shares.to(answers.dtype), answers)
        total = total * decay + tl.sum(shares, 1)
        largest = new_largest

    result = (weighted / total[:, None]).to(out[0].dtype.element_ty)
    tl.store(address_at(out, sample, frame, row, column)[:, None] + channel, result, asks)


@operator("out")
def _window_attention(
    out: Tensor, x: Tensor, keys: Tensor, values: Tensor, window: Sequence[int], head: int, first_row: int
) -> None:
    heads, channels = x.shape[1] // head, next_power_of_2(head)
    boxes = math.prod(divided_up(side, formulas.BOX) for side in x.shape[2:])
    block = max(16, min(64, BLOCK_BYTES // (channels * x.itemsize)))
    blocks = divided_up(math.prod(size + formulas.BOX - 1 for size in window), block)
    maps = strided(out), strided(x), strided(keys), strided(values)
    arguments = *maps, math.log2(math.e) / math.sqrt(head), heads, *x.shape[2:], keys.shape[3], first_row
    sizes = dict(zip(("FRAMES", "ROWS", "COLUMNS"), window), HEAD=head, CHANNELS=channels, KEYS=block, BLOCKS=blocks)
    launch(window_attention_kernel, len(x) * heads * boxes, x.device, *arguments, num_warps=WARPS, **sizes)


def _examples(make: Examples) -> Iterator[tuple[Tensor, dict[str, Any]]]:
    keys, values = (make.map(64, frames=3, height=6, width=7) for _ in range(2))
    settings = {"window": (3, 3, 5), "head": 64, "first_row": 1}
    yield make.map(64, frames=3, height=4, width=7), {"keys": keys, "values": values, **settings}


@checked(formulas.window_attention, _examples)
def window_attention(
    x: Tensor, *, keys: Tensor, values: Tensor, window: Sequence[int], head: int, first_row: int
) -> Tensor:
    out = empty_channels_last(x.shape, x.dtype, x.device)
    _window_attention(out, readable(x), readable(keys), readable(values), window, head, first_row)
    return out
