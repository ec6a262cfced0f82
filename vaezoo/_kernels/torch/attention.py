"""Attention over pixels, in memory that is linear in their number."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import counting
from ..replay import as_one_call
from ..tensors import (
    at_least_fp32,
    channels_second,
    is_eager,
    is_traced,
    split_axis,
    wide_dtype,
    without_autocast,
    written,
)
from ..torch_private import is_transformed

MAX_SCORES = 1 << 26
"""Where torch may build the matrix of scores, queries are taken in groups that keep it to this many elements."""


def tokens(x: Tensor) -> Tensor:
    """A feature map as (B, frames, pixels, C). The fused kernels need the channels dense."""
    return (x if x.ndim == 5 else x.unsqueeze(2)).flatten(3).movedim(1, -1).contiguous()


def attention(x: Tensor, *, keys: Tensor, values: Tensor, across_frames: bool) -> Tensor:
    """Softmax attention with one head, of the queries `x` on `keys` and `values`, which are `tokens`.

    A pixel attends to its own frame, and with `across_frames` to all earlier ones too. The keys may then begin with
    frames from before the queries' first.
    """
    queries = tokens(x)
    if across_frames:
        # Taking one frame of queries at a time needs no mask, and leaves out the half of the scores that it would hide.
        results = []
        for t in range(queries.shape[1]):
            seen = keys.shape[1] - queries.shape[1] + t + 1
            k, v = (whole[:, :seen].flatten(1, 2).unsqueeze(1) for whole in (keys, values))
            results.append(attend(queries[:, t : t + 1], k, v))
        y = results[0] if len(results) == 1 else torch.cat(results, 1)
    else:
        q, k, v = (whole.flatten(0, 1).unsqueeze(1) for whole in (queries, keys, values))
        y = attend(q, k, v)
    return channels_second(y.reshape(x.shape[0], *x.shape[2:], -1))


@as_one_call  # Other libraries replace torch's attention.
def attend(queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    if not is_traced() and is_transformed():  # The fused kernels have no forward derivative.
        return (queries @ keys.mT / queries.shape[-1] ** 0.5).softmax(-1) @ values
    if (
        not is_traced()
        and (device := counting.device()) is not None
        and counting.fuses_attention(device, queries.dtype)
    ):
        return counting.FusedAttention.apply(queries, keys, values)
    if not is_eager(queries) or _has_fused_kernel(queries, keys, values):
        return F.scaled_dot_product_attention(queries, keys, values)
    groups = queries.split(max(1, MAX_SCORES // math.prod(keys.shape[:3])), 2)
    results = [F.scaled_dot_product_attention(group, keys, values) for group in groups]
    return results[0] if len(results) == 1 else torch.cat(results, 2)


def _has_fused_kernel(queries: Tensor, keys: Tensor, values: Tensor) -> bool:
    if not queries.is_cuda:
        return queries.is_cpu or queries.is_meta  # The meta device stands for a GPU.
    cuda = torch.backends.cuda
    return cuda.can_use_efficient_attention(cuda.SDPAParams(queries, keys, values, None, 0.0, False, False))


def attention_workspace(
    dtype: torch.dtype,
    *,
    device: torch.device,
    queries: tuple[int, ...],
    keys: tuple[int, ...],
    across_frames: bool,
) -> float:
    """In bytes, given the shapes of the two feature maps."""
    width, wide = queries[1], wide_dtype(dtype).itemsize
    asking, seen = math.prod(queries[-2:]), math.prod(keys[2 if across_frames else -2 :])
    copies = (1 + across_frames) * math.prod(queries) * dtype.itemsize
    nvidia = device.type == "cuda" and not torch.version.hip and torch.backends.cuda.mem_efficient_sdp_enabled()
    if (nvidia or device.type == "meta") and width % 8 == 0 and dtype != torch.float64:
        return copies + 2 * wide * math.prod(queries)  # The fused kernel sums its result in float32.
    if device.type != "cpu":
        return copies + 3 * wide * min(math.prod(queries) // width * seen, MAX_SCORES)
    block = min(asking, 256 if asking >= 768 else 64 if asking >= 192 else 32)  # Each thread has a block of scores.
    blocks = torch.get_num_threads() * block * ((1.5 if dtype.itemsize < 4 else 1) * min(seen, 512) + width + 2)
    return copies + blocks * wide + 2 * (dtype.itemsize < 4) * math.prod(keys) * dtype.itemsize


def _heads(x: Tensor, head: int, part: int, rectify: bool = False) -> Tensor:
    """The queries (0), keys (1) or values (2) as (B, heads, pixels, head). `x` has `head` channels of each in turn."""
    values = split_axis(x.flatten(2), 1, (-1, 3, head))[:, :, part].transpose(2, 3)
    return at_least_fp32(values.relu() if rectify else values)


def linear_context(x: Tensor, *, head: int, rectify: bool) -> Tensor:
    """The sums over pixels of linear attention, in at least float32. Those of several bands add up.

    `rectify` applies a ReLU to the keys, and in `linear_attention` to the queries.
    """
    with without_autocast(x.device):
        keys, values = _heads(x, head, 1, rectify), _heads(x, head, 2)
        return torch.cat([keys.transpose(2, 3) @ values, keys.sum(2).unsqueeze(3)], 3)


def linear_attention(x: Tensor, *, context: Tensor, head: int, rectify: bool, out: Tensor | None = None) -> Tensor:
    with without_autocast(x.device):
        y = _heads(x, head, 0, rectify) @ context
        # A floor, because ONNX's optimiser takes an added 1e-15 for zero and drops it.
        y = (y[..., :-1] / y[..., -1:].clamp_min(1e-15)).transpose(1, 2)
    y = y.to(x.dtype, memory_format=torch.contiguous_format).flatten(2)
    return written(channels_second(split_axis(y, 1, x.shape[2:])), out)


def linear_attention_workspace(dtype: torch.dtype, **_: Any) -> float:
    return 0.75 * wide_dtype(dtype).itemsize / dtype.itemsize


def linear_context_workspace(dtype: torch.dtype, **_: Any) -> float:
    return wide_dtype(dtype).itemsize / dtype.itemsize
