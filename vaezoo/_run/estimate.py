"""The peak memory of a route without gradients, counted on a graph. `backward_estimate.py` counts both passes."""

import copy
import functools
import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from .._bands.borders import Borders
from .._bands.byte_counter import ByteCounter
from .._bands.graph import LazyMap, rowwise
from .._chunking import Chunk
from .._kernels.select import environment
from .._kernels.tensors import autocast_dtype
from .._ops import scope
from .._ops.carry import Reusable
from .._shapes import Shape
from . import execute
from .layers import layers_of
from .model import Call
from .ranks import borders_of
from .request import Request, Route

T = TypeVar("T")
Shapes = dict[str, Shape]
"""Those of a cache's entries."""
MARGIN, SMALL_TENSORS = 1.03, 16 << 10
"""For what a count leaves out: scales for each channel, index tables, and the odd bytes of each allocation."""


class ChunkCost(NamedTuple):
    """The peak of one chunk in bands, and what it takes to count that chunk again."""

    peak: int
    borders: Borders
    chunk: Chunk
    cache: Shapes


def forward(call: Call, route: Route, limit: float = math.inf) -> int:
    """The most bytes that the route holds without gradients. A count of bands raises `OverLimit` past `limit`."""
    if route.bands is None:
        return _counted(call, route, "whole", lambda dry: _whole(dry, route))
    return with_margin(_heaviest_chunk(call, route, limit).peak)


def of_heaviest_chunk(call: Call, route: Route, thickest: Route) -> int:
    """A lower bound of `forward`: the peak in the chunk that is heaviest in `thickest`, which has the same chunks."""
    heaviest = _heaviest_chunk(call, thickest, math.inf)
    if route == thickest or len(call.request.chunks(route.span)) == 1:
        return forward(call, route)

    def count(dry: Call) -> ChunkCost:
        return _in_bands(dry, route, math.inf, heaviest.borders, heaviest.chunk, heaviest.cache)[1]

    return with_margin(_counted(call, route, ("like", thickest.bands), count).peak)


def held_cache(call: Call, route: Route) -> int:
    """The bytes of the cache that a banded route holds in its heaviest chunk. The first chunk's is the caller's."""
    heaviest = _heaviest_chunk(call, route, math.inf)
    if heaviest.chunk.first:
        return 0
    return sum(map(math.prod, heaviest.cache.values())) * call.request.dtype.itemsize


def _heaviest_chunk(call: Call, route: Route, limit: float) -> ChunkCost:
    return _counted(call, route, "banded", lambda dry: _banded(dry, route, limit))


def _counted(call: Call, route: Route, kind: Hashable, count: Callable[[Call], T]) -> T:
    """`count` of the call's dry form, without gradients. The answer is kept for each `kind` of count."""
    request = replace(for_counting(call.request, route), gradients="none")
    question = kind, request, route.span, route.bands, route.tiles, route.keeps_weights, environment(request.device)

    def answer() -> T:
        # What a changed block does cannot be recorded, so it is counted as the block that it replaces.
        counted = stand_in(call, stock=True) if call.layers.survey.opaque else call
        with torch.no_grad(), scope.entered(scope.Scope()):
            return count(counted._replace(request=request, conditions={}))

    return call.layers.survey.remembered(question, answer)


def _whole(call: Call, route: Route) -> int:
    request, chunks = call.request, call.request.chunks(route.span)
    prepared = [0]

    def count(chunk: Chunk, shapes: Shapes) -> tuple[Shapes, int]:
        counter, own = ByteCounter(request.device, request.selection.backend), not chunk.first
        given = torch.empty(0, device="meta")  # Marks a map that is the caller's, and is not counted.
        old: Any = {
            key: LazyMap(counter, shape, request.dtype, tensor=None if own else given) for key, shape in shapes.items()
        }
        old = (
            {key: Reusable(entry, request.returns_cache or not chunk.last) for key, entry in old.items()}
            if own
            else old
        )
        x = LazyMap(counter, request.chunk_shape(chunk, request.shape[0]), request.dtype, tensor=given)
        has_cache = request.cache is not None or len(chunks) > 1
        y, new = call.step(rowwise(torch.clone, x, shape=x.shape), old if has_cache else None, chunk, tiles=route.tiles)
        prepared.append(counter.prepared)
        converted = 5 * math.prod(y.shape) if y and request.options.output_dtype else 0
        peak = max(counter.peak, counter.live + converted) + counter.resident + _padding(request, chunk)
        return {key: tuple(entry.shape) for key, entry in (new or {}).items()}, peak

    peak = max(over_chunks(request, chunks, dict(request.cache or ()), count))
    return with_margin(peak + max(prepared) * route.keeps_weights)


