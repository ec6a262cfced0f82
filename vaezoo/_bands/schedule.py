"""Runs a graph band by band, and keeps each row only until its last reader is done with it.

A node computes the rows that are asked of it, so a chain of local layers holds a few rows each, and nothing is
computed twice. A reduction, or a halo from another device or edge, forces its input to be finished first. The same
code counts every byte, and a dry run does only that: this is the memory estimate.
"""

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from torch import Tensor

from .._kernels.tensors import join
from .borders import Borders
from .graph import Graph, LazyMap, Reduction, Window
from .progress import Output, Progress
from .repetition import MIN_PERIODS, Repetition


class OverLimit(Exception):
    """A dry run passed its limit."""


class Schedule:
    """One run of `graph` for the sake of `outputs` and `wanted`, in bands of about `band_bytes`.

    `disposable` are given maps that nobody else holds, so that they are freed after their last reader.
    """

    def __init__(
        self,
        graph: Graph,
        outputs: Sequence[Output],
        wanted: Sequence[Reduction],
        band_bytes: int,
        borders: Borders,
        *,
        disposable: Sequence[LazyMap] = (),
        limit: float = math.inf,
    ) -> None:
        self.borders, self.dry, self.limit = borders, graph.dry, limit
        self.live = self.peak = 0
        self.values: dict[Reduction, Any] = {}
        self._nodes = graph.needed_for([*(output.source for output in outputs), *wanted])
        self._parked_sources = dict(graph.parked_sources)
        self._progress: dict[LazyMap, Progress] = {}
        self._parts: dict[Reduction, list[Any]] = {}
        self._reduced_bytes: dict[Reduction, int] = {}
        self._tables: set[Hashable] = set()
        self._readers: dict[Reduction, int] = dict.fromkeys(wanted, 1)
        for node in self._nodes:
            if isinstance(node, Reduction):
                self._progress[node.source].reductions.append(node)
                self._parts[node], self._reduced_bytes[node] = [], 0
            elif node.operation is None:
                self._progress[node] = self._given(node, node in disposable)
            else:
                self._progress[node] = self._planned(node, band_bytes)
        for output in outputs:
            self._progress[output.source].outputs.append(output)
        graph.nodes.clear()  # Nodes point back at the graph: without that cycle, tensors are freed at once.
        graph.parked_sources.clear()

    def run(self, report: Callable[[float], None] | None = None) -> None:
        """`report` is given the share of the work that is done, after each band."""
        self._report, self._written = report, 0
        self._total = (
            sum(len(state.own) * node.row_bytes for node, state in self._progress.items() if node.operation)
            if report
            else 0
        )
        # Every rank meets its exchanges in this one order.
        for node in self._nodes:
            if isinstance(node, Reduction):
                self._reduce(node)
            elif node in self._parked_sources:
                self._finish(self._parked_sources[node])
            elif node.operation is not None:
                if node.inputs and (self.borders.world > 1 or node.inputs[0][1].wraps):
                    self._fetch_halo(node)
                # A chain of layers holds all its prepared weights at once, so a heavy one is cheaper to finish.
                if 4 * node.operation.prepared_bytes >= len(self._progress[node].own) * node.row_bytes:
                    self._finish(node)
        for node in reversed(self._progress):
            self._finish(node)

    def _given(self, node: LazyMap, disposable: bool) -> Progress:
        own, tensor, node.tensor = self.borders.share(node.shape[-2]), node.tensor, None
        assert tensor is not None
        # The input comes whole, and a cache with this device's rows only.
        held = own if tensor.shape[-2] != node.shape[-2] else range(node.shape[-2])
        state = Progress(own, own.stop, held.start, node.row_bytes * disposable, [held.stop])
        state.bands.extend([] if self.dry else [tensor])
        self.live += len(held) * state.row_bytes
        return state

    def _planned(self, node: LazyMap, band_bytes: int) -> Progress:
        assert node.operation is not None
        own = self.borders.share(node.shape[-2])
        read_bytes = (x.row_bytes * field.down / field.up for x, field in node.inputs)
        widest = max(node.row_bytes, node.operation.inner_row_bytes, *read_bytes)
        rows = min(max(band_bytes, node.operation.min_band_bytes), 8 * band_bytes) / widest
        step = max(node.operation.tile_rows, 2 ** int(math.log2(max(rows, 1))))
        for index, (x, field) in enumerate(node.inputs):
            skipped_rows = -field.above  # Only the cut for a region skips any.
            self._progress[x].cursors[node, index] = skipped_rows if skipped_rows > 0 else -math.inf
        if node.shrinks_its_input:
            self._progress[node.inputs[0][0]].followers.append(node)
        for reduction in node.reductions:
            self._readers[reduction] = self._readers.get(reduction, 0) + 1
        multiple = max([1, node.operation.tile_rows, *(field.up for _, field in node.inputs)])
        offset = node.operation.lead % step
        return Progress(own, own.start, own.start, node.row_bytes, step=step, multiple=multiple, offset=offset)

    def _finish(self, node: LazyMap) -> None:
        state = self._progress[node]
        tall = self.dry and state.own.stop - state.done >= MIN_PERIODS * state.step
        self._advance(node, math.inf, Repetition(node, self._progress, self._reduced_bytes) if tall else None)

    def _advance(self, node: LazyMap, row: float, repetition: Repetition | None = None) -> None:
        """Compute `node` up to `row`, and before each band the rows of its inputs that the band reads."""
        state, operation = self._progress[node], node.operation
        row = min(row, state.own.stop)
        while state.done < row:
            assert operation is not None
            rows = int(row) - state.done
            if rows >= 2 * state.step or (operation.tile_rows and rows < state.step):
                rows = state.step
            stop = state.stop_after(rows)
            reads = [field.rows(state.done, stop) for _, field in node.inputs]
            for (x, _), (_, high) in zip(node.inputs, reads):
                if self._progress[x].done < high:
                    self._advance(x, high)
            self._compute(node, state, stop, reads)
            for index, (x, _) in enumerate(node.inputs):
                source = self._progress[x]
                if source.followers and node not in source.followers:
                    for follower in source.followers:
                        self._advance(follower, source.cursors[node, index])
            if repetition is not None:
                self.live = repetition.jump(self.live)

    def _compute(self, node: LazyMap, state: Progress, stop: int, reads: list[tuple[int, int]]) -> None:
        """The node's rows up to `stop`. `reads` are the rows that they need of each input."""
        operation, start = node.operation, state.done
        assert operation is not None
        if start == state.own.start:
            self.live += operation.prepared_bytes
            state.kernel = None if self.dry else operation.open()
        window, inputs, joined = self._read(node, state, stop, reads)
        size, key = (stop - start) * node.row_bytes, (stop - start, window[2:])
        if key not in state.workspaces:
            state.workspaces[key] = operation.workspace(window)
            tables = operation.tables(window) if window.repeats and operation.tables else None
            if tables is not None and tables[0] not in self._tables:
                self._tables.add(tables[0])
                self.live += tables[1]
        self._note_peak(joined + size + state.workspaces[key])
        result = None if self.dry else state.kernel(window, *inputs, *(self.values[r] for r in node.reductions))
        del inputs
        self.live += size
        state.done = stop
        state.stops.append(stop)
        finished = stop == state.own.stop
        for index, (x, field) in enumerate(node.inputs):
            self._progress[x].cursors[node, index] = math.inf if finished else field.rows(stop, stop)[0]
            self._release(x)
        if finished:
            self._close(node, state, operation.prepared_bytes)
        if state.outputs or state.reductions:
            self._emit(state, result, start, size)
        if result is not None:
            state.bands.append(result)
        del result
        self._release(node)
        if self._report is not None:
            self._written += size
            self._report(self._written / self._total)

    def _read(
        self, node: LazyMap, state: Progress, stop: int, reads: list[tuple[int, int]]
    ) -> tuple[Window, list[Any], int]:
        """The window and the inputs of the next band, and the bytes of the inputs that had to be joined."""
        assert node.operation is not None
        start, in_pieces = state.done, node.operation.takes_pieces
        repeats = stop - start == state.step and len(state.own) >= 4 * state.step
        window, inputs, joined = None, [], 0
        for (x, _), (low, high) in zip(node.inputs, reads):
            source, is_first = self._progress[x], window is None
            first, last = max(low, source.held_from), min(high, source.stops[-1])
            above, below = [], []
            if is_first and state.halo:
                above = [state.halo[row] for row in range(low, first) if row in state.halo]
                below = [state.halo[row] for row in range(last, high) if row in state.halo]
            bands, halo_rows = source.touched(first, last), len(above) + len(below)
            several = len(bands) + halo_rows > 1
            if several and not in_pieces:
                joined += (last - first + halo_rows) * x.row_bytes
            if not self.dry:
                pieces = [*above, *source.pieces(first, last), *below]
                inputs.append(pieces if in_pieces else join(pieces, -2))
            if is_first:
                dense = several or source.is_whole_band(bands[0], first, last)
                window = Window(start, stop, first - len(above) - low, high - last - len(below), dense, repeats)
        return window or Window(start, stop, repeats=repeats), inputs, joined

    def _close(self, node: LazyMap, state: Progress, prepared_bytes: int) -> None:
        self.live -= prepared_bytes + (len(state.halo) * node.inputs[0][0].row_bytes if state.halo else 0)
        state.kernel, state.halo = None, {}
        for reduction in node.reductions:
            self._readers[reduction] -= 1
            if not self._readers[reduction]:
                del self.values[reduction]
                self.live -= self._reduced_bytes[reduction]

    def _emit(self, state: Progress, band: Any, start: int, size: int) -> None:
        """Hand a new band to its outputs and reductions while it is still in the processor's cache."""
        for output in state.outputs:
            self.live += output.size * (start == state.own.start)
            self._note_peak(output.copies * size)
            if not self.dry:
                output.write(band, start)
        for reduction in state.reductions:
            gathers = reduction.part_bytes is None  # Such a part is the band itself, which is counted already.
            part = size if reduction.part_bytes is None else reduction.part_bytes + int(reduction.part_share * size)
            self._reduced_bytes[reduction] += part
            self.live += part
            self._note_peak(reduction.copies * size - part * gathers)
            if not self.dry:
                self._parts[reduction].append(reduction.part(band))

    def _release(self, node: LazyMap) -> None:
        state = self._progress[node]
        needed = min(state.cursors.values(), default=math.inf)
        if needed <= state.held_from:
            return
        self.live -= state.drop_before(needed)
        if node.operation is None or not state.held_from < needed < state.done:
            return
        start, stop = int(needed), state.stops[state.touched(int(needed), state.done).start]
        if 2 * (stop - start) <= stop - state.held_from:  # A view of the last rows would keep the whole band alive.
            self._note_peak((stop - start) * node.row_bytes)
            self.live -= (start - state.held_from) * node.row_bytes
            if not self.dry:
                state.bands[0] = state.pieces(start, stop)[0].clone()
            state.held_from = start

    def _reduce(self, reduction: Reduction) -> None:
        source, borders, gathers = reduction.source, self.borders, reduction.part_bytes is None
        self._finish(source)
        heights = [len(borders.share(source.shape[-2], rank)) for rank in range(borders.world)]
        size, parts_bytes = reduction.part_bytes or source.nbytes, self._reduced_bytes[reduction]
        if borders.world > 1:
            self._note_peak(size + (2 * borders.world + 1) * (reduction.part_bytes or max(heights) * source.row_bytes))
        self._note_peak(size if gathers else 3 * parts_bytes + 4 * size)
        self.live += size - parts_bytes
        self._note_peak(size)
        self._reduced_bytes[reduction], self.values[reduction] = size, None
        if self.dry:
            return
        merged = [reduction.merge(self._parts.pop(reduction))]
        if borders.world > 1:
            merged = [reduction.merge(borders.all_gather(merged.pop(), heights if gathers else None))]
        self.values[reduction] = reduction.finish(merged.pop())

    def _fetch_halo(self, node: LazyMap) -> None:
        x, field = node.inputs[0]
        depth, height, borders = max(field.above, field.below), x.shape[-2], self.borders
        if not depth:
            return
        self._finish(x)
        source, halo = self._progress[x], self._progress[node].halo
        before, after = borders.outside(height, field.above, field.below, field.wraps)
        self._note_peak(2 * depth * (2 * borders.world + 2) * x.row_bytes)
        found: dict[int, Tensor] = {}
        if not self.dry:
            edges = [source.pieces(row, row + 1)[0] for row in borders.edge_rows(height, depth)]
            found = borders.exchange(join(edges, -2), height, depth)
        for start, rows in ((source.own.start - len(before), before), (source.own.stop, after)):
            halo |= {place: None if self.dry else found[row].clone() for place, row in enumerate(rows, start)}
        self.live += len(halo) * x.row_bytes

    def _note_peak(self, extra: float) -> None:
        """Note that `extra` more bytes are alive for a moment."""
        if self.live + extra > self.peak:
            self.peak = self.live + math.ceil(extra)
            if self.peak > self.limit:
                raise OverLimit
