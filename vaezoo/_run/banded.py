"""One chunk in bands of rows: the network is recorded as a graph, which the scheduler in `_bands/` runs or counts."""

import functools
import math
from typing import NamedTuple, cast

import torch
from torch import Tensor

from .._bands.borders import Borders
from .._bands.fusion import fuse
from .._bands.graph import Graph, LazyMap, Reduction, Tap, gather, rowwise
from .._bands.parking import HostUse, Parking
from .._bands.progress import Output as BandOutput
from .._bands.schedule import Schedule
from .._cache import Cache
from .._chunking import Chunk
from .._kernels.cpu.pages import in_huge_pages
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
    host: HostUse


class BandGraph:
    """The graph of one chunk, which can be run or counted once.

    Args:
        cache: Is emptied, so that each entry can be freed after its last reader. Entries may lie on the host.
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
        self._parking = Parking(self._graph, bands.band_bytes)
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
            self._take_over(cache, old_entries)
        self._host_cache_bytes = self._most_cache_bytes_on_host(cache, is_the_callers=chunk.first)
        cache.clear()

    def run(self, write: Write | None, report: Report | None = None) -> Cache:
        """Hands each band of the result to `write`, and returns the next cache."""
        schedule, gathered = self._schedule(write, math.inf)
        with self._parking.transferring():
            schedule.run(report)
        if gathered is not None and write is not None:
            write(schedule.values[gathered], 0)
        return {key: self._next_cache.pop(key) for key in self._taps}

    def count(self, limit: float) -> BandCount:
        """Raises `OverLimit` as soon as the peak passes `limit`."""
        reused = [entry for entry in self._next_cache.values() if not self._is_parked(entry)]
        schedule, _ = self._schedule(lambda band, row: None, limit)
        schedule.live += sum(entry.nbytes for entry in reused) + self._graph.resident + self._parking.device_bytes
        schedule.peak = schedule.live
        schedule.run()
        next_cache = {key: self._own_shape(tap) for key, tap in self._taps.items()}
        return BandCount(next_cache, schedule.peak, self._parking.host_use(self._host_cache_bytes))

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
        if self._is_parked(entry):
            return self._parking.fetched(entry)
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

    def _take_over(self, cache: Cache, old_entries: dict[str, LazyMap]) -> None:
        """An old entry becomes the next one of its size and place, as each row is read before it is replaced."""
        for key, old in old_entries.items():
            tap = self._taps.get(key)
            form = old.shape, old.dtype, self._is_parked(cache[key])
            if tap is not None and form == (tap.shape, tap.source.dtype, self._parks(tap)):
                self._next_cache[key] = cache[key]
            else:
                self._disposable.append(old)

    def _most_cache_bytes_on_host(self, cache: Cache, is_the_callers: bool) -> int:
        new = [tap for key, tap in self._taps.items() if self._parks(tap) and key not in self._next_cache]
        old = [] if is_the_callers else [entry for entry in cache.values() if self._is_parked(entry)]
        return sum(map(self._own_bytes, new)) + sum(entry.nbytes for entry in old)

    def _is_parked(self, entry: Tensor) -> bool:
        return entry.is_cpu and self._request.device.type != "cpu"

    def _parks(self, tap: Tap) -> bool:
        return self._bands.parks_entry(self._request, self._own_bytes(tap))

    def _own_bytes(self, tap: Tap) -> int:
        return math.prod(self._own_shape(tap)) * tap.source.dtype.itemsize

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
        sources = [output.source for output in outputs]
        if self._graph.backend.prefers_bands:
            fuse(self._graph.needed_for([*sources, *wanted]), sources)
        if self._bands.parks:
            outputs += self._parking.park_waiting_maps(self._graph.needed_for(sources), self._bands.parks_above)
        disposable, self._disposable = self._disposable, []
        band_bytes = self._bands.band_bytes
        schedule = Schedule(self._graph, outputs, wanted, band_bytes, self._borders, disposable=disposable, limit=limit)
        return schedule, gathered

    def _entry_output(self, key: str, tap: Tap) -> BandOutput:
        copies = LONE_FRAME_COPIES if tap.source.shape[2] == 1 else 0
        if self._parks(tap):
            self._parking.note_copy(tap.shape, tap.source.dtype)
            return BandOutput(tap.source, functools.partial(self._park_entry, key, tap), copies=copies)
        new_bytes = 0 if key in self._next_cache else self._own_bytes(tap)
        return BandOutput(tap.source, functools.partial(self._write_entry, key, tap), new_bytes, copies)

    def _write_entry(self, key: str, tap: Tap, band: Tensor, row: int) -> None:
        if key not in self._next_cache:
            self._next_cache[key] = self._new_entry(self._own_shape(tap), band.dtype, band.device)
        first_own_row = self._borders.share(tap.shape[-2]).start
        write_at(self._next_cache[key], tap.select(band), row - first_own_row)

    def _park_entry(self, key: str, tap: Tap, band: Tensor, row: int) -> None:
        if key not in self._next_cache:
            self._next_cache[key] = in_huge_pages(self._new_entry(tap.shape, band.dtype, torch.device("cpu")))
        self._parking.download(tap.select(band), self._next_cache[key].narrow(-2, row, band.shape[-2]))

    def _new_entry(self, shape: Shape, dtype: torch.dtype, device: torch.device) -> Tensor:
        """A cache that the caller gets is contiguous."""
        if self._graph.backend.channels_last and not self._request.returns_cache:
            return empty_channels_last(shape, dtype, device)
        return torch.empty(shape, dtype=dtype, device=device)
