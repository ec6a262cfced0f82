"""Lets a dry run jump over the middle of a tall picture, where the schedule only repeats itself."""

import math
from collections.abc import Mapping

from .graph import LazyMap, Reduction
from .progress import Progress

MIN_PERIODS = 8
"""With fewer to go, counting them is as quick as finding out that they repeat."""


class Repetition:
    """Watches the maps that advance together with `target`, once in each period of their band heights.

    When two periods in a row have changed every count by the same amounts, so will the following ones. Memory then
    changes linearly, so its peak lies in the periods before or after the jump, and those are still counted.
    """

    def __init__(
        self, target: LazyMap, progress: Mapping[LazyMap, Progress], reduced_bytes: dict[Reduction, int]
    ) -> None:
        self._target, self._reduced_bytes = progress[target], reduced_bytes
        scales = _moving_with(target, progress)
        self._maps = [progress[node] for node in scales]
        self._reductions = [reduction for state in self._maps for reduction in state.reductions]
        longest = max(_tallest_band(node, progress[node]) / scale for node, scale in scales.items())
        self._period = math.ceil(longest / self._target.step) * self._target.step
        self._snapshots: list[list[float]] = []
        self._next = self._target.done + self._period

    def jump(self, live: int) -> int:
        """Call after each band of the target. Returns the live bytes, which a jump changes."""
        if (
            self._target.done < self._next
            or self._target.own.stop - self._target.done < MIN_PERIODS * self._period // 2
        ):
            return live
        self._next = self._target.done + self._period
        self._snapshots = [*self._snapshots[-2:], self._counts(live)]
        changes = [
            [0 if a == b else b - a for a, b in zip(*pair)] for pair in zip(self._snapshots, self._snapshots[1:])
        ]
        if len(changes) < 2 or changes[0] != changes[1]:
            return live
        rows = changes[0][: len(self._maps)]
        periods = int(min((state.own.stop - state.done) // n for state, n in zip(self._maps, rows) if n)) - 2
        periods = int(min(periods, self._periods_before_a_waiting_reader(changes[0])))
        if periods < 1:
            return live
        counts = [count + periods * change for count, change in zip(self._snapshots[-1], changes[0])]
        self._snapshots = []
        return self._restore(counts, [int(n) for n in rows], periods)

    def _periods_before_a_waiting_reader(self, changes: list[float]) -> float:
        """The cut for a region waits at its first row. The rows before that are dropped, and the later ones are not."""
        count, periods = len(self._maps), math.inf
        cursor_changes = iter(changes[2 * count :])
        for state, dropped in zip(self._maps, changes[count:]):
            for cursor, moved in zip(state.cursors.values(), cursor_changes):
                if dropped and not moved and cursor < math.inf:
                    periods = min(periods, (cursor - state.done) // dropped - 1)
        return periods

    def _counts(self, live: int) -> list[float]:
        return [
            *(state.done for state in self._maps),
            *(state.held_from for state in self._maps),
            *(cursor for state in self._maps for cursor in state.cursors.values()),
            *(self._reduced_bytes[reduction] for reduction in self._reductions),
            live,
        ]

    def _restore(self, counts: list[float], rows: list[int], periods: int) -> int:
        values = iter(counts)
        for state, n in zip(self._maps, rows):
            pattern = state.stops[state.touched(state.done - n, state.done).start :] if n else []
            state.stops += [stop + shift for shift in range(n, n * periods + 1, n or 1) for stop in pattern]
            state.done = int(next(values))
        for state in self._maps:
            state.held_from = int(next(values))
        for state in self._maps:
            state.cursors = {reader: next(values) for reader in state.cursors}
        for reduction in self._reductions:
            self._reduced_bytes[reduction] = int(next(values))
        return int(next(values))


def _tallest_band(node: LazyMap, state: Progress) -> int:
    """As a power of two, of the bands that are to come, or else of those that are still held."""
    if node.operation is None:
        return 1
    if state.done < state.own.stop:  # Without tiles, a node computes just the rows that it is asked for.
        return state.step if node.operation.tile_rows else state.multiple
    stops = state.stops[state.touched(state.held_from, state.done).start :]
    return 1 << (max(b - a for a, b in zip([state.held_from, *stops], [*stops, state.done + 1])) - 1).bit_length()


def _moving_with(target: LazyMap, progress: Mapping[LazyMap, Progress]) -> dict[LazyMap, float]:
    """The maps that are computed or read while `target` is, each with its rows for one row of the target."""
    scales, waiting = {target: 1.0}, [target]
    while waiting:
        node = waiting.pop()
        state = progress[node]
        found = [(follower, scales[node]) for follower in state.followers]
        if state.done < state.own.stop:
            found += [(x, scales[node] * field.down / field.up) for x, field in node.inputs]
        for x, scale in found:
            if x not in scales:
                scales[x] = scale
                waiting.append(x)
    return scales
