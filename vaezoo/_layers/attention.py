"""Attention over the pixels of each frame, in memory that is linear in their number."""

import contextlib
import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .._latents import widen
from .._rows.graph import Map, Rows, gather, rowwise, summarize
from .direct import from_frames, to_frames
from .leaves import autocasts, is_eager

MAX_SCORES = 1 << 26
"""Off the CPU, a backend may build the score matrix. Queries are taken in groups that keep it to this many elements."""


def softmax_attention(query: Map, key: Map, value: Map) -> Map:
    """One head as wide as the channels."""

    def scratch(rows: int) -> float:
        assert isinstance(query, Rows)
        queries, keys, width = rows * query.shape[-1], math.prod(query.shape[-2:]), query.shape[1]
        if query.graph.device.type == "cpu":  # Each thread works on a block of scores.
            block = min(queries, 256 if queries >= 768 else 64 if queries >= 192 else 32)
            widened = 2 * (query.graph.dtype.itemsize < 4) * keys * query.row_bytes / query.shape[-1]
            blocks = torch.get_num_threads() * block * (2 * min(keys, 512) + width + 2)
            return blocks * query.graph.wide_itemsize + widened
        return 3 * query.graph.wide_itemsize * min(rows * query.row_size // width * keys, MAX_SCORES)

    summaries = [gather(key, _tokens), gather(value, _tokens)]
    return rowwise(_attend, query, summaries=summaries, shape=query.shape, copies=1, extra=scratch)


def _tokens(x: Tensor) -> Tensor:
    """(frames, 1, pixels, c). Fused kernels need the channels dense."""
    return to_frames(x).flatten(2).transpose(1, 2).contiguous().unsqueeze(1)


def _attend(x: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    queries = _tokens(x)
    if x.device.type == "cpu" or not is_eager(x):
        y = F.scaled_dot_product_attention(queries, keys, values)
    else:
        groups = queries.split(max(1, MAX_SCORES // (len(keys) * keys.shape[2])), 2)
        y = torch.cat([F.scaled_dot_product_attention(group, keys, values) for group in groups], 2)
    return from_frames(y.squeeze(1).unflatten(1, x.shape[-2:]).movedim(-1, 1), x)


def linear_attention(x: Map, head: int) -> Map:
    """ReLU linear attention. The channels are runs of `head` queries, keys and values. Sums are float32 or wider."""

    def runs(band: Tensor) -> Tensor:
        return band.flatten(2).unflatten(1, (-1, 3, head)).transpose(3, 4)

    def context(band: Tensor) -> Tensor:
        with _no_autocast(band):
            keys, values = widen(runs(band)[:, :, 1]).relu(), widen(runs(band)[:, :, 2])
            return torch.cat([keys.mT @ values, keys.sum(2).unsqueeze(3)], 3)

    def total(parts: Sequence[Tensor]) -> Tensor:
        return torch.stack(list(parts)).sum(0)

    def attend(band: Tensor, sums: Tensor) -> Tensor:
        with _no_autocast(band):
            y = widen(runs(band)[:, :, 0]).relu() @ sums
            # A floor, because ONNX's optimiser takes an added 1e-15 for zero and drops it.
            y = (y[..., :-1] / y[..., -1:].clamp_min(1e-15)).to(band.dtype)
        return y.transpose(1, 2).flatten(2).unflatten(1, band.shape[2:]).movedim(-1, 1)

    batch, inner = x.shape[0], x.shape[1] // 3
    wide, narrow = (x.graph.wide_itemsize, x.graph.dtype.itemsize) if isinstance(x, Rows) else (0, 1)
    sums = summarize(x, context, total, size=batch * inner * (head + 1) * wide, copies=wide / narrow)
    return rowwise(attend, x, summaries=[sums], shape=(batch, inner, *x.shape[2:]), copies=0.75 * wide / narrow)


def _no_autocast(x: Tensor) -> Any:
    return torch.autocast(x.device.type, enabled=False) if autocasts(x.device) else contextlib.nullcontext()
