"""Keeps in the host's memory what bands do not bound: a clip's cache, and whole maps that wait for a reduction.

Both are written and read in the order of their rows. So parking only changes the graph: a parked map gets an output
that downloads each band, and its later readers get a node that uploads the rows they ask for.
"""

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .._kernels.cpu.pages import in_huge_pages
from .._kernels.tensors import empty_channels_last
from .._kernels.transfers import Transfers, staging_bytes
from .graph import Graph, LazyMap, Operation, Reduction, Window
from .progress import Output, Progress

LARGEST_SLOT = 32 << 20
"""Bytes. Larger slots would take memory from the bands, and pin more of the host's."""
FEW_PARTS = 1 << 20
"""Bytes. A reduction whose parts take no more, or no more than a band, keeps them as they are."""
Node = LazyMap | Reduction
Rounds = dict[Node, int]
"""For each node, how many reductions are finished before it is computed."""


class HostUse(NamedTuple):
    """What a pass asks of the host, in bytes."""

    peak: int = 0
    moved: int = 0
    """To the host and back, together."""
    sizes: frozenset[int] = frozenset()
    """Those of the maps and cache entries that it parks."""


class Parking:
    """What one graph has on the host. The graph must run inside `transferring`."""

    def __init__(self, graph: Graph, band_bytes: int) -> None:
        self._graph = graph
        self._band_bytes = band_bytes
        self._transfers: Transfers | None = None
        self._moved = 0
        self._sizes: set[int] = set()
        self._widest_row = 0
        self._host_bands = _HostBands(most_bytes=0)

    @property
    def device_bytes(self) -> int:
        return staging_bytes(self._slot_bytes)

    def host_use(self, cache_bytes: int) -> HostUse:
        """`cache_bytes` are those of the cache entries that the pass holds on the host."""
        peak = cache_bytes + self._host_bands.most_bytes + staging_bytes(self._slot_bytes)
        return HostUse(peak, self._moved, frozenset(self._sizes))

    @contextlib.contextmanager
    def transferring(self) -> Iterator[None]:
        if not self._moved:
            yield
            return
        try:
            with Transfers(self._graph.device, self._slot_bytes) as self._transfers:
                yield
        finally:
            self._transfers = None
            self._host_bands.free_spare_ones()

    def fetched(self, entry: Tensor) -> LazyMap:
        """A cache entry that lies on the host, as a map."""
        return self._uploading(entry.shape, entry.dtype, lambda start, stop: [entry[..., start:stop, :]])

    def note_copy(self, shape: Sequence[int], dtype: torch.dtype) -> None:
        """A whole map of that shape will pass to or from the host."""
        size = math.prod(shape) * dtype.itemsize
        self._moved += size
        self._sizes.add(size)
        self._widest_row = max(self._widest_row, size // shape[-2])

    def download(self, band: Tensor, destination: Tensor) -> None:
        assert self._transfers is not None
        self._transfers.download(band, destination)

    def park_waiting_maps(self, nodes: Sequence[Node], larger_than: float) -> list[Output]:
        """Rewrites the graph, of which only `nodes` are needed. Gives the outputs that download the parked maps."""
        rounds = _rounds(nodes)
        outputs = []
        waiting_bytes = [0] * (max(rounds.values(), default=0) + 1)
        for source, readers_by_round in _later_readers(rounds).items():
            if source.operation is None or source.nbytes <= larger_than:
                continue
            stored = Progress(range(source.shape[-2]), done=0, held_from=0, row_bytes=source.row_bytes)
            outputs.append(Output(source, functools.partial(self._store, stored)))
            self.note_copy(source.shape, source.dtype)
            last_round = max(readers_by_round)
            for number, readers in readers_by_round.items():
                rows = functools.partial(self._stored_rows, stored, is_last_use=number == last_round)
                upload = self._uploading(source.shape, source.dtype, rows)
                self._graph.parked_sources[upload] = source
                rounds[upload] = number
                for reader in readers:
                    reader.inputs = tuple((upload if x is source else x, field) for x, field in reader.inputs)
            for number in range(rounds[source], last_round):
                waiting_bytes[number] += source.nbytes
        for node in nodes:
            if isinstance(node, Reduction) and node.part_share * node.source.nbytes > max(self._band_bytes, FEW_PARTS):
                node.merge_each_part()
        # Within a round, the maps that it reads for the last time shrink as those that it writes grow.
        self._host_bands = _HostBands(most_bytes=max(waiting_bytes))
        self._graph.nodes[:] = sorted(rounds, key=lambda node: (rounds[node], node not in self._graph.parked_sources))
        return outputs

    @property
    def _slot_bytes(self) -> int:
        usual = min(self._band_bytes // 2, max(self._sizes, default=0))
        return min(max(usual, self._widest_row), LARGEST_SLOT)

    def _store(self, stored: Progress, band: Tensor, row: int) -> None:
        stored.bands.append(self._host_bands.new_like(band))
        stored.stops.append(row + band.shape[-2])
        self.download(band, stored.bands[-1])

    def _stored_rows(self, stored: Progress, start: int, stop: int, is_last_use: bool) -> list[Tensor]:
        """The caller uploads them before anything else is stored, so their memory can be given back already."""
        pieces = stored.pieces(start, stop)
        if is_last_use:
            first_bands = list(itertools.islice(stored.bands, len(pieces)))
            count_before = len(stored.bands)
            stored.drop_before(stop)
            for band in first_bands[: count_before - len(stored.bands)]:
                self._host_bands.give_back(band)
        return pieces

    def _uploading(self, shape: Sequence[int], dtype: torch.dtype, rows: Callable[[int, int], list[Tensor]]) -> LazyMap:
        """A map whose values come from the host, where `rows(start, stop)` gives them in consecutive pieces."""
        device, channels_last = self._graph.device, self._graph.backend.channels_last

        def upload(window: Window) -> Tensor:
            assert self._transfers is not None
            band_shape = (*shape[:-2], window.stop - window.start, shape[-1])
            if channels_last:
                band = empty_channels_last(band_shape, dtype, device)
            else:
                band = torch.empty(band_shape, dtype=dtype, device=device)
            pieces = rows(window.start, window.stop)
            for piece, place in zip(pieces, band.split([piece.shape[-2] for piece in pieces], -2)):
                self._transfers.upload(piece, place)
            return band

        self.note_copy(shape, dtype)
        return LazyMap(self._graph, tuple(shape), dtype, Operation(lambda: upload, lambda _: 0))


class _HostBands:
    """Reuses the memory of bands that have been read, since filling fresh pages takes several times as long."""

    def __init__(self, most_bytes: int) -> None:
        self.most_bytes = most_bytes
        """Spare bands are freed, so that they and those in use stay within this."""
        self._allocated = 0
        self._spare: dict[tuple[int, torch.dtype], list[Tensor]] = {}

    def new_like(self, band: Tensor) -> Tensor:
        strides = torch.empty_like(band, device="meta").stride()
        if spare := self._spare.get((band.numel(), band.dtype)):
            return spare.pop().as_strided(band.shape, strides)
        self._allocated += band.nbytes
        for spare in self._spare.values():
            while spare and self._allocated > self.most_bytes:
                self._allocated -= spare.pop().nbytes
        return in_huge_pages(torch.empty_strided(band.shape, strides, dtype=band.dtype, device="cpu"))

    def give_back(self, band: Tensor) -> None:
        self._spare.setdefault((band.numel(), band.dtype), []).append(band)

    def free_spare_ones(self) -> None:
        self._spare.clear()


def _rounds(nodes: Sequence[Node]) -> Rounds:
    """In the order of `nodes`. A round computes what its reduction needs, and the followers of what that reads."""
    maps = [node for node in nodes if isinstance(node, LazyMap)]
    reductions = [node for node in nodes if isinstance(node, Reduction)]
    followers: dict[LazyMap, list[LazyMap]] = {}
    for node in maps:
        if node.shrinks_its_input:
            followers.setdefault(node.inputs[0][0], []).append(node)
    found: Rounds = {}
    for number, reduction in enumerate(reductions):
        found[reduction] = number
        waiting = [reduction.source]
        while waiting:
            node = waiting.pop()
            if node not in found:
                found[node] = number
                waiting += [other for x, _ in node.inputs for other in (x, *followers.get(x, ()))]
    return {node: found.get(node, len(reductions)) for node in nodes}


def _later_readers(rounds: Rounds) -> dict[LazyMap, dict[int, list[LazyMap]]]:
    """For each map that has to wait: by round, the readers that come in later rounds than its own."""
    found: dict[LazyMap, dict[int, list[LazyMap]]] = {}
    for reader, number in rounds.items():
        for source, _ in reader.inputs if isinstance(reader, LazyMap) else ():
            if rounds[source] < number:
                found.setdefault(source, {}).setdefault(number, []).append(reader)  # type: ignore[arg-type]
    return found
