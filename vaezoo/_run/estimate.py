"""The peak memory of a plan without gradients, counted on a graph. `backward_estimate.py` counts both passes."""

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import NamedTuple, TypeVar, cast

import torch

from .._bands.borders import Borders
from .._bands.byte_counter import ByteCounter
from .._bands.graph import LazyMap, rowwise
from .._bands.parking import HostUse
from .._cache import Cache
from .._chunking import Chunk
from .._kernels.select import environment
from .._ops import scope
from .._ops.carry import Reusable
from .._shapes import Shape
from .banded import BandGraph
from .call import Call
from .ranks import borders_of
from .request import Bands, Plan, Request
from .stand_in import blank, stand_in

T = TypeVar("T")
CacheShapes = dict[str, Shape]
MARGIN = 1.03
SMALL_TENSORS = 16 << 10
"""With `MARGIN`, for what a count leaves out: scales for each channel, index tables, and odd bytes."""
CONVERSION_BYTES = 5
"""For each value of an output that is converted to the caller's dtype: a copy in float32, and the result."""


class _BandedCost(NamedTuple):
    """The peak of one chunk in bands, and what it takes to count that chunk again."""

    peak: int
    rank: Borders
    chunk: Chunk
    cache: CacheShapes
    host: HostUse


class _WholeCost(NamedTuple):
    peak: int
    prepared_weights: int
    """The bytes of all the weights that the chunk lays out."""


def forward(call: Call, plan: Plan, limit: float = math.inf) -> int:
    """The most bytes that the plan holds without gradients. A count of bands raises `OverLimit` past `limit`."""
    if plan.bands is None:
        return _counted(call, plan, "whole", lambda dry: _peak_on_whole_tensors(dry, plan))
    return with_margin(_heaviest_chunk(call, plan, limit).peak)


def of_heaviest_chunk(call: Call, plan: Plan, thickest: Plan) -> int:
    """A lower bound of `forward`: the peak in the chunk that is heaviest in `thickest`, which has the same chunks."""
    heaviest = _heaviest_chunk(call, thickest, math.inf)
    if plan == thickest or len(call.request.chunks(plan.span)) == 1:
        return forward(call, plan)

    def count(dry: Call) -> _BandedCost:
        return _count_in_bands(dry, plan, heaviest.chunk, heaviest.cache, rank=heaviest.rank, limit=math.inf)[1]

    return with_margin(_counted(call, plan, ("like", thickest.bands), count).peak)


def of_host(call: Call, plan: Plan) -> HostUse:
    """What a plan without gradients holds in the host's memory, beside its input and its output, and what it moves."""
    request = call.request
    if not plan.parks and not request.parked_entries:
        return HostUse()
    if plan.bands is None:
        return HostUse(moved=request.parked_cache_bytes)
    uses = [cost.host for cost in _banded_costs(call, plan, math.inf)]
    groups = math.ceil(request.batch / (plan.samples or request.batch))
    return HostUse(
        peak=with_margin(max(use.peak for use in uses)),
        moved=groups * sum(use.moved for use in uses),
        sizes=frozenset().union(*(use.sizes for use in uses)),
    )


def held_cache(call: Call, plan: Plan) -> int:
    """The bytes of the cache that a banded plan surely holds on the device. The first chunk's is the caller's."""
    heaviest = _heaviest_chunk(call, plan, math.inf)
    if heaviest.chunk.first or plan.parks:
        return 0
    return elements_of(heaviest.cache) * call.request.dtype.itemsize


def over_chunks(
    request: Request,
    chunks: Sequence[Chunk],
    cache: CacheShapes,
    count: Callable[[Chunk, CacheShapes], tuple[CacheShapes, T]],
) -> list[T]:
    """A count for each chunk. `count(chunk, cache)` gives the next cache and the count of one chunk."""
    skipped = _repeating_chunks(request, chunks)
    counts: list[T] = []
    previous_cache = cache
    for number, chunk in enumerate(chunks):
        if number not in skipped:
            previous_cache = cache
            cache, found = count(chunk, cache)
            counts.append(found)
        elif number == skipped.start and request.timing.grows:
            cache = _grown(previous_cache, cache, times=len(skipped))
    if skipped:
        # With a cache that grows, the chunk after the skipped ones bounds them.
        like = counts[skipped.start] if request.timing.grows else counts[skipped.start - 1]
        counts[skipped.start : skipped.start] = [like] * len(skipped)
    return counts


