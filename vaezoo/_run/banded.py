"""The banded route: each chunk is recorded as a graph, and run a few rows at a time."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._bands.borders import Borders
from .._bands.graph import Graph, LazyMap, Tap, gather, rowwise
from .._bands.progress import Output
from .._bands.schedule import Schedule
from .._cache import Cache
from .._chunking import Chunk
from .._kernels.tensors import empty_channels_last, to_channels_last
from .counting import Shapes, peak_over_chunks, shapes_of
from .output import OutputBuffer
from .ranks import borders_of
from .request import Request

Write = Callable[[Tensor, int], None]


class Bands(NamedTuple):
    """How finely a pass is cut. Every choice gives the same values."""

    samples: int
    span: int
    """Latent frames per chunk, where the model leaves that free."""
    band_bytes: int
    weight_limit: float
    splits_hooked_layers: bool = False


def run(request: Request, bands: Bands, x: Tensor, cache: Cache | None) -> tuple[Tensor, Cache | None]:
    """The result is None if it has no frames."""
    chunks, wanted = request.chunks(bands.span), cache is not None and not request.ends
    buffer: Any = None
    kept: Cache = {}
    for sample in range(0, len(x), bands.samples):
        some, kept, frame = request.of_samples(sample, sample + bands.samples), dict(cache or {}), 0
        for chunk in chunks:
            recording = Recording(
                some, bands, chunk, some.take(x[sample : sample + bands.samples], chunk), kept, wanted
            )
            write = None
            if (y := recording.result) is not None:
                # Allocated before the work, so that an output too large for its device fails at once.
                buffer = buffer or OutputBuffer.for_pieces(request, y.shape, y.dtype, request.output_frames)
                write = functools.partial(buffer.write, sample=sample, frame=frame)
                frame += y.shape[2] if y.ndim == 5 else 0
            kept = recording.run(write)
    return buffer and buffer.tensor, kept if wanted else None


def run_chunk(
    request: Request, bands: Bands, x: Tensor, cache: Cache | None, drained: int | None
) -> tuple[Any, Cache | None]:
    """`x` as one chunk. This is a step, as the whole route takes one."""
    chunk = Chunk(0, x.shape[2], first=True, last=True, drained=drained)
    recording = Recording(request, bands, chunk, x, dict(cache or {}), cache is not None)
    y = recording.result
    buffer: Any = y and OutputBuffer(torch.empty(y.shape, dtype=y.dtype, device=request.device))
    kept = recording.run(buffer and buffer.write)
    return buffer and buffer.tensor, None if cache is None else kept


def stream(request: Request, bands: Bands, x: Tensor) -> Iterator[Tensor]:
    """Each chunk's output as soon as it is done."""
    cache, left = dict[str, Any](), request.output_frames
    for chunk in request.chunks(bands.span):
        recording = Recording(request, bands, chunk, request.take(x, chunk), cache, False)
        y = recording.result
        buffer: Any = y and OutputBuffer.for_pieces(request, y.shape, y.dtype, min(left, y.shape[2]))
        cache = recording.run(buffer and buffer.write)
        if y and buffer:
            left -= buffer.tensor.shape[2] if y.ndim == 5 else 0
            yield buffer.tensor


def peak(request: Request, bands: Bands, cache: Cache | None, limit: float = math.inf) -> int:
    """The most bytes that `run` holds on any rank. Raises `OverLimit` past `limit`."""
    own, samples = borders_of(request), min(bands.samples, request.shape[0])
    chunks, wanted = request.chunks(bands.span), cache is not None and not request.ends
    every = [Borders(own.latent_rows, None, rank, own.world) for rank in range(own.world)]
    kinds = {(len(b.share(b.latent_rows)), b.rank == 0, b.rank == b.world - 1): b for b in every}

    def count(borders: Borders, chunk: Chunk, shapes: Shapes, limit: float) -> tuple[Shapes, int]:
        x, *entries = (
            torch.empty(s, dtype=request.dtype, device="meta")
            for s in (request.chunk_shape(chunk, samples), *shapes.values())
        )
        return Recording(request, bands, chunk, x, dict(zip(shapes, entries)), wanted, borders).count(limit)

    def share_of(shape: tuple[int, ...], borders: Borders) -> tuple[int, ...]:
        rows = shape[-2] * len(borders.share(own.latent_rows)) // len(own.share(own.latent_rows))
        return *shape[:-2], rows, shape[-1]

    return max(
        peak_over_chunks(
            request,
            chunks,
            samples,
            {key: share_of(shape, borders) for key, shape in shapes_of(cache).items()},
            functools.partial(count, borders),
            limit,
        )
        for borders in kinds.values()
    )


