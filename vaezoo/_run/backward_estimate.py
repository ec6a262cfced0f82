"""The peak memory of both passes, counted by running chunks forward and backward on the meta device."""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from .._bands.byte_counter import ByteCounter
from .._bands.graph import LazyMap
from .._chunking import Chunk
from .._kernels import counting
from .._kernels.select import environment
from .._kernels.tensors import autocast_dtype
from .._ops.ordinary import HOOKED
from . import backward, estimate, execute
from .call import Call
from .estimate import CacheShapes, elements_of
from .request import Plan
from .stand_in import blank, stand_in

MARGIN = 1.02
"""The count sees every tensor, and leaves out only the odd bytes."""


class StepCost(NamedTuple):
    """The cost of a backward pass that takes one chunk at a time, in bytes."""

    peak: int
    """The peak of going back through one chunk, with its cache and the gradients of both caches."""
    cache: int
    """The size of the largest cache."""
    least_recorded: int
    """A generous lower bound of `RecordedCost.recorded`, for chunks of any length."""


class RecordedCost(NamedTuple):
    """The cost of a pass in which autograd records all chunks, in bytes."""

    recorded: int
    """What autograd keeps until the backward pass."""
    peak: int


class _Outline(NamedTuple):
    """One kind of chunk, as a quick count without gradients sees it."""

    chunk: Chunk
    cache: CacheShapes
    next_cache: CacheShapes
    made_bytes: int
    """The bytes of all its activations together."""
    peak: int

    @property
    def sizes(self) -> tuple[int, ...]:
        """What the peak of its backward pass grows with. The last chunk has no gradient of a next cache beside it."""
        next_elements = 0 if self.chunk.last else elements_of(self.next_cache)
        return self.made_bytes, self.peak, elements_of(self.cache) + next_elements

    def outweighs(self, other: "_Outline") -> bool:
        """True if it is at least as large as `other` in every respect. Of two equal chunks, the earlier one counts."""
        mine, theirs = self.sizes, other.sizes
        if mine == theirs:
            return self.chunk < other.chunk
        return all(a >= b for a, b in zip(mine, theirs))


class _ChunkCost(NamedTuple):
    recorded: int
    peak: int


def of_step(call: Call, plan: Plan) -> StepCost:
    """Counting a chunk is slow, so this leaves out each one that another outweighs."""
    counter = _Counter(call, plan)
    outlines = counter.outlines()
    kinds = list({outline.chunk: outline for outline in outlines}.values())
    kinds = [kind for kind in kinds if not any(other.outweighs(kind) for other in kinds)]
    largest = max(kinds, key=lambda kind: kind.made_bytes)
    all_made_bytes = sum(outline.made_bytes for outline in outlines)
    cache_elements = max(elements_of(cache) for one in outlines for cache in (one.cache, one.next_cache))
    return StepCost(
        peak=estimate.with_margin(max(counter.cost(kind).peak for kind in kinds), MARGIN),
        cache=cache_elements * call.request.dtype.itemsize,
        least_recorded=counter.cost(largest).recorded * all_made_bytes // (2 * largest.made_bytes),
    )


def of_recording(call: Call, plan: Plan) -> RecordedCost:
    counter = _Counter(call, plan)
    request, outlines = counter.request, counter.outlines()
    recorded = peak = 0
    for cost in map(counter.cost, outlines):
        peak = max(peak, recorded + cost.peak)
        recorded += cost.recorded
    if len(outlines) > 1:
        # Autograd joins the chunks' outputs, and gives each chunk's input a gradient of the whole input's size.
        ends = math.prod(request.result_shape(request.output_frames)) + math.prod(request.shape)
        peak += ends * request.dtype.itemsize + counter.weight_bytes(trainable_only=True)
    return RecordedCost(estimate.with_margin(recorded, MARGIN), estimate.with_margin(peak, MARGIN))