def for_counting(request: Request, plan: Plan) -> Request:
    """The request of one group of samples, without what changes no count, so that equal counts are shared."""
    samples = min(plan.samples or request.batch, request.batch)
    options = request.options._replace(max_memory=None, saved_activation_limit=math.inf)
    if plan.bands is None and not request.arch.tiled:  # Bands and tiles depend on where a region lies.
        request = request.at_the_corner()
    return replace(request.of_samples(samples), options=options, streams=False)


def with_margin(size: int, margin: float = MARGIN) -> int:
    return int(size * margin) + SMALL_TENSORS


def elements_of(cache: CacheShapes) -> int:
    return sum(map(math.prod, cache.values()))


def shapes_of(cache: Cache | None) -> CacheShapes:
    return {key: tuple(entry.shape) for key, entry in (cache or {}).items()}


def has_cache(request: Request, plan: Plan) -> bool:
    return request.cache is not None or len(request.chunks(plan.span)) > 1


def _repeating_chunks(request: Request, chunks: Sequence[Chunk]) -> range:
    """Once the cache has settled, each chunk costs what the one before it did, plus the same growth of the cache."""
    with_frames = sum(chunk.frames > 0 for chunk in chunks)
    settling = request.timing.settling(request.direction)
    first_settled = next((number for number, chunk in enumerate(chunks) if chunk.start > settling), with_frames)
    counted_at_the_end = 2 if request.timing.grows else 1
    return range(first_settled + 1, with_frames - counted_at_the_end)


def _grown(before: CacheShapes, after: CacheShapes, times: int) -> CacheShapes:
    """`after`, once each entry has gained `times` more what it has gained since `before`."""
    frames = {key: shape[2] + (shape[2] - before[key][2]) * times for key, shape in after.items()}
    return {key: (*shape[:2], frames[key], *shape[3:]) for key, shape in after.items()}


def _counted(call: Call, plan: Plan, kind: Hashable, count: Callable[[Call], T]) -> T:
    """`count` of the call's dry form, without gradients. The answer is kept for each `kind` of count."""
    request = replace(for_counting(call.request, plan), gradients="none")
    key = kind, request, plan.span, plan.bands, plan.tiles, plan.keeps_weights, environment(request.device)

    def compute() -> T:
        # What a changed block does cannot be recorded, so it is counted as the block that it replaces.
        counted = call if call.survey.opaque is None else stand_in(call, stock=True)
        with torch.no_grad(), scope.entered(scope.Scope()):
            return count(counted._replace(request=request, conditions={}))

    return call.survey.cached(key, compute)


def _peak_on_whole_tensors(call: Call, plan: Plan) -> int:
    request = call.request
    count = functools.partial(_count_on_whole_tensors, call, plan)
    costs = over_chunks(request, request.chunks(plan.span), dict(request.cache or ()), count)
    peak = max(cost.peak for cost in costs)
    if plan.keeps_weights:
        peak += max(cost.prepared_weights for cost in costs)
    return with_margin(peak)


