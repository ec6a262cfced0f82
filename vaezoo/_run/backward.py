"""The backward pass of one chunk: the chunk runs again under autograd, from its input and the cache before it."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._cache import Cache
from .._chunking import Chunk
from .._kernels.tensors import without_autocast
from .._ops.witness import Witness
from . import execute
from .call import Call
from .request import Plan


class ChunkGradients(NamedTuple):
    of_leaves: Sequence[Tensor | None]
    of_cache: Cache
    """The gradients of the cache before the chunk, which the chunk before it needs."""


def differentiate(
    call: Call,
    plan: Plan,
    chunk: Chunk,
    x: Tensor,
    *,
    cache: Cache | None,
    next_cache_grads: Cache,
    output_grad: Callable[[Tensor], Tensor | None],
    leaves: Sequence[Tensor],
    autocasting: Callable[[], contextlib.AbstractContextManager[object]] = contextlib.nullcontext,
    witness: Witness | None = None,
) -> ChunkGradients:
    """Runs the chunk, and goes backward through it.

    It empties `cache` and `next_cache_grads`, so that each entry is freed as soon as its block is done.

    Args:
        x: The whole input, with all chunks' frames.
        output_grad: Is given the chunk's output, and gives its gradient.
        autocasting: Enters the autocast setting of the forward pass.
    """
    cache_anchor = torch.empty(0, requires_grad=True, device="cpu")
    cache_grads: Cache = {}
    with execute.running(call, plan, witness=witness, is_rerun=True), autocasting():
        entries = _as_entries(cache, cache_anchor, cache_grads)
        part = call.request.take(x, chunk)
        y, next_cache = execute.whole_output(call, plan, chunk, part, cache=entries, owns_cache=False)
        roots = _seeded_entries(next_cache or {}, next_cache_grads)
        if y is not None:
            roots += _seeded(y, output_grad(y.detach()))
    del entries, part, y, next_cache
    if not roots:
        return ChunkGradients([None] * len(leaves), cache_grads)
    # Other people's code may use a tensor with a graph of its own, which every chunk goes through.
    shares_graph = witness is not None and witness.user_of_outer_graph is not None
    empty_grads = [torch.empty_like(root) for root in roots]
    with without_autocast(call.request.device):
        grads = torch.autograd.grad(
            roots, [cache_anchor, *leaves], empty_grads, retain_graph=shares_graph, allow_unused=True
        )
    return ChunkGradients(grads[1:], cache_grads)


def _as_entries(cache: Cache | None, anchor: Tensor, cache_grads: Cache) -> Cache | None:
    """Moves the entries of `cache` into autograd's graph. Their gradients will arrive in `cache_grads`."""
    if cache is None:
        return None
    return {key: _Entry.apply(anchor, [cache.pop(key)], cache_grads, key) for key in list(cache)}


def _seeded_entries(next_cache: Cache, grads: Cache) -> list[Tensor]:
    roots: list[Tensor] = []
    for key in list(grads):
        if key in next_cache:
            roots += _seeded(next_cache[key], grads.pop(key))
    return roots


def _seeded(result: Tensor, grad: Tensor | None) -> list[Tensor]:
    """The root from which autograd hands `grad` to `result`, if there is anything to hand on."""
    if grad is None or not result.requires_grad:
        return []
    return [_Seed.apply(result, [grad])]


class _Entry(torch.autograd.Function):
    """Stands for a leaf, which autograd would keep alive to the end. Its gradient goes into `grads`."""

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, boxed_entry: list[Tensor], grads: Cache, key: str) -> Tensor:
        ctx.grads = grads
        ctx.key = key
        return boxed_entry.pop().detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, ...]:  # type: ignore[override]
        is_slice = grad.nbytes < grad.untyped_storage().nbytes()
        # A slice would keep the gradient of the whole padded clip alive.
        ctx.grads[ctx.key] = grad.clone() if is_slice else grad
        return None, None, None, None


class _Seed(torch.autograd.Function):
    """Hands a result its gradient, and keeps neither of the two."""

    @staticmethod
    def forward(ctx: Any, result: Tensor, boxed_grad: list[Tensor]) -> Tensor:
        ctx.boxed_grad = boxed_grad
        return result.new_empty(0)

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor, None]:  # type: ignore[override]
        return ctx.boxed_grad.pop(), None
