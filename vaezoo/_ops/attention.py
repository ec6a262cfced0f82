"""Attention over the pixels of a feature map."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from .._bands.graph import gather, reduce
from .._kernels.interface import Kernel
from .._kernels.tensors import split_axis, wide_dtype
from .._kernels.torch import attention as formulas
from .calling import Invoke, call
from .maps import FeatureMap, apply, backend_of, computed, concat, like, mapped
from .ordinary import is_ordinary


def softmax_attention(
    query: FeatureMap, key: FeatureMap, value: FeatureMap, *, across_frames: bool = False
) -> FeatureMap:
    """One head, as wide as the channels.

    A pixel attends to its own frame, and with `across_frames` to all earlier ones.

    `key` and `value` may then begin with frames from before the first of `query`.
    """
    kernel, shape, dtype, device, keys_shape = (
        backend_of(query).attention,
        query.shape,
        query.dtype,
        query.device,
        key.shape,
    )
    keys = gather(computed(key), formulas.tokens)
    values = keys if value is key else gather(computed(value), formulas.tokens)

    def attend(band: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        return kernel.run(band, keys=keys, values=values, across_frames=across_frames)

    def workspace(rows: int) -> float:
        queries = (*shape[:-2], rows, shape[-1])
        return kernel.workspace(dtype, device=device, queries=queries, keys=keys_shape, across_frames=across_frames)

    return mapped(attend, query, reductions=[keys, values], extra=workspace)


_LINEAR_ATTENTION = Kernel(formulas.linear_attention, formulas.linear_attention_workspace)


def linear_attention(maps: Sequence[FeatureMap], head: int, activation: nn.Module) -> FeatureMap:
    """Linear attention on each of `maps`, joined along the channels.

    Their channels are runs of `head` queries, keys and values.
    """
    rectify = is_ordinary(activation, nn.ReLU)

    def on_queries_and_keys(invoke: Invoke, x: Tensor) -> Tensor:
        runs = split_axis(x, 1, (-1, 3, head))
        return torch.cat([invoke(runs[:, :, :2].clone()), runs[:, :, 2:]], 2).flatten(1, 3)

    if not rectify:
        maps = [call(activation, x, around=on_queries_and_keys) for x in maps]
    if isinstance(maps[0], Tensor):  # Joining first needs fewer launches, and joining last moves fewer bytes.
        return _linear_attention(concat(maps, 1), head, rectify)
    return concat([_linear_attention(x, head, rectify) for x in maps], 1)


def _linear_attention(x: FeatureMap, head: int, rectify: bool) -> FeatureMap:
    source, (batch, channels) = computed(x), x.shape[:2]
    context = reduce(
        source,
        functools.partial(formulas.linear_context, head=head, rectify=rectify),
        _total,
        part_bytes=batch * channels // 3 * (head + 1) * wide_dtype(x.dtype).itemsize,
        copies=formulas.linear_context_workspace(x.dtype),
    )
    shape = (batch, channels // 3, *x.shape[2:])
    return apply(
        _LINEAR_ATTENTION,
        like(x, source),
        {"head": head, "rectify": rectify},
        shape=shape,
        reductions={"context": context},
    )


def _total(parts: Sequence[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.stack(list(parts)).sum(0)
