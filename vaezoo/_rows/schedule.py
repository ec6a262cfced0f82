"""Runs a graph band by band, keeping each row only until its last reader is done with it.

A node computes the rows that are asked of it, so a chain of local layers holds a few rows each and nothing is
computed twice. A summary, or a halo from another device or edge, forces its input to be finished first. The same
code counts every byte, and a dry run does only that: this is the memory estimate.
"""

import math
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from .borders import Borders
from .graph import Graph, Reach, Rows, Summary, Window, join


class OverLimit(Exception):
    """A dry run passed its limit."""


@dataclass
class Output:
    """`write(band, first row)` is called on each band of `source`. The first call allocates `size` bytes."""

    source: Rows
    write: Callable[[Tensor, int], None]
    size: int = 0
    copies: float = 0


@dataclass
class _Band:
    start: int
    stop: int
    tensor: Any
    """None in a dry run."""
    size: int
    """Bytes that dropping it frees."""


@dataclass
class _State:
    own: range
    done: int
    step: int = 1
    bands: deque[_Band] = field(default_factory=deque)
    cursors: dict[tuple[Rows, int], float] = field(default_factory=dict)
    """For each reader, the first row that it still needs."""
    followers: list[Rows] = field(default_factory=list)
    """Readers that shrink this map. They keep pace with the others, so that their result waits instead of it."""
    halos: list[_Band] = field(default_factory=list)
    kernel: Any = None
    outputs: list[Output] = field(default_factory=list)
    summaries: list[Summary] = field(default_factory=list)