def _banded(call: Call, route: Route, limit: float) -> ChunkCost:
    """The heaviest chunk, on the rank that needs the most."""
    request, own = call.request, borders_of(call.request)
    every = [Borders(own.latent_rows, None, rank, own.world) for rank in range(own.world)]
    kinds = {(len(b.share(b.latent_rows)), b.rank == 0, b.rank == b.world - 1): b for b in every}

    def share_of(shape: Shape, borders: Borders) -> Shape:
        rows = shape[-2] * len(borders.share(own.latent_rows)) // len(own.share(own.latent_rows))
        return *shape[:-2], rows, shape[-1]

    costs = list[ChunkCost]()
    for borders in kinds.values():
        cache = {key: share_of(shape, borders) for key, shape in request.cache or ()}
        count = functools.partial(_in_bands, call, route, limit, borders)
        costs += over_chunks(request, request.chunks(route.span), cache, count)
    return max(costs, key=lambda cost: cost.peak)


def _in_bands(
    call: Call, route: Route, limit: float, borders: Borders, chunk: Chunk, cache: Shapes
) -> tuple[Shapes, ChunkCost]:
    """The next cache, and the cost of one chunk."""
    request, padding = call.request, _padding(call.request, chunk)
    assert route.bands is not None
    x = blank(request.chunk_shape(chunk, request.shape[0]), request)
    entries = {key: blank(shape, request) for key, shape in cache.items()}
    recording = execute.Recording(call, route.bands, chunk, x, entries, not chunk.first, borders)
    following, peak = recording.count((limit - SMALL_TENSORS + 1) / MARGIN - padding)
    return following, ChunkCost(peak + padding, borders, chunk, cache)


def over_chunks(
    request: Request, chunks: Sequence[Chunk], shapes: Shapes, count: Callable[[Chunk, Shapes], tuple[Shapes, T]]
) -> list[T]:
    """A count for each chunk. `count(chunk, cache)` gives the next cache and the count of one."""
    regular, settling = sum(chunk.frames > 0 for chunk in chunks), request.timing.settling(request.direction)
    settled = next((i for i, chunk in enumerate(chunks) if chunk.start > settling), regular)
    # Once the cache has settled, each chunk costs what the one before it did, plus the same growth of the cache.
    skipped = range(settled + 1, regular - 2 if request.timing.grows else regular - 1)
    counts, before = list[T](), shapes
    for i, chunk in enumerate(chunks):
        if i not in skipped:
            before, (shapes, found) = shapes, count(chunk, shapes)
            counts.append(found)
        elif i == skipped.start and request.timing.grows:
            growth = {key: (shape[2] - before[key][2]) * len(skipped) for key, shape in shapes.items()}
            shapes = {key: (*shape[:2], shape[2] + growth[key], *shape[3:]) for key, shape in shapes.items()}
    if skipped:  # With a cache that grows, the chunk after the skipped ones bounds them.
        counts[skipped.start : skipped.start] = [counts[skipped.start - (not request.timing.grows)]] * len(skipped)
    return counts


def stand_in(call: Call, stock: bool) -> Call:
    """The call on the meta device, without hooks. With `stock`, on the model that its config describes."""
    request, model = call.request, call.model
    if stock:
        with torch.device("meta"):
            model = request.arch.build().to(request.dtype).train(model.training)
        model.requires_grad_(any(tensor.requires_grad for tensor in call.layers.tensors))
    else:
        model = _on_meta(model, request.dtype if autocast_dtype(request.device) else None)
    conditions = {
        name: blank(value.shape, request).to(value.dtype)[: request.shape[0]] for name, value in call.conditions.items()
    }
    if not conditions and request.direction == "decode":
        conditions = model._conditions("decode", blank(request.shape, request), {})
    roots = {name: getattr(model, name) for name in call.layers.roots if getattr(model, name, None) is not None}
    return Call(
        model, request, conditions, layers_of(roots)._replace(survey=replace(call.layers.survey, slow_layers={}))
    )


def _on_meta(module: Any, dtype: torch.dtype | None) -> Any:
    def twin_of(tensor: Tensor) -> Tensor:
        wanted = dtype if tensor.is_floating_point() else None
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=wanted or tensor.dtype, device="meta")

    twin = object.__new__(type(module))
    own = {
        name: value for name, value in vars(module).items() if name not in ("forward", "_hf_hook", "_diffusers_hook")
    }
    vars(twin).update(own | {name: copy.copy(value) for name, value in vars(nn.Module()).items() if "hook" in name})
    twin._parameters = {
        name: p if p is None else nn.Parameter(twin_of(p), p.requires_grad) for name, p in module._parameters.items()
    }
    twin._buffers = {name: value if value is None else twin_of(value) for name, value in module._buffers.items()}
    twin._modules = {
        name: child if child is None else _on_meta(child, dtype) for name, child in module._modules.items()
    }
    return twin


def blank(shape: Sequence[int], request: Request) -> Tensor:
    return torch.empty(shape, dtype=request.dtype, device="meta")


def for_counting(request: Request, route: Route) -> Request:
    """The request of one group of samples, without what changes no count, so that equal counts are shared."""
    request = request.of_samples(min(route.samples or request.shape[0], request.shape[0]))
    return replace(request, options=request.options._replace(max_memory=None), most_held=math.inf, streams=False)


def _padding(request: Request, chunk: Chunk) -> int:
    return 2 * math.prod(request.chunk_shape(chunk, request.shape[0])) * request.dtype.itemsize * request.pads(chunk)


def with_margin(size: int, margin: float = MARGIN) -> int:
    return int(size * margin) + SMALL_TENSORS