def _count_on_whole_tensors(call: Call, plan: Plan, chunk: Chunk, cache: CacheShapes) -> tuple[CacheShapes, _WholeCost]:
    request = call.request
    counter = ByteCounter(request.device, request.selection.backend)
    callers = torch.empty(0, device="meta")  # A map with a tensor is the caller's, and is not counted.
    has_successor = request.returns_cache or not chunk.last
    entries: Cache = {}
    # A cache that lies on the host is copied to the device, and that copy is the step's own.
    is_the_callers = not request.owns_cache_before(chunk) and not request.parked_entries
    for key, shape in cache.items():
        if is_the_callers:
            entries[key] = LazyMap(counter, shape, request.dtype, tensor=callers)
        else:
            entries[key] = Reusable(LazyMap(counter, shape, request.dtype), has_successor)
    x = LazyMap(counter, request.chunk_shape(chunk), request.dtype, tensor=callers)
    y, next_cache = call.step(
        cast(LazyMap, rowwise(torch.clone, x, shape=x.shape)),
        entries if has_cache(request, plan) else None,
        chunk,
        tiles=plan.tiles,
    )
    at_the_end = counter.live
    if y is not None and request.options.output_dtype is not None:
        at_the_end += CONVERSION_BYTES * math.prod(y.shape)
    peak = max(counter.peak, at_the_end) + counter.resident + _input_bytes(request, chunk)
    return shapes_of(next_cache), _WholeCost(peak, counter.prepared)


def _heaviest_chunk(call: Call, plan: Plan, limit: float) -> _BandedCost:
    return max(_banded_costs(call, plan, limit), key=lambda cost: cost.peak)


def _banded_costs(call: Call, plan: Plan, limit: float) -> list[_BandedCost]:
    """One for each chunk of each kind of rank."""
    return _counted(call, plan, "banded", lambda dry: _count_all_ranks(dry, plan, limit))


def _count_all_ranks(call: Call, plan: Plan, limit: float) -> list[_BandedCost]:
    request = call.request
    own = borders_of(request)
    costs: list[_BandedCost] = []
    for rank in _one_rank_of_each_kind(own):
        cache = {
            key: (*shape[:-2], shape[-2] * _latent_rows_of(rank) // _latent_rows_of(own), shape[-1])
            for key, shape in request.cache or ()
        }
        count = functools.partial(_count_in_bands, call, plan, rank=rank, limit=limit)
        costs += over_chunks(request, request.chunks(plan.span), cache, count)
    return costs


def _one_rank_of_each_kind(own: Borders) -> list[Borders]:
    """Ranks need the same memory if they have as many rows, and the same edges of the picture."""
    ranks = [Borders(own.latent_rows, None, rank, own.world) for rank in range(own.world)]
    return list({(_latent_rows_of(one), one.rank == 0, one.rank == own.world - 1): one for one in ranks}.values())


def _latent_rows_of(rank: Borders) -> int:
    return len(rank.share(rank.latent_rows))


def _count_in_bands(
    call: Call, plan: Plan, chunk: Chunk, cache: CacheShapes, *, rank: Borders, limit: float
) -> tuple[CacheShapes, _BandedCost]:
    request = call.request
    assert plan.bands is not None
    beside = _input_bytes(request, chunk)
    x = blank(request.chunk_shape(chunk), request)
    entries = {key: _blank_entry(request, plan.bands, chunk, key, shape) for key, shape in cache.items()}
    owns_cache = request.owns_cache_before(chunk)
    graph = BandGraph(call, plan.bands, chunk, x, cache=entries, owns_cache=owns_cache, counted_rank=rank)
    limit_without_margin = (limit - SMALL_TENSORS + 1) / MARGIN
    count = graph.count(limit_without_margin - beside)
    return count.next_cache, _BandedCost(count.peak + beside, rank, chunk, cache, count.host)


def _blank_entry(request: Request, bands: Bands, chunk: Chunk, key: str, shape: Shape) -> torch.Tensor:
    """Stands for an entry of the cache before `chunk`, and takes no memory. One that is parked is a CPU tensor."""
    entry = blank(shape, request)
    is_parked = key in request.parked_entries if chunk.first else bands.parks_entry(request, entry.nbytes)
    return torch.empty((), dtype=entry.dtype, device="cpu").expand(shape) if is_parked else entry


def _input_bytes(request: Request, chunk: Chunk) -> int:
    """Of the inputs that are not the caller's: the noise, and the copies that padding makes, axis by axis."""
    copies = 2 if request.pads(chunk) else 0
    return request.noise_bytes + copies * math.prod(request.chunk_shape(chunk)) * request.dtype.itemsize