class Schedule:
    """One run of `graph` for the sake of `outputs` and `wanted`, in bands of about `band` bytes."""

    def __init__(
        self,
        graph: Graph,
        outputs: Sequence[Output],
        wanted: Sequence[Summary],
        band: int,
        borders: Borders,
        *,
        owned: Sequence[Rows] = (),
        dry: bool = False,
        limit: float = math.inf,
    ) -> None:
        self.borders, self.dry, self.limit = borders, dry, limit
        self.live = self.peak = 0
        self.values: dict[Summary, Any] = {}
        self._nodes = _needed(graph, [*(output.source for output in outputs), *wanted])
        self._states: dict[Rows, _State] = {}
        self._parts: dict[Summary, list[Any]] = {}
        self._sizes: dict[Summary, int] = {}
        self._shared: set[Hashable] = set()
        self._readers: dict[Summary, int] = dict.fromkeys(wanted, 1)
        for node in self._nodes:
            if isinstance(node, Summary):
                self._states[node.source].summaries.append(node)
                self._parts[node], self._sizes[node] = [], 0
            else:
                self._states[node] = self._start(node, band, node in owned)
        for output in outputs:
            self._states[output.source].outputs.append(output)
        graph.nodes.clear()  # Nodes point back at the graph: without the cycle, tensors are freed at once.

    def run(self) -> None:
        # Every rank meets its exchanges in this one order.
        for node in self._nodes:
            if isinstance(node, Summary):
                self._summarize(node)
            elif node.op is not None:
                if self.borders.exchanges:
                    self._fetch_halos(node)
                # A chain of layers holds all its prepared weights at once, so a heavy one is cheaper to finish.
                if 4 * node.op.held >= len(self._states[node].own) * node.row_bytes:
                    self._advance(node, math.inf)
        for node in reversed(self._states):
            self._advance(node, math.inf)

    def _start(self, node: Rows, band: int, owned: bool) -> _State:
        own = self.borders.share(node.shape[-2])
        state = _State(own, own.start)
        if node.op is None:
            tensor, node.tensor = node.tensor, None
            assert tensor is not None
            # The input comes whole, and a cache with this device's rows only.
            held = own if tensor.shape[-2] != node.shape[-2] else range(node.shape[-2])
            size = len(held) * node.row_bytes if owned else 0
            state.bands.append(_Band(held.start, held.stop, None if self.dry else tensor, size))
            state.done = own.stop
            self._change(size)
            return state
        widest = max([node.row_bytes, *(x.row_bytes * reach.down / reach.up for x, reach in node.inputs)])
        rows = min(max(band, node.op.appetite), 8 * band) / widest
        state.step = max(node.op.tile, 2 ** int(math.log2(max(rows, 1))))
        for index, (x, _) in enumerate(node.inputs):
            self._states[x].cursors[node, index] = -math.inf
        if [reach for _, reach in node.inputs] == [Reach()] and not node.summaries and 2 * node.row_bytes <= widest:
            self._states[node.inputs[0][0]].followers.append(node)
        for summary in node.summaries:
            self._readers[summary] = self._readers.get(summary, 0) + 1
        return state

    def _advance(self, node: Rows, row: float) -> None:
        state = self._states[node]
        row = int(min(row, state.own.stop))
        while state.done < row:
            assert node.op is not None
            rows = row - state.done
            if rows >= 2 * state.step or (node.op.tile and rows < state.step):
                rows = state.step
            multiple = max([1, node.op.tile, *(reach.up for _, reach in node.inputs)])
            stop = min(state.own.stop, -(-(state.done + rows) // multiple) * multiple)
            for x, reach in node.inputs:
                self._advance(x, reach.rows(state.done, stop)[1])
            self._compute(node, state, stop)
            for index, (x, _) in enumerate(node.inputs):
                source = self._states[x]
                for follower in source.followers if node not in source.followers else ():
                    self._advance(follower, source.cursors[node, index])

    def _compute(self, node: Rows, state: _State, stop: int) -> None:
        op, start = node.op, state.done
        assert op is not None
        if start == state.own.start:
            self._change(op.held)
            state.kernel = None if self.dry else op.open()
        usual = stop - start == state.step and len(state.own) >= 4 * state.step
        window, tensors = Window(start, stop, usual=usual), []
        if usual and op.shares is not None:
            name, size = op.shares(window)
            self._change(0 if name in self._shared else size)
            self._shared.add(name)
        before = self.live
        for index, (x, reach) in enumerate(node.inputs):
            low, high = reach.rows(start, stop)
            bands = sorted([*self._states[x].bands, *state.halos], key=lambda band: band.start)
            bands = [band for band in bands if band.start < high and band.stop > low]
            first, last = max(low, bands[0].start), min(high, bands[-1].stop)
            tensors.append(None if self.dry else (_pieces if op.pieces else _cut)(bands, first, last))
            if len(bands) > 1 and not op.pieces:
                self._change((last - first) * x.row_bytes)
            if index == 0:
                dense = len(bands) > 1 or bands[0].size == (last - first) * x.row_bytes
                window = Window(start, stop, first - low, high - last, dense, usual)
        size = (stop - start) * node.row_bytes
        self._touch(size + op.scratch(window))
        result = None if self.dry else state.kernel(window, *tensors, *(self.values[s] for s in node.summaries))
        tensors, bands = [], []
        self.live = before + size
        state.done = stop
        finished = stop == state.own.stop
        for index, (x, reach) in enumerate(node.inputs):
            self._states[x].cursors[node, index] = math.inf if finished else reach.rows(stop, stop)[0]
            self._release(x)
        if finished:
            self._close(node, state, op.held)
        state.bands.append(_Band(start, stop, result, size))
        self._emit(state, state.bands[-1])
        del result
        self._release(node)

    def _close(self, node: Rows, state: _State, held: int) -> None:
        self._change(-held - sum(halo.size for halo in state.halos))
        state.kernel, state.halos = None, []
        for summary in node.summaries:
            self._readers[summary] -= 1
            if not self._readers[summary]:
                del self.values[summary]
                self._change(-self._sizes[summary])

    def _emit(self, state: _State, band: _Band) -> None:
        """Hand a new band to those who take it while it is still in the processor's cache."""
        for output in state.outputs:
            if band.start == state.own.start:
                self._change(output.size)
            self._touch(output.copies * band.size)
            if not self.dry:
                output.write(band.tensor, band.start)
        for summary in state.summaries:
            size = band.size if summary.size is None else summary.size
            self._sizes[summary] += size
            self._change(size)
            self._touch(summary.copies * band.size - (size if summary.size is None else 0))
            self._parts[summary].append(None if self.dry else summary.part(band.tensor))

    def _release(self, node: Rows) -> None:
        state = self._states[node]
        needed = min(state.cursors.values(), default=math.inf)
        while state.bands and state.bands[0].stop <= needed:
            self._change(-state.bands.popleft().size)
        if node.op is not None and state.bands and (band := state.bands[0]).start < needed:
            size = (band.stop - int(needed)) * node.row_bytes
            if 2 * size <= band.size:  # A view of the last rows would hold the whole band alive.
                self._touch(size)
                self._change(size - band.size)
                tensor = None if self.dry else _cut([band], int(needed), band.stop).clone()
                state.bands[0] = _Band(int(needed), band.stop, tensor, size)

    def _summarize(self, summary: Summary) -> None:
        source, borders = summary.source, self.borders
        self._advance(source, math.inf)
        parts, height = self._parts.pop(summary), source.shape[-2]
        size = height * source.row_bytes if summary.size is None else summary.size
        if borders.world > 1:
            largest = max(len(borders.share(height, rank)) for rank in range(borders.world)) * source.row_bytes
            self._touch(size + (2 * borders.world + 1) * (summary.size or largest))
        self._touch(size if summary.size is None else self._sizes[summary] + 4 * size)
        self._change(size - self._sizes[summary])
        self._touch(size)
        self._sizes[summary] = size
        self.values[summary] = None
        if self.dry:
            return
        parts = [summary.merge(parts)]
        if borders.world > 1:
            heights = [len(borders.share(height, rank)) for rank in range(borders.world)]
            parts = [summary.merge(borders.all_gather(parts[0], heights if summary.size is None else None))]
        self.values[summary] = summary.finish(parts.pop())

    def _fetch_halos(self, node: Rows) -> None:
        x, reach = node.inputs[0] if node.inputs else (node, Reach())
        depth, height, borders = max(reach.above, reach.below), x.shape[-2], self.borders
        if not depth:
            return
        self._advance(x, math.inf)
        source = self._states[x]
        before, after = borders.outside(height, reach.above, reach.below)
        self._touch(2 * depth * (2 * borders.world + 2) * x.row_bytes)
        found: dict[int, Tensor] = {}
        if not self.dry:
            edges = [_cut(source.bands, row, row + 1) for row in borders.edge_rows(height, depth)]
            found = borders.exchange(join(edges, -2), height, depth)
        for start, rows in ((source.own.start - len(before), before), (source.own.stop, after)):
            for offset, row in enumerate(rows, start):
                halo = _Band(offset, offset + 1, None if self.dry else found[row].clone(), x.row_bytes)
                self._states[node].halos.append(halo)
                self._change(halo.size)

    def _change(self, size: int) -> None:
        self.live += size

    def _touch(self, size: float) -> None:
        """Note that `size` more bytes are alive for a moment."""
        self.peak = max(self.peak, self.live + math.ceil(size))
        if self.peak > self.limit:
            raise OverLimit


def _pieces(bands: Sequence[_Band], start: int, stop: int) -> list[Tensor]:
    touched = [band for band in bands if band.start < stop and band.stop > start]
    return [band.tensor[..., max(start - band.start, 0) : stop - band.start, :] for band in touched]


def _cut(bands: Sequence[_Band], start: int, stop: int) -> Tensor:
    return join(_pieces(bands, start, stop), -2)


def _needed(graph: Graph, targets: Sequence[Rows | Summary]) -> list[Rows | Summary]:
    needed = set(targets)
    for node in reversed(graph.nodes):
        if node in needed:
            needed.update(
                [node.source] if isinstance(node, Summary) else [*(x for x, _ in node.inputs), *node.summaries]
            )
    return [node for node in graph.nodes if node in needed]
