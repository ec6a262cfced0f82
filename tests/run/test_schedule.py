"""Binomial checkpointing, against a search over all schedules."""

import functools

import pytest

from vaezoo._run.schedule import borders_to_keep, forward_runs


@functools.cache
def optimum(chunks, snapshots):
    if chunks == 1 or not snapshots:
        return chunks * (chunks - 1) // 2
    return min(n + optimum(chunks - n, snapshots - 1) + optimum(n, snapshots) for n in range(1, chunks))


def runs_of_a_sweep(chunks, snapshots):
    kept, runs = [0], 0
    for index in reversed(range(chunks)):
        kept = [border for border in kept if border <= index]
        start = kept[-1]
        kept += [start + n for n in borders_to_keep(index - start + 1, snapshots - len(kept) + 1)]
        assert len(kept) - 1 <= snapshots
        runs += index - start
    return runs


@pytest.mark.parametrize("snapshots", range(9))
def test_the_schedule_is_the_best_there_is(snapshots):
    for chunks in range(1, 42):
        assert runs_of_a_sweep(chunks, snapshots) == forward_runs(chunks, snapshots) == optimum(chunks, snapshots)
