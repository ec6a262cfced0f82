"""One engine that reads a layout in both directions."""

import functools
from collections.abc import Callable, Iterable, Mapping

import torch
from torch import Tensor

from .._errors import CheckpointError
from .._families.names import Layout, Pair, pattern

Weights = dict[str, Tensor]


def to_ours(weights: Mapping[str, Tensor], layout: Layout) -> Weights:
    """Names that match no pair stay as they are, so a file may mix layouts."""
    for pairs in layout:
        renamed: list[tuple[str, Tensor]] = []
        first_match = _matcher(tuple(pairs))
        for name, tensor in weights.items():
            pair = first_match(name)
            if pair is None:
                renamed.append((name, tensor))
            elif len(pair.parts) == 1:
                renamed.append((_rename(name, pair.theirs, pair.parts[0]), _halves_in_order(pair, tensor)))
            elif tensor.ndim and len(tensor) and len(tensor) % (len(pair.parts) * (pair.interleave or 1)) == 0:
                renamed += zip((_rename(name, pair.theirs, part) for part in pair.parts), _unstacked(pair, tensor))
            else:
                raise CheckpointError(
                    f"{name} is misshapen: {tuple(tensor.shape)} is not {len(pair.parts)} equal parts"
                )
        weights = unique(renamed)
    return dict(weights)


@functools.lru_cache(16)
def _matcher(pairs: tuple[Pair, ...]) -> Callable[[str], Pair | None]:
    """It remembers its answers, since a file is read in many parts, and each is renamed by itself."""
    return functools.lru_cache(4096)(lambda name: next((p for p in pairs if pattern(p.theirs).match(name)), None))


def to_theirs(weights: Mapping[str, Tensor], layout: Layout) -> Weights:
    for pairs in reversed(layout):
        renamed: Weights = {}
        for name, tensor in weights.items():
            pair, part = next(((p, o) for p in pairs for o in p.parts if pattern(o).match(name)), (None, ""))
            if pair is None:
                renamed[name] = tensor
            elif part == pair.parts[0]:
                if len(pair.parts) > 1:
                    tensor = _stacked(pair, [weights[_rename(name, part, other)] for other in pair.parts])
                if name.endswith(".weight") and 1 < tensor.ndim < pair.rank:
                    tensor = tensor.reshape(*tensor.shape[:2], *[1] * (pair.rank - tensor.ndim), *tensor.shape[2:])
                renamed[_rename(name, part, pair.theirs)] = _halves_in_order(pair, tensor)
        weights = renamed
    return dict(weights)


def _stacked(pair: Pair, parts: list[Tensor]) -> Tensor:
    if not pair.interleave:
        return torch.cat(parts)
    return torch.stack([part.unflatten(0, (-1, pair.interleave)) for part in parts], 1).flatten(0, 2)


def _unstacked(pair: Pair, tensor: Tensor) -> Iterable[Tensor]:
    if not pair.interleave:
        return tensor.chunk(len(pair.parts))
    return [part.flatten(0, 1) for part in tensor.unflatten(0, (-1, len(pair.parts), pair.interleave)).unbind(1)]


def _halves_in_order(pair: Pair, tensor: Tensor) -> Tensor:
    return tensor.roll(len(tensor) // 2, 0) if pair.swaps_halves and tensor.ndim else tensor


def unique(entries: Iterable[tuple[str, Tensor]]) -> Weights:
    weights: Weights = {}
    for name, tensor in entries:
        if weights.setdefault(name, tensor) is not tensor:
            raise CheckpointError(f"has a surplus tensor: two names both stand for {name}")
    return weights


def _rename(name: str, source: str, target: str) -> str:
    match = pattern(source).match(name)
    assert match is not None
    values = iter(match.groups())
    return ".".join(next(values) if part in ("#", "*") else part for part in target.split(".")) + name[match.end() :]
