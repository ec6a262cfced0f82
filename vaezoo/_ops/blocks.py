"""Blocks: modules made of layers and other blocks, whose `forward` takes any kind of feature map."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, ClassVar, TypeVar, cast

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint, set_checkpoint_early_stop

from .._cache import Cache
from .._kernels import select, torch_private
from .._kernels.tensors import is_traced
from .._kernels.torch_private import hidden_from_old_compilers, is_transformed
from . import scope
from .calling import invoke
from .maps import FeatureMap, computed, entering, graph_of, like
from .narrowing import narrowed
from .offloading import fetched, is_offloaded
from .ordinary import LayerError, is_ordinary
from .pending import Pending

Method = TypeVar("Method", bound=Callable[..., Any])


class Block(nn.Module):
    """Run one with `run`, so that hooks and patches see tensors."""

    checkpointing = False
    own_weights: ClassVar[tuple[str, ...]] = ()
    """The names of the parameters that belong to the block itself, and not to one of its layers."""

    def recomputed(self, fn: Callable[..., Any], *inputs: Any, **keywords: Any) -> Any:
        """`fn(*inputs, **keywords)`, checkpointed if that is switched on."""
        if (
            torch.is_grad_enabled()
            and isinstance(inputs[0], Tensor)
            and (self.checkpointing or scope.current().checkpoints)
        ):
            return recompute(fn, *inputs, **keywords)
        return fn(*inputs, **keywords)


class Chain(Block, nn.Sequential):
    """Blocks, one after the other."""

    def forward(self, x: FeatureMap) -> FeatureMap:
        for block in self:
            x = run(block, x)
        return x


def run(block: nn.Module, x: Any, *context: Any, **keywords: Any) -> Any:
    """`block(x, *context, **keywords)`. The result is a feature map of the kind of `x`, or that and a cache."""
    x = narrowed(block, x)
    graph, ordinary = graph_of(x), is_ordinary(block, Block)
    if ordinary and not is_offloaded(block):
        return (block if isinstance(x, Tensor) else block.forward)(x, *context, **keywords)
    if graph is None:
        given = computed(x) if isinstance(block, Block) or is_traced() else computed(x).contiguous()
        result = invoke(block, given, *map(computed, context), **keywords)
        if isinstance(result, tuple) and result and isinstance(result[0], Tensor):
            return like(x, result[0]), *result[1:]
        return like(x, result) if isinstance(result, Tensor) else result
    if not ordinary or (torch.is_grad_enabled() and not graph.dry):
        raise LayerError(block, "must be called on whole tensors, which max_memory, wrap and group never form.")
    with contextlib.nullcontext() if graph.dry else fetched(block):
        return type(block).forward(block, x, *context, **keywords)


def entry_point(forward: Method) -> Method:
    """For the `forward` of an encoder or a decoder, which users call on tensors: the passes inside are fused too."""

    @functools.wraps(forward)
    def wrapper(self: Block, *inputs: Any, **keywords: Any) -> Any:
        if not inputs or not isinstance(inputs[0], Tensor):
            return forward(self, *inputs, **keywords)
        x = entering(inputs[0])
        result = forward(self, x, *inputs[1:], **keywords)
        if not isinstance(x, Pending) or not isinstance(result, tuple):
            return computed(result)
        y, cache = result
        return computed(y), cache and {key: entry.contiguous() for key, entry in cache.items()}

    return cast(Method, hidden_from_old_compilers(wrapper))


def checkpointed(forward: Method) -> Method:
    """Make a `Block`'s method one unit of checkpointing."""

    @functools.wraps(forward)
    def wrapper(self: Block, *inputs: Any, **keywords: Any) -> Any:
        if not torch.is_grad_enabled():
            return forward(self, *inputs, **keywords)
        return self.recomputed(lambda *a, **k: forward(self, *a, **k), *inputs, **keywords)

    return cast(Method, wrapper)


def recompute(fn: Callable[..., Any], *inputs: Any, offload: bool = False, **keywords: Any) -> Any:
    """Checkpoint `fn(*inputs, **keywords)`. `offload` keeps what it saves on the CPU.

    The entries of a `cache` keyword go in as separate arguments. Inside a dict they would be held by plain reference,
    out of reach of an enclosing checkpoint and of offloading.
    """
    if not is_traced() and is_transformed():  # torch's checkpoint does not work there.
        return fn(*inputs, **keywords)
    cache: Cache | None = keywords.get("cache")
    streams, keys, count = cache is not None, list(cache or ()), len(inputs)
    others = {name: value for name, value in keywords.items() if not (streams and name == "cache")}

    def flat(*args: Any) -> Any:
        return fn(*args[:count], **others, **({"cache": dict(zip(keys, args[count:]))} if streams else {}))

    if is_traced():
        return checkpoint(flat, *inputs, *(cache or {}).values(), use_reentrant=False)
    with contextlib.ExitStack() as stack:
        if offload:
            pinned = any(isinstance(value, Tensor) and value.is_cuda for value in inputs)
            stack.enter_context(torch.autograd.graph.save_on_cpu(pinned))
        witness = scope.current().witness
        if witness is not None and witness.paths:  # The witness checks a module's result, so the rerun must reach it.
            stack.enter_context(set_checkpoint_early_stop(False))
        repeatable = _with_current_settings(flat, inputs[0].device, inputs[0].dtype)
        return torch_private.checkpoint(repeatable, *inputs, *(cache or {}).values())


def _with_current_settings(fn: Callable[..., Any], device: torch.device, dtype: torch.dtype) -> Callable[..., Any]:
    """A rerun may come outside `vaezoo.backend`, or after a kernel has failed. It must still save the same tensors."""
    selection = select.select(device, dtype)
    settings = scope.current()._replace(prepared=None)

    def repeatable(*args: Any) -> Any:
        nonlocal settings
        with select.pinned(device, selection), scope.entered(settings):
            settings = settings._replace(is_rerun=True)
            return fn(*args)

    return repeatable