class _Counter:
    """Counts the chunks of one plan, for an input that needs its gradient. The survey keeps each answer."""

    def __init__(self, call: Call, plan: Plan) -> None:
        request = estimate.for_counting(call.request, plan)
        options = request.options._replace(group=None, output_device=None)
        # `offload` moves only what a chunk is given, and a meta tensor cannot be moved.
        self.request = replace(request, options=options, gradients="needed", offload=False)
        self._real_call = call
        self._plan = plan
        self._survey = call.survey
        self._has_cache = estimate.has_cache(self.request, plan)
        self._key = self.request, plan.span, environment(request.device)
        self._stand_in: Call | None = None

    def outlines(self) -> list[_Outline]:
        """One for each chunk. Chunks of one kind share theirs."""

        def outline_all() -> list[_Outline]:
            chunks = self.request.chunks(self._plan.span)
            return estimate.over_chunks(self.request, chunks, dict(self.request.cache or ()), self._outline)

        return self._survey.cached(("outlines", self._key), outline_all)

    def cost(self, outline: _Outline) -> _ChunkCost:
        plan = self._plan
        # Bands form no block's input, so checkpointing blocks changes nothing there.
        checkpoints = "none" if plan.bands is not None and plan.checkpoints == "blocks" else plan.checkpoints
        key = "backward", self._key, plan.bands, checkpoints
        costs = self._survey.cached(key, dict[Chunk, _ChunkCost])
        if outline.chunk not in costs:
            costs[outline.chunk] = self._differentiated(outline)
        return costs[outline.chunk]

    def weight_bytes(self, trainable_only: bool) -> int:
        def count() -> int:
            with self._dry_call() as call:
                return sum(
                    tensor.nbytes for tensor in call.layers.tensors if tensor.requires_grad or not trainable_only
                )

        return self._survey.cached(("weights", self._key, trainable_only), count)

    @contextlib.contextmanager
    def _dry_call(self) -> Iterator[Call]:
        """The call on the meta device. The caller's hooks, such as a checkpoint's, see none of its saved tensors."""
        with torch.inference_mode(False), torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved):
            if self._stand_in is None:
                is_changed = any(reason != HOOKED for reason in self._survey.slow_layers.values())
                call = stand_in(self._real_call._replace(request=self.request), stock=is_changed)
                self._stand_in = call.with_request(device=torch.device("meta"))
            yield self._stand_in

    def _outline(self, chunk: Chunk, cache: CacheShapes) -> tuple[CacheShapes, _Outline]:
        with self._dry_call() as call, execute.running(call, self._plan._replace(gradients="none")):
            request = call.request
            counter = ByteCounter(request.device, request.selection.backend)
            x = LazyMap(counter, request.chunk_shape(chunk), request.dtype)
            entries = {key: LazyMap(counter, shape, request.dtype) for key, shape in cache.items()}
            call = call._replace(conditions={})
            _, next_entries = call.step(x, entries if self._has_cache else None, chunk, tiles=self._plan.tiles)
        next_cache = estimate.shapes_of(next_entries)
        return next_cache, _Outline(chunk, cache, next_cache, counter.made, counter.peak)

    def _differentiated(self, outline: _Outline) -> _ChunkCost:
        request, chunk = self.request, outline.chunk
        live_at_output: list[int] = []

        def blanks(shapes: CacheShapes) -> dict[str, Tensor]:
            return {key: blank(shape, request) for key, shape in shapes.items()}

        def output_grad(y: Tensor) -> Tensor:
            live_at_output.append(live.live)
            return torch.empty_like(y)

        with self._dry_call() as call:
            x = blank(request.chunk_shape(chunk), request).requires_grad_()
            call = call.with_request(given_shape=tuple(x.shape))
            leaves = [x, *(tensor for tensor in call.layers.tensors if tensor.requires_grad)]
            with counting.counted(request.device) as live:
                cache = blanks(outline.cache) if self._has_cache else None
                grads = blanks(outline.next_cache) if request.returns_cache or not chunk.last else {}
                given_bytes = live.live
                backward.differentiate(
                    call,
                    self._plan,
                    chunk._replace(start=0),
                    x,
                    cache=cache,
                    next_cache_grads=grads,
                    output_grad=output_grad,
                    leaves=leaves,
                )
        recorded = max(live_at_output, default=live.peak) - given_bytes
        peak = live.peak + x.nbytes + request.noise_bytes
        if self._survey.slow_layers:  # With a graph of other people's code, nothing is freed before the chunk is done.
            peak += recorded
        # Autocast keeps a copy of each weight for each chunk.
        copies = 2 * self.weight_bytes(trainable_only=False) if autocast_dtype(request.device) else 0
        return _ChunkCost(recorded + copies, peak + copies)
