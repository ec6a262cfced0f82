"""Which caches a backward pass keeps, and which chunks it runs again: binomial checkpointing.

See Griewank and Walther, "Revolve", 2000. Going back through a chunk needs the cache before it. The cache before the
first chunk is always at hand, and any other is rebuilt by running forward from the nearest snapshot.
"""

import math


def forward_runs(chunks: int, snapshots: int) -> int:
    """The fewest runs of a chunk that give the cache before each one, from the last to the first."""
    repeats = _repeats(chunks, snapshots)
    return repeats * chunks - math.comb(snapshots + 1 + repeats, snapshots + 2)


def borders_to_keep(chunks: int, snapshots: int) -> list[int]:
    """On the way to the last of `chunks`: after how many of them to take each snapshot, for the fewest runs."""
    borders: list[int] = []
    done = 0
    for free in range(snapshots, 0, -1):
        left = chunks - done
        if left <= 2:
            break
        # The chunks before a snapshot are reversed last, when that snapshot is free again.
        done += min(range(1, left - 1), key=lambda n: n + forward_runs(left - n, free - 1) + forward_runs(n, free))
        borders.append(done)
    return borders


def _repeats(chunks: int, snapshots: int) -> int:
    """How often the most repeated chunk is run."""
    repeats = 0
    while math.comb(snapshots + 1 + repeats, repeats) < chunks:
        repeats += 1
    return repeats
