"""Trading time for memory in training: activations are dropped, and computed again in the backward pass."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from ._cache import Cache

Method = TypeVar("Method", bound=Callable[..., Any])


class Block(nn.Module):
    """A module that can be checkpointed."""

    checkpointing = False

    def recomputed(self, fn: Callable[..., Any], *inputs: Any, **cache: Any) -> Any:
        """`fn(*inputs, **cache)`, checkpointed if that is switched on."""
        if self.checkpointing and torch.is_grad_enabled() and isinstance(inputs[0], Tensor):
            return recompute(fn, *inputs, **cache)
        return fn(*inputs, **cache)


def checkpointed(forward: Method) -> Method:
    """Make a `Block`'s method one unit of checkpointing."""

    @functools.wraps(forward)
    def wrapper(self: Block, *inputs: Any, **cache: Cache | None) -> Any:
        return self.recomputed(lambda *a, **k: forward(self, *a, **k), *inputs, **cache)

    return cast(Method, wrapper)


def recompute(fn: Callable[..., Any], *inputs: Any, offload: bool = False, **keywords: Cache | None) -> Any:
    """Checkpoint `fn(*inputs)` or `fn(*inputs, cache=...)`. `offload` keeps what it saves on the CPU.

    The cache goes in as separate arguments. Inside a dict, its tensors would be held by plain reference, out of reach
    of an enclosing checkpoint and of offloading.
    """
    cache = keywords.get("cache")
    keys, count, rest = list(cache or ()), len(inputs), {} if cache is not None else keywords
    streams = cache is not None

    def flat(*args: Any) -> Any:
        return fn(*args[:count], cache=dict(zip(keys, args[count:]))) if streams else fn(*args, **rest)

    on_cpu = offload and not torch.compiler.is_compiling()
    with torch.autograd.graph.save_on_cpu(inputs[0].is_cuda) if on_cpu else contextlib.nullcontext():
        return checkpoint(flat, *inputs, *(cache or {}).values(), use_reentrant=False)


Flat = Callable[..., Sequence[Tensor]]


def with_deferred_gradient(lean: Flat, plain: Flat, inputs: Sequence[Tensor], weights: Sequence[Tensor]) -> Any:
    """`lean(*inputs)`, which records no gradient. A backward pass, if one comes, runs its equal `plain`."""
    return _Deferred.apply(lean, plain, len(inputs), *inputs, *weights)


class _Deferred(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, lean: Flat, plain: Flat, count: int, *tensors: Tensor) -> tuple[Tensor, ...]:
        device = tensors[0].device.type
        enabled = device != "meta" and torch.is_autocast_enabled(device)
        ctx.autocast = torch.autocast(device, torch.get_autocast_dtype(device)) if enabled else contextlib.nullcontext()
        ctx.plain, ctx.count, ctx.weights = plain, count, tensors[count:]
        ctx.save_for_backward(*tensors[:count])
        ctx.set_materialize_grads(False)
        return tuple(lean(*tensors[:count]))

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        needed = ctx.needs_input_grad[3:]
        inputs = [x.detach().requires_grad_(need) for x, need in zip(ctx.saved_tensors, needed)]
        with torch.enable_grad(), ctx.autocast:
            pairs = [(y, grad) for y, grad in zip(ctx.plain(*inputs), grads) if grad is not None and y.requires_grad]
        wanted = [x for x, need in zip([*inputs, *ctx.weights], needed) if need]
        found = iter(torch.autograd.grad([y for y, _ in pairs], wanted, [g for _, g in pairs], allow_unused=True))
        return None, None, None, *(next(found) if need else None for need in needed)
