"""One engine that reads a layout in both directions."""

import functools
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .._errors import CheckpointError

Weights = dict[str, Tensor]


class Pair(NamedTuple):
    """The start of a name in our layout and in theirs. `#` matches a number, and `*` any start."""

    ours: str | tuple[str, ...]
    """Several of ours are stacked, along the first axis, into one of theirs."""
    theirs: str
    pointwise: bool = False
    """Our linear layer is their 1×1 convolution."""

    @property
    def parts(self) -> tuple[str, ...]:
        return (self.ours,) if isinstance(self.ours, str) else self.ours


Layout = Sequence[Sequence[Pair]]
"""Rounds of renaming from their names to ours. In each round, a name takes the first pair that matches it."""


def to_ours(weights: Mapping[str, Tensor], layout: Layout) -> Weights:
    """Names that match no pair stay as they are, so a file may mix layouts."""
    for pairs in layout:
        renamed: list[tuple[str, Tensor]] = []
        for name, tensor in weights.items():
            pair = next((p for p in pairs if _pattern(p.theirs).match(name)), None)
            if pair is None:
                renamed.append((name, tensor))
            elif len(pair.parts) == 1:
                renamed.append((_rename(name, pair.theirs, pair.parts[0]), tensor))
            elif tensor.ndim and len(tensor) and len(tensor) % len(pair.parts) == 0:
                renamed += zip((_rename(name, pair.theirs, part) for part in pair.parts), tensor.chunk(len(pair.parts)))
            else:
                raise CheckpointError(
                    f"{name} is misshapen: {tuple(tensor.shape)} is not {len(pair.parts)} equal parts"
                )
        weights = unique(renamed)
    return dict(weights)


def to_theirs(weights: Mapping[str, Tensor], layout: Layout) -> Weights:
    for pairs in reversed(layout):
        renamed: Weights = {}
        for name, tensor in weights.items():
            pair, part = next(((p, o) for p in pairs for o in p.parts if _pattern(o).match(name)), (None, ""))
            if pair is None:
                renamed[name] = tensor
            elif part == pair.parts[0]:
                if len(pair.parts) > 1:
                    tensor = torch.cat([weights[_rename(name, part, other)] for other in pair.parts])
                pointwise = pair.pointwise and tensor.ndim == 2
                renamed[_rename(name, part, pair.theirs)] = tensor[..., None, None] if pointwise else tensor
        weights = renamed
    return dict(weights)


def unique(entries: Iterable[tuple[str, Tensor]]) -> Weights:
    weights: Weights = {}
    for name, tensor in entries:
        if weights.setdefault(name, tensor) is not tensor:
            raise CheckpointError(f"has a surplus tensor: two names both stand for {name}")
    return weights


def numbers(names: Collection[str], *starts: str) -> list[int]:
    """The values, in order, of the last `#` in the names that start like any of `starts`."""
    matches = (_pattern(start).match(name) for start in starts for name in names)
    return sorted({int(match.groups()[-1]) for match in matches if match})


def count(names: Collection[str], *starts: str) -> int:
    """The length of the numbered list that the last `#` indexes."""
    return max(numbers(names, *starts), default=-1) + 1


@functools.lru_cache(4096)
def _pattern(start: str) -> re.Pattern[str]:
    wildcards = {"#": r"(0|[1-9][0-9]{0,2})", "*": r"(.+)"}
    return re.compile(r"\.".join(wildcards.get(part, re.escape(part)) for part in start.split(".")) + r"(?=\.)")


def _rename(name: str, source: str, target: str) -> str:
    match = _pattern(source).match(name)
    assert match is not None
    values = iter(match.groups())
    return ".".join(next(values) if part in ("#", "*") else part for part in target.split(".")) + name[match.end() :]
