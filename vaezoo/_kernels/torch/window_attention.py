"""Attention in which each token of a clip sees a window around itself. At an edge the window slides inward.

Queries are taken in boxes, which attend under a mask to all keys that any of them sees. The boxes of the same frames
and rows form a slab. A slab's keys are copied once, column by column, so that each box's keys are a view of them.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor

from ..replay import as_one_call
from ..tensors import empty_channels_last, is_eager, is_traced, wide_dtype
from ..torch_private import is_transformed

BOX = 4
"""The side of a box. With a window of 11, its keys are (14 / 11)³ or 2.06 times those that one query needs."""
MOST_BOXES = 32
"""In one call of torch's attention, which on some devices builds all their scores."""


def first_seen(position: int, window: int, length: int) -> int:
    """Where the window of `position` begins, on an axis of that `length`."""
    return min(max(position - window // 2, 0), length - window)


class Span(NamedTuple):
    """One axis of some `boxes`. Each begins `BOX` queries and keys after the one before, and has the same mask."""

    queries: slice
    keys: slice
    """Both are those of the first box."""
    boxes: int
    mask: Tensor
    """(queries, keys): 0 where a query sees a key, and else minus infinity."""


class Slab(NamedTuple):
    frames: Span
    rows: Span
    columns: list[Span]

    def queries_of(self, x: Tensor) -> Tensor:
        return x[:, :, self.frames.queries, self.rows.queries]

    def keys_of(self, x: Tensor) -> Tensor:
        return x[:, :, self.frames.keys, self.rows.keys]


@as_one_call
def window_attention(
    x: Tensor, *, keys: Tensor, values: Tensor, window: Sequence[int], head: int, first_row: int
) -> Tensor:
    """Softmax attention of the queries `x`, in heads of `head` consecutive channels. All are (B, C, T, H, W).

    `keys` and `values` may have more rows than `x`, whose first row is then their row `first_row`.
    """
    y = empty_channels_last(x.shape, x.dtype, x.device) if is_eager(x) else torch.empty_like(x)
    for slab in slabs(x, keys, window, first_row):
        slab.queries_of(y).copy_(attended(slab, head, slab.queries_of(x), slab.keys_of(keys), slab.keys_of(values)))
    return y


def slabs(x: Tensor, keys: Tensor, window: Sequence[int], first_row: int) -> Iterator[Slab]:
    frames = _spans(x, x.shape[2], 0, window[0], keys.shape[2], most_boxes=1)
    rows = _spans(x, x.shape[3], first_row, window[1], keys.shape[3], most_boxes=1)
    columns = _spans(x, x.shape[4], 0, window[2], keys.shape[4], MOST_BOXES)
    return (Slab(*pair, columns) for pair in itertools.product(frames, rows))


def attended(slab: Slab, head: int, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    """The result for one slab, from its own parts of the three maps."""
    by_columns = "b (n d) t h w -> (b n) w (t h) d"
    asking, seen, answers = (rearrange(x, by_columns, d=head).contiguous() for x in (queries, keys, values))
    within_a_column = _joined(slab.frames.mask, slab.rows.mask)
    results = []
    for span in slab.columns:
        box_queries = _boxes(asking, span.queries, span.boxes)
        box_keys, box_values = (_boxes(x, span.keys, span.boxes) for x in (seen, answers))
        results.append(_attend(box_queries, box_keys, box_values, _joined(span.mask, within_a_column)).flatten(1, 2))
    batch, _, frames, rows, _ = queries.shape
    return rearrange(torch.cat(results, 1), "(b n) (w t h) d -> b (n d) t h w", b=batch, t=frames, h=rows)


def window_attention_workspace(
    dtype: torch.dtype, *, device: torch.device, queries: Sequence[int], window: Sequence[int], head: int, **_: Any
) -> float:
    """In bytes, given the shape of the queries."""
    wide = wide_dtype(dtype).itemsize
    batch, channels, frames, rows, columns = queries
    box_keys = math.prod(size + BOX - 1 for size in window)
    slab_queries = batch * channels * min(frames, BOX) * min(rows, BOX) * columns
    slab_keys = batch * channels * (window[0] + BOX - 1) * (window[1] + BOX - 1) * columns
    copies = (2 * slab_keys + 4 * slab_queries) * dtype.itemsize + wide * slab_queries
    masks = wide * (3 * BOX**3 * box_keys + 256 * (frames + rows + columns))  # An allocator's least block for each.
    boxes = batch * channels // head * min(MOST_BOXES, -(-columns // BOX))
    if device.type == "cpu":  # Each thread has a block of scores. Half precision may have its keys packed again.
        blocks = 2 * wide * torch.get_num_threads() * BOX**3 * (512 + head)
        return copies + masks + blocks + (dtype.itemsize < 4) * 2 * boxes * box_keys * head * dtype.itemsize
    is_nvidia = device.type == "cuda" and not torch.version.hip and torch.backends.cuda.mem_efficient_sdp_enabled()
    if is_nvidia and dtype != torch.float64:
        return copies + masks
    return copies + masks + wide * boxes * box_keys * (3 * BOX**3 + 4 * head)


def _spans(like: Tensor, count: int, first: int, window: int, length: int, most_boxes: int) -> list[Span]:
    """The boxes of `count` queries on one axis. The first query stands at the place `first` among `length` keys."""

    def starts_of(box: int) -> list[int]:
        return [first_seen(first + query, window, length) for query in range(box, min(box + BOX, count))]

    spans = []
    alike = itertools.groupby(range(0, count, BOX), lambda box: [start - box for start in starts_of(box)])
    for _, group in alike:
        boxes = list(group)
        starts = starts_of(boxes[0])
        key_count = starts[-1] + window - starts[0]
        mask = like.new_full((len(starts), key_count), -math.inf)
        for query, start in enumerate(starts):
            mask[query, start - starts[0] : start - starts[0] + window].zero_()
        for index in range(0, len(boxes), most_boxes):
            box, key = boxes[index], starts[0] + index * BOX
            taken = min(most_boxes, len(boxes) - index)
            spans.append(Span(slice(box, box + len(starts)), slice(key, key + key_count), taken, mask))
    return spans


def _boxes(columns: Tensor, first: slice, count: int) -> Tensor:
    """From (heads, columns, tokens, channels) to a view (heads, boxes, tokens, channels), whose boxes may overlap."""
    tokens = columns.shape[2]
    taken = columns[:, first.start : first.stop + (count - 1) * BOX].flatten(1, 2)
    return taken.unfold(1, (first.stop - first.start) * tokens, BOX * tokens).transpose(2, 3)


def _joined(outer: Tensor, inner: Tensor) -> Tensor:
    """The mask of two axes together."""
    return (outer[:, None, :, None] + inner[None, :, None, :]).flatten(2).flatten(0, 1)


def _attend(queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor) -> Tensor:
    if not is_traced() and is_transformed():  # The fused kernels have no forward derivative.
        return (queries @ keys.mT / queries.shape[-1] ** 0.5 + mask).softmax(-1) @ values
    return F.scaled_dot_product_attention(queries, keys, values, mask)
