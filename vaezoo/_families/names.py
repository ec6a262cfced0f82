"""Layouts as data: pairs of patterns for our names and theirs. `_checkpoints/mapping.py` applies them."""

import functools
import re
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple


class Pair(NamedTuple):
    """The start of a name in our layout and in theirs. `#` matches a number, and `*` any start."""

    ours: str | tuple[str, ...]
    """Several of ours are stacked, along the first axis, into one of theirs."""
    theirs: str
    rank: int = 0
    """Their weight has this many axes.

    Those that ours lacks have the length 1, and come before its last kernel axes.
    """

    interleave: int = 0
    """If not 0, the stacked tensors take turns, with this many rows each."""
    swaps_halves: bool = False
    """Theirs has the two halves of the first axis in the other order."""

    @property
    def parts(self) -> tuple[str, ...]:
        return (self.ours,) if isinstance(self.ours, str) else self.ours


Layout = Sequence[Sequence[Pair]]
"""Rounds of renaming from their names to ours. In each round, a name takes the first pair that matches it."""


def numbers(names: Collection[str], *starts: str) -> list[int]:
    """The values, in order, of the last `#` in the names that start like any of `starts`."""
    matches = (pattern(start).match(name) for start in starts for name in names)
    return sorted({int(match.groups()[-1]) for match in matches if match})


def count(names: Collection[str], *starts: str) -> int:
    """The length of the numbered list that the last `#` indexes."""
    return max(numbers(names, *starts), default=-1) + 1


@functools.lru_cache(4096)
def pattern(start: str) -> re.Pattern[str]:
    wildcards = {"#": r"(0|[1-9][0-9]{0,2})", "*": r"(.+)"}
    return re.compile(r"\.".join(wildcards.get(part, re.escape(part)) for part in start.split(".")) + r"(?=\.|$)")


def mentions(names: Iterable[str], expression: str) -> bool:
    """True if a regular expression is found in any of the names."""
    search = re.compile(expression).search
    return any(search(name) for name in names)


def norms_of_residual_blocks(names: Collection[str]) -> list[str]:
    """The names under a `norm1` whose block has a `conv1` too, and so is no transformer's."""
    blocks = {name.partition(".conv1.")[0] for name in names}
    return [name for name in names if ".norm1." in name and name.partition(".norm1.")[0] in blocks]
