"""`decode(region=)` inside a network: before some blocks and layers, the map is cut down to what the region needs.

A convolution then pads at the cut as it would at the picture's edge. That spoils only the halo, which later cuts drop.
`_run/region.py` finds the places and the sizes.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from torch import Tensor, nn

from .._bands.graph import LazyMap, Operation, ReceptiveField
from . import scope
from .maps import FeatureMap, computed, like


class Box(NamedTuple):
    """A part of a map. Each field is a pair, for the rows and the columns."""

    whole: tuple[int, ...]
    """The sides of the map before any cut."""
    start: tuple[int, ...]
    size: tuple[int, ...]

    @classmethod
    def all_of(cls, sides: Sequence[int]) -> "Box":
        return cls(tuple(sides), (0, 0), tuple(sides))

    def scaled_to(self, whole: Sequence[int]) -> "Box":
        """The same part of a map that is larger by a whole factor."""
        factor = whole[0] // self.whole[0]
        return Box(tuple(whole), tuple(n * factor for n in self.start), tuple(n * factor for n in self.size))


class Cuts:
    """The `Narrowing` of a pass. `boxes` says what each module gets of its input."""

    def __init__(self, boxes: Mapping[nn.Module, Box]) -> None:
        self._boxes = boxes

    def of_input(self, module: nn.Module, x: FeatureMap) -> FeatureMap:
        wanted = self._boxes.get(module)
        if wanted is None or 0 in x.shape:
            return x
        given = self._box_of(x, wanted.whole)
        start = [own - other for own, other in zip(wanted.start, given.start)]
        return cut(x, start, wanted.size)

    def of_constant(self, values: Tensor, beside: FeatureMap) -> Tensor:
        box = self._box_of(beside, values.shape[-2:])
        return _part(values, box.start, box.size)

    def _box_of(self, x: FeatureMap, whole: Sequence[int]) -> Box:
        """Which part `x` is of a map with the sides `whole`. Each cut makes a smaller part, so the size tells."""
        earlier = [box.scaled_to(whole) for box in self._boxes.values() if box.whole[0] <= whole[0]]
        return next(box for box in (Box.all_of(whole), *earlier) if box.size == tuple(x.shape[-2:]))


def narrowed(module: nn.Module, x: FeatureMap) -> FeatureMap:
    """What `module` gets of `x`. Outside a call with a region, that is all of it."""
    narrowing = scope.current().narrowing
    return x if narrowing is None else narrowing.of_input(module, x)


def cut(x: FeatureMap, start: Sequence[int], size: Sequence[int]) -> FeatureMap:
    """Some rows and columns of `x`. They are a copy, because a view would keep all of `x` alive."""
    source = computed(x)
    if isinstance(source, Tensor):
        return like(x, _part(source, start, size).clone())
    (top, left), width = start, size[1]
    operation = Operation(lambda: lambda _, band: band.narrow(-1, left, width).clone(), lambda _: 0)
    shifted_rows = ReceptiveField(above=-top, below=top)
    return like(x, LazyMap(source.graph, (*x.shape[:-2], *size), x.dtype, operation, ((source, shifted_rows),)))


def _part(x: Tensor, start: Sequence[int], size: Sequence[int]) -> Tensor:
    return x.narrow(-2, start[0], size[0]).narrow(-1, start[1], size[1])
