"""How far a map has been computed, and which of its rows are still held."""

import bisect
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from .graph import LazyMap, Reduction

Reader = tuple[LazyMap, int]
"""A node, and which of its inputs is meant."""


@dataclass
class Output:
    """`write(band, first row)` is called on each band of `source`. The first call allocates `size` bytes."""

    source: LazyMap
    write: Callable[[Tensor, int], None]
    size: int = 0
    copies: float = 0
    """The workspace of `write`, in copies of a band."""


@dataclass(eq=False)
class Progress:
    own: range
    """The rows that this device computes."""
    done: int
    held_from: int
    row_bytes: int
    """What dropping a row frees: nothing for the caller's tensors."""
    stops: list[int] = field(default_factory=list)
    """Where each band ends, the dropped ones included."""
    bands: deque[Tensor] = field(default_factory=deque)
    """The tensors of the bands that end after `held_from`. A dry run has none."""
    step: int = 1
    """The rows of a usual band."""
    multiple: int = 1
    """Every band but the last ends at a multiple of this, plus `offset`."""
    offset: int = 0
    cursors: dict[Reader, float] = field(default_factory=dict)
    """For each reader, the first row that it still needs."""
    followers: list[LazyMap] = field(default_factory=list)
    """Readers that shrink this map. They keep pace with the others, so that their result waits instead of the map."""
    halo: dict[int, Any] = field(default_factory=dict)
    """Rows of the node's first input that came from another device or from the opposite edge, by their number."""
    kernel: Any = None
    workspaces: dict[tuple[Any, ...], float] = field(default_factory=dict)
    outputs: list[Output] = field(default_factory=list)
    reductions: list[Reduction] = field(default_factory=list)

    def stop_after(self, rows: int) -> int:
        """Where the next band ends, if it is to have about that many rows."""
        if self.done < self.offset:
            return min(self.own.stop, self.offset)
        beyond_offset = self.done + rows - self.offset
        return min(self.own.stop, self.offset + -(-beyond_offset // self.multiple) * self.multiple)

    def touched(self, start: int, stop: int) -> range:
        """The positions in `stops` of the bands with rows from `start` to `stop`."""
        return range(bisect.bisect_right(self.stops, start), bisect.bisect_left(self.stops, stop) + 1)

    def start_of(self, position: int) -> int:
        return max(self.held_from, self.stops[position - 1]) if position else self.held_from

    def is_whole_band(self, position: int, start: int, stop: int) -> bool:
        """True if those rows are all of the band at `position`, and that band is no part of the caller's tensor."""
        return self.row_bytes > 0 and self.stops[position] == stop and self.start_of(position) == start

    def pieces(self, start: int, stop: int) -> list[Tensor]:
        """Views of those rows, one for each band that they lie in."""
        dropped, pieces = len(self.stops) - len(self.bands), []
        for position in self.touched(start, stop):
            first, band = self.start_of(position), self.bands[position - dropped]
            whole = start <= first and stop >= self.stops[position]
            pieces.append(band if whole else band[..., max(start - first, 0) : stop - first, :])
        return pieces

    def drop_before(self, row: float) -> int:
        """Drop the bands that end at or before `row`. Returns the bytes that this frees."""
        finished = bisect.bisect_right(self.stops, row)
        while self.bands and len(self.bands) > len(self.stops) - finished:
            self.bands.popleft()
        before, self.held_from = self.held_from, self.start_of(finished)
        return (self.held_from - before) * self.row_bytes
