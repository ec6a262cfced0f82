"""Runs one chunk: in bands, checkpointed, replayed from a tape, or plainly on whole tensors."""

import contextlib
import functools
from collections.abc import Hashable, Iterator

import torch
from torch import Tensor

from .._cache import Cache
from .._chunking import Chunk
from .._errors import UsageError
from .._kernels import select, torch_private
from .._kernels.tensors import autocast_dtype, is_eager, write_at
from .._ops import scope
from .._ops.blocks import recompute
from .._ops.carry import Reusable
from .._ops.ordinary import LayerError
from .._ops.witness import Witness
from .._progress import Report
from .banded import BandGraph
from .call import Call
from .output import Output
from .request import Bands, Plan

Result = tuple[Tensor | None, Cache | None]
"""An output, or None if it has no frames, and the next cache."""


@contextlib.contextmanager
def running(
    call: Call,
    plan: Plan,
    *,
    prepared_weights: dict[Hashable, object] | None = None,
    witness: Witness | None = None,
    is_rerun: bool = False,
) -> Iterator[None]:
    """The settings in which chunks run. The keywords are the fields of `Scope`."""
    prepared = prepared_weights if plan.keeps_weights else None
    with (
        torch.set_grad_enabled(plan.uses_autograd),
        select.pinned(call.request.device, call.request.selection),
        scope.entered(scope.Scope(plan.checkpoints_blocks, prepared, witness, is_rerun)),
    ):
        try:
            yield
        except LayerError as error:
            paths = (path for path, module in call.layers.modules() if module is error.layer)
            path = next(paths, type(error.layer).__name__)
            raise UsageError(f"{path} {error.problem}") from error.__cause__


def run_chunk(
    call: Call,
    plan: Plan,
    chunk: Chunk,
    x: Tensor,
    *,
    cache: Cache | None,
    owns_cache: bool,
    output: Output | None = None,
    report: Report | None = None,
) -> Cache | None:
    """Adds the chunk's output to `output`, and returns the next cache. `x` is the whole input, with all chunks' frames.

    With `owns_cache`, nobody else holds the old entries, so they may be freed and written over.
    """
    x = call.request.take(x, chunk)
    if plan.bands is None or plan.uses_autograd:
        y, cache = whole_output(call, plan, chunk, x, cache=cache, owns_cache=owns_cache)
        if y is not None and output is not None:
            output.add(y)
        return cache
    entries = cache if owns_cache and cache else dict(cache or {})
    graph = BandGraph(call, plan.bands, chunk, x, cache=entries, owns_cache=owns_cache)
    write = None
    if graph.result is not None and output is not None:
        write = output.place(graph.result.shape, graph.result.dtype)
    return graph.run(write, report)


def whole_output(call: Call, plan: Plan, chunk: Chunk, x: Tensor, *, cache: Cache | None, owns_cache: bool) -> Result:
    """The chunk's output as one tensor, and the next cache. `x` is the chunk's own part of the input."""
    request = call.request
    x = x.to(request.device, request.dtype)
    if cache and request.parked_entries and any(entry.is_cpu for entry in cache.values()):
        cache = {key: entry.to(request.device, copy=not plan.uses_autograd) for key, entry in cache.items()}
        owns_cache = True
    keeps_cache = request.returns_cache or not chunk.last
    # The last chunk's backward pass comes first, so dropping its activations would save nothing.
    if plan.checkpoints == "chunks" and keeps_cache:
        return recompute(functools.partial(_step, call, plan, chunk), x, cache=cache, offload=request.offload)
    if _is_followed(call, plan, x):
        return _step(call, plan, chunk, x, cache)
    inputs = [x, *call.conditions.values(), *(cache or {}).values()]
    if owns_cache and cache:  # Writing each entry over its predecessor halves the cache's memory.
        cache.update({key: Reusable(entry, keeps_cache) for key, entry in cache.items()})
    if not call.survey.may_replay or request.selection.backend.prefers_bands:
        return _step(call, plan, chunk, x, cache)
    cache_keys = None if cache is None else tuple(cache)
    key = _tape_key(call, plan, chunk, inputs), cache_keys, owns_cache, keeps_cache
    was_autocast = autocast_dtype(request.device) is not None
    try:
        return call.survey.tapes.run(key, inputs + call.layers.tensors, lambda: _step(call, plan, chunk, x, cache))
    finally:
        if was_autocast:  # A tape that raises may stop between switching autocast off and on again.
            torch.set_autocast_enabled(request.device.type, True)


def _is_followed(call: Call, plan: Plan, x: Tensor) -> bool:
    """True if autograd, a compiler or other people's code sees the cache, which must then be plain tensors."""
    if plan.uses_autograd or plan.compiled or call.is_traced:
        return True
    return not is_eager(x) or call.survey.opaque is not None


def _tape_key(call: Call, plan: Plan, chunk: Chunk, inputs: list[Tensor]) -> Hashable:
    """Whatever changes the torch calls of a chunk, apart from its cache and the state of the modules."""
    request = call.request
    return (
        request.selection.backend,
        select.environment(request.device),
        request.settings,
        request.clamp,
        request.crops,
        call.wanted_pixels,
        plan.tiles,
        plan.keeps_weights,
        chunk.flush_lookahead,
        tuple(call.conditions),
        tuple([(tensor.shape, tensor.stride(), tensor.dtype, tensor.device) for tensor in inputs]),
    )


def _step(call: Call, plan: Plan, chunk: Chunk, x: Tensor, cache: Cache | None) -> Result:
    if plan.bands is not None:
        return _step_in_recorded_bands(call, plan.bands, chunk, x, cache)
    if plan.compiled:
        # A slice keeps the clip's strides, so a new clip length would recompile.
        x = x.clone(memory_format=torch.contiguous_format)
        _mark_axes(call, {"": x, **(cache or {})})
    return call.step(x, cache, chunk, compiled=plan.compiled, tiles=plan.tiles)


def _mark_axes(call: Call, tensors: dict[str, Tensor]) -> None:
    """Tells the compiler that channels and frames are fixed, except the frames of a cache entry that grows."""
    for key, tensor in tensors.items():
        if key.endswith(call.request.timing.growing_entries):
            torch_private.mark_axis_dynamic(tensor, 2)
        else:
            torch_private.mark_axes_static(tensor, list(range(1, tensor.ndim - 2)))


def _step_in_recorded_bands(call: Call, bands: Bands, chunk: Chunk, x: Tensor, cache: Cache | None) -> Result:
    """For a pass with gradients that wraps, or whose whole tensors would be too large to index."""
    graph = BandGraph(call, bands, chunk._replace(last=cache is None), x, cache=dict(cache or {}), owns_cache=False)
    y, write = None, None
    if graph.result is not None:
        y = torch.empty(graph.result.shape, dtype=graph.result.dtype, device=x.device)
        write = functools.partial(write_at, y)
    next_cache = graph.run(write)
    return y, None if cache is None else next_cache