class Recording:
    """The graph of one chunk, which can be run or counted once. It empties `cache`, so that entries can be freed early.

    With `dry_borders`, it is for counting the share of that rank.
    """

    def __init__(
        self,
        request: Request,
        bands: Bands,
        chunk: Chunk,
        x: Tensor,
        cache: Cache,
        cache_wanted: bool,
        dry_borders: Borders | None = None,
    ) -> None:
        wrap, backend, dry = request.options.wrap, request.selection.backend, dry_borders is not None
        self._borders = borders = dry_borders or borders_of(request)
        self._band_bytes, self._contiguous_cache = bands.band_bytes, cache_wanted or not backend.channels_last
        self._graph = graph = Graph(request.device, backend, dry, bands.weight_limit)
        graph.wrap_rows, graph.wrap_columns = wrap in ("height", "both"), wrap in ("width", "both")
        graph.splits_hooked_layers = bands.splits_hooked_layers

        keeps, share = cache_wanted or not chunk.last, len(borders.share(borders.latent_rows))
        old = {
            key: LazyMap(
                graph, (*e.shape[:-2], e.shape[-2] * borders.latent_rows // share, e.shape[-1]), e.dtype, tensor=e
            )
            for key, e in cache.items()
        }
        # After the first chunk the entries are this loop's own, and each row is read before it is replaced.
        private = not chunk.first and not torch.is_grad_enabled()

        def enter(band: Tensor) -> Tensor:
            band = band.to(request.device, request.dtype)
            return to_channels_last(band) if backend.channels_last else band

        source = LazyMap(graph, tuple(x.shape), x.dtype, tensor=x)
        entered = rowwise(enter, source, shape=x.shape, dtype=request.dtype, copies=1)
        y, new = request.step(entered, cache=old if keeps or old else None, **request.keywords(chunk, dry))
        self.result: LazyMap | None = y
        self._taps: dict[str, Tap] = new if keeps and new else {}
        self._reused = {
            key: cache[key]
            for key, entry in self._taps.items()
            if private and key in old and (old[key].shape, old[key].dtype) == (entry.shape, entry.source.dtype)
        }
        self._disposable = [entry for key, entry in old.items() if private and key not in self._reused]
        cache.clear()

    def run(self, write: Write | None) -> Cache:
        """`write(band, row)` takes the result. Returns the next cache."""
        schedule, entries, gathered = self._schedule(write, math.inf)
        schedule.run()
        if gathered and write:
            write(schedule.values[gathered[0]], 0)
        return {key: entries[key] for key in self._taps}

    def count(self, limit: float) -> tuple[Shapes, int]:
        """The shapes of the next cache, and the peak."""
        resident = sum(entry.nbytes for entry in self._reused.values())
        schedule = self._schedule(lambda band, row: None, limit - resident)[0]
        schedule.run()
        return {key: self._own_shape(entry) for key, entry in self._taps.items()}, schedule.peak + resident

    def _own_shape(self, entry: Tap) -> tuple[int, ...]:
        return *entry.shape[:-2], len(self._borders.share(entry.shape[-2])), entry.shape[-1]

    def _schedule(self, write: Write | None, limit: float) -> tuple[Schedule, Cache, list[Any]]:
        entries, outputs, y = dict(self._reused), [], self.result
        for key, tap in self._taps.items():
            size = math.prod(self._own_shape(tap)) * tap.source.dtype.itemsize * (key not in entries)
            lone_frame = tap.source.shape[2] == 1  # Its history is made up, in a copy.
            write_entry = functools.partial(self._write_entry, entries, key, tap)
            outputs.append(Output(tap.source, write_entry, size, 3 * lone_frame))
        gathered: list[Any] = [gather(y)] if y and self._borders.world > 1 else []
        outputs += [Output(y, write)] if y and write and not gathered else []
        disposable, self._disposable = self._disposable, []
        schedule = Schedule(
            self._graph, outputs, gathered, self._band_bytes, self._borders, disposable=disposable, limit=limit
        )  # type: ignore[arg-type]
        return schedule, entries, gathered

    def _write_entry(self, entries: Cache, key: str, tap: Tap, band: Tensor, row: int) -> None:
        if key not in entries:
            shape = self._own_shape(tap)
            entries[key] = (
                band.new_empty(shape) if self._contiguous_cache else empty_channels_last(shape, band.dtype, band.device)
            )
        OutputBuffer(entries[key]).write(tap.select(band), row - self._borders.share(tap.shape[-2]).start)
