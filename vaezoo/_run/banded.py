"""One chunk in bands of rows: the network is recorded as a graph, which the scheduler in `_bands/` runs or counts."""

import functools
import math
from typing import NamedTuple, cast

from torch import Tensor

from .._bands.borders import Borders
from .._bands.graph import Graph, LazyMap, Reduction, Tap, gather, rowwise
from .._bands.progress import Output as BandOutput
from .._bands.schedule import Schedule
from .._cache import Cache
from .._chunking import Chunk
from .._kernels.tensors import empty_channels_last, to_channels_last, write_at
from .._progress import Report
from .._shapes import Shape
from .call import Call
from .output import Write
from .ranks import borders_of
from .request import Bands

LONE_FRAME_COPIES = 3
"""The workspace of writing a cache entry from a single frame, whose history is made up in a copy."""


class BandCount(NamedTuple):
    next_cache: dict[str, Shape]
    peak: int


class BandGraph:
    """The graph of one chunk, which can be run or counted once.

    Args:
        cache: Is emptied, so that each entry can be freed after its last reader.
        owns_cache: Nobody else holds the entries, so the next ones may be written over them.
        counted_rank: The graph is only for counting, and is of that rank's share of the rows.
    """

    def __init__(
        self,
        call: Call,
        bands: Bands,
        chunk: Chunk,
        x: Tensor,
        *,
        cache: Cache,
        owns_cache: bool,
        counted_rank: Borders | None = None,
    ) -> None:
        self._request = call.request
        self._bands = bands
        self._borders = counted_rank or borders_of(call.request)
        self._graph = self._new_graph(is_dry=counted_rank is not None)
        if counted_rank is not None:
            call = call._replace(conditions={})

        keeps_cache = self._request.returns_cache or not chunk.last
        old_entries = {key: self._lazy_entry(entry) for key, entry in cache.items()}
        y, new_entries = call.step(self._lazy_input(x), old_entries if keeps_cache or old_entries else None, chunk)
        self.result = y
        """The chunk's output, or None if that has no frames."""
        self._taps: dict[str, Tap] = new_entries if keeps_cache and new_entries else {}
        self._next_cache: Cache = {}
        self._disposable: list[LazyMap] = []
        if owns_cache:
            self._take_over(old_entries)
        cache.clear()

    def run(self, write: Write | None, report: Report | None = None) -> Cache:
        """Hands each band of the result to `write`, and returns the next cache."""
        schedule, gathered = self._schedule(write, math.inf)
        schedule.run(report)
        if gathered is not None and write is not None:
            write(schedule.values[gathered], 0)
        return {key: self._next_cache.pop(key) for key in self._taps}

    def count(self, limit: float) -> BandCount:
        """Raises `OverLimit` as soon as the peak passes `limit`."""
        resident = sum(entry.nbytes for entry in self._next_cache.values()) + self._graph.resident
        schedule, _ = self._schedule(lambda band, row: None, limit - resident)
        schedule.run()
        return BandCount({key: self._own_shape(tap) for key, tap in self._taps.items()}, schedule.peak + resident)

    def _new_graph(self, is_dry: bool) -> Graph:
        wrap = self._request.options.wrap
        return Graph(
            device=self._request.device,
            backend=self._request.selection.backend,
            dry=is_dry,
            weight_limit=self._bands.weight_limit,
            wrap_rows=wrap in ("height", "both"),
            wrap_columns=wrap in ("width", "both"),
            splits_hooked_layers=self._bands.splits_hooked_layers,
            cuts_hooked_layers_input=self._bands.cuts_hooked_layers_input,
        )

    def _lazy_entry(self, entry: Tensor) -> LazyMap:
        """A cache entry holds only this rank's rows, but its map has those of all ranks."""
        latent_rows = self._borders.latent_rows
        rows = entry.shape[-2] * latent_rows // len(self._borders.share(latent_rows))
        return LazyMap(self._graph, (*entry.shape[:-2], rows, entry.shape[-1]), entry.dtype, tensor=entry)

    def _lazy_input(self, x: Tensor) -> LazyMap:
        device, dtype = self._request.device, self._request.dtype
        channels_last = self._graph.backend.channels_last

        def moved(band: Tensor) -> Tensor:
            band = band.to(device, dtype)
            return to_channels_last(band) if channels_last else band

        given = LazyMap(self._graph, tuple(x.shape), x.dtype, tensor=x)
        return cast(LazyMap, rowwise(moved, given, shape=x.shape, dtype=dtype, copies=1))

    def _take_over(self, old_entries: dict[str, LazyMap]) -> None:
        """An old entry becomes the next one if that has its size, as each row is read before it is replaced."""
        for key, old in old_entries.items():
            tap = self._taps.get(key)
            if tap is not None and (old.shape, old.dtype) == (tap.shape, tap.source.dtype):
                self._next_cache[key] = old.tensor
            else:
                self._disposable.append(old)

    def _own_shape(self, tap: Tap) -> Shape:
        return *tap.shape[:-2], len(self._borders.share(tap.shape[-2])), tap.shape[-1]

    def _schedule(self, write: Write | None, limit: float) -> tuple[Schedule, Reduction | None]:
        """The schedule and, if ranks share the rows, the reduction that gathers the result from all of them."""
        outputs = [self._entry_output(key, tap) for key, tap in self._taps.items()]
        gathered: Reduction | None = None
        if self.result is not None and self._borders.world > 1:
            gathered = cast(Reduction, gather(self.result))
        elif self.result is not None and write is not None:
            outputs.append(BandOutput(self.result, write))
        wanted = [] if gathered is None else [gathered]
        disposable, self._disposable = self._disposable, []
        band_bytes = self._bands.band_bytes
        schedule = Schedule(self._graph, outputs, wanted, band_bytes, self._borders, disposable=disposable, limit=limit)
        return schedule, gathered

    def _entry_output(self, key: str, tap: Tap) -> BandOutput:
        is_reused = key in self._next_cache
        new_bytes = 0 if is_reused else math.prod(self._own_shape(tap)) * tap.source.dtype.itemsize
        copies = LONE_FRAME_COPIES if tap.source.shape[2] == 1 else 0
        return BandOutput(tap.source, functools.partial(self._write_entry, key, tap), new_bytes, copies)

    def _write_entry(self, key: str, tap: Tap, band: Tensor, row: int) -> None:
        if key not in self._next_cache:
            self._next_cache[key] = self._new_entry(self._own_shape(tap), band)
        first_own_row = self._borders.share(tap.shape[-2]).start
        write_at(self._next_cache[key], tap.select(band), row - first_own_row)

    def _new_entry(self, shape: Shape, band: Tensor) -> Tensor:
        """A cache that the caller gets is contiguous."""
        if self._graph.backend.channels_last and not self._request.returns_cache:
            return empty_channels_last(shape, band.dtype, band.device)
        return band.new_empty(shape)
