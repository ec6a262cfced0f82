"""The one loop over samples and chunks: `scan` gives a whole result, and `scan_stream` each chunk's as it is done."""

from collections.abc import Hashable, Iterator

from torch import Tensor

from .. import _progress
from .._cache import Cache
from .._chunking import Chunk
from . import execute, ranks, rerun
from .call import Call
from .execute import Result
from .output import Output, frame_count
from .request import Plan
from .snapshot import snapshot_of
from .sweep import Sweep


def scan(call: Call, plan: Plan, x: Tensor, given_cache: Cache | None) -> Result:
    """The pass over `x`. With a cache it is a step, which gives the next cache if its stream goes on."""
    request = call.request
    chunks = request.chunks(plan.span)
    if given_cache is None and request.is_clip and not call.is_traced and plan.bands is None:
        chunks = ranks.in_lockstep(call, chunks)
    first_samples = [0] if plan.samples is None else list(range(0, request.batch, plan.samples))
    chunk_count = len(first_samples) * len(chunks)
    output = Output(call, request.output_frames, has_several_parts=chunk_count > 1)
    sweep = Sweep(call, plan, given_cache) if plan.gradients == "swept" else None
    loop = _Loop(call, plan, x, given_cache, chunk_count=chunk_count, sweep=sweep)
    try:
        for first in first_samples:
            output.begin_samples(first)
            samples_call, samples = _of_samples(call, x, first, plan.samples)
            loop.cache = _first_cache(call, plan, chunks, given_cache)
            for chunk in chunks:
                loop.run_chunk(samples_call, chunk, samples, output)
        next_cache = loop.finish()
        y = output.result(x)
        if sweep is not None:
            return sweep.attach(call, x, given_cache, y, next_cache)
        rerun.guard_checkpoints(call, plan, y)
        return y, next_cache
    finally:
        if sweep is not None:
            sweep.close()


def scan_stream(call: Call, plan: Plan, x: Tensor, given_cache: Cache | None, sweep: Sweep | None) -> Iterator[Result]:
    """Each chunk's output, with the cache after it. A stream may take several scans, so it brings its `sweep`."""
    chunks = call.request.chunks(plan.span)
    frames_left = call.request.output_frames
    loop = _Loop(call, plan, x, given_cache, chunk_count=len(chunks), sweep=sweep)
    loop.cache = _first_cache(call, plan, chunks, given_cache)
    for chunk in chunks:
        if not chunk.first and not call.is_traced:  # The caller may have changed the model since the last piece.
            call = call._replace(snapshot=snapshot_of(call.layers.roots))
        output = Output(call, frames_left, has_several_parts=False)
        loop.run_chunk(call, chunk, x, output)
        y = output.result(x)
        del output
        frames_left -= frame_count(y)
        if sweep is not None:
            y, _ = sweep.attach(call, x, None, y, None)
        yield y, loop.cache
        del y


class _Loop:
    """What one chunk hands to the next: the cache, the laid-out weights, and the count for `vaezoo.progress`."""

    def __init__(
        self, call: Call, plan: Plan, x: Tensor, given_cache: Cache | None, *, chunk_count: int, sweep: Sweep | None
    ) -> None:
        self.cache: Cache | None = None
        self._returns_cache = call.request.returns_cache
        self._plan = plan
        self._sweep = sweep
        self._chunk_count = chunk_count
        self._chunks_done = 0
        self._prepared_weights: dict[Hashable, object] = {}
        if sweep is None:
            self._witness = rerun.witness_of_checkpoints(call, plan)
        else:
            self._witness = sweep.begin_scan(call, plan, x, given_cache)

    def run_chunk(self, call: Call, chunk: Chunk, x: Tensor, output: Output) -> None:
        report = _progress.part(self._chunks_done, self._chunk_count)
        if report is not None:
            report(0)
        owns_cache = call.request.owns_cache_before(chunk)
        if self._sweep is not None and self._sweep.note_chunk(call, chunk, x, self.cache):
            owns_cache = False
        if call.is_traced:  # A tracer can follow none of the settings, and needs none.
            self._advance(call, chunk, x, output, owns_cache=owns_cache, report=report)
        else:
            with execute.running(call, self._plan, prepared_weights=self._prepared_weights, witness=self._witness):
                self._advance(call, chunk, x, output, owns_cache=owns_cache, report=report)
        if report is not None:
            report(1)
        self._chunks_done += 1

    def finish(self) -> Cache | None:
        """Frees what the chunks shared, and gives the cache if the caller wants it."""
        self._prepared_weights.clear()
        cache, self.cache = self.cache, None
        if cache is None or not self._returns_cache:
            return None
        for key in list(cache):  # One entry at a time, so that the cache is never there twice.
            cache[key] = cache[key].contiguous()
        return cache

    def _advance(
        self, call: Call, chunk: Chunk, x: Tensor, output: Output, *, owns_cache: bool, report: _progress.Report | None
    ) -> None:
        self.cache = execute.run_chunk(
            call, self._plan, chunk, x, cache=self.cache, owns_cache=owns_cache, output=output, report=report
        )


def _first_cache(call: Call, plan: Plan, chunks: list[Chunk], given_cache: Cache | None) -> Cache | None:
    """None if the pass can do without a cache."""
    if given_cache is not None:
        return given_cache
    # A compiled clip always has a cache, so that one graph serves the first chunk of every length of clip.
    is_compiled_clip = plan.compiled and call.request.is_clip and call.request.shape[2] > 1
    return {} if len(chunks) > 1 or is_compiled_clip else None


def _of_samples(call: Call, x: Tensor, first: int, count: int | None) -> tuple[Call, Tensor]:
    if count is None:
        return call, x
    return call.of_samples(first, count), x[first : first + count]
