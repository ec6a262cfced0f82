"""Feature maps whose rows are computed later.

A network that is called on a `LazyMap` instead of a tensor computes nothing: each layer adds a node that says which
input rows an output row needs. The functions here take either kind, so that a layer is written once.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from .._errors import ShapeError
from .._kernels.convolution import Applied
from .._kernels.interface import Backend
from .._kernels.tensors import empty_channels_last, join
from .._kernels.torch.window_attention import first_seen

SUM = Applied("sum", {})
"""What a node applies that adds its two inputs."""


@dataclass(eq=False)
class Graph:
    """The nodes of one chunk's pass in running order, and the settings that layers read while they are recorded."""

    device: torch.device
    backend: Backend
    dry: bool = False
    """True if the graph will only be measured, and not run."""
    weight_limit: float = math.inf
    """The most bytes that one layer may spend on transformed weights."""
    wrap_rows: bool = False
    wrap_columns: bool = False
    splits_hooked_layers: bool = False
    """True if a layer that must be called is called on each band, because the budget has no room for its whole input.
    """
    cuts_hooked_layers_input: bool = False
    """True if the batch or the clip is cut otherwise than in a plain call, so that no hooked layer gets its input."""
    resident: int = 0
    """The bytes of weights that were computed while recording, and that stay until the pass ends."""
    nodes: list[LazyMap | Reduction] = field(default_factory=list)
    tables: dict[Any, Any] = field(default_factory=dict)
    """What kernels keep for each other until the pass ends. See `Operation.tables`."""
    parked_sources: dict[LazyMap, LazyMap] = field(default_factory=dict)
    """For each node that brings a map back from the host, that map, which must be finished first. See `parking.py`."""

    banded = True

    def add(self, node: LazyMap | Reduction) -> None:
        self.nodes.append(node)

    def needed_for(self, targets: Sequence[LazyMap | Reduction]) -> list[LazyMap | Reduction]:
        """`targets` and all that they are computed from, in running order."""
        needed = set(targets)
        for node in reversed(self.nodes):
            if node not in needed:
                continue
            if isinstance(node, Reduction):
                needed.add(node.source)
            else:
                needed.update([x for x, _ in node.inputs], node.reductions)
        return [node for node in self.nodes if node in needed]


class ReceptiveField(NamedTuple):
    """Which input rows an output row reads. The output has `up`/`down` times the rows, and reads a halo around them."""

    up: int = 1
    down: int = 1
    above: int = 0
    below: int = 0
    wraps: bool = False
    """True if the halo of the first and the last rows comes from the opposite edge."""
    slides_within: int = 0
    """If not 0, the height of a map at whose edges the halo slides inward, so that each row reads as many."""

    def rows(self, start: int, stop: int) -> tuple[int, int]:
        if self.slides_within:
            size = self.above + 1 + self.below
            return first_seen(start, size, self.slides_within), first_seen(stop - 1, size, self.slides_within) + size
        return start * self.down // self.up - self.above, -(-stop * self.down // self.up) + self.below


class Window(NamedTuple):
    """The output rows that a kernel is to compute, and how much of its halo lies outside the map at either end."""

    start: int
    stop: int
    above: int = 0
    below: int = 0
    dense: bool = True
    """False if the input is a slice of a larger tensor."""
    repeats: bool = False
    """True if the node has several bands of this height."""


@dataclass(frozen=True)
class Operation:
    """What a node computes, and what that costs in bytes beyond its inputs and its output."""

    open: Callable[[], Callable[..., Tensor]]
    """Prepares the weights and returns `kernel(window, *bands, *reduced values)`."""
    workspace: Callable[[Window], float]
    """It may depend on the window's height, but not on its position."""
    prepared_bytes: int = 0
    """Of the prepared weights, which are kept from the first band to the last."""
    min_band_bytes: int = 0
    """A smaller band does not pay for reading the weights."""
    tile_rows: int = 0
    """If not 0, thin bands are wasteful, and rows are best computed in multiples of this."""
    lead: int = 0
    """With `tile_rows`: its bands end this many rows after those of its last reader, if no halo is to hold more."""
    inner_row_bytes: int = 0
    """Of the widest map that the kernel makes on its way. It limits the bands as the node's own rows do."""
    takes_pieces: bool = False
    """True if the kernel takes each input as a list of consecutive bands, which saves joining them."""
    tables: Callable[[Window], tuple[Hashable, int] | None] | None = None
    """The name and the bytes of what a repeating band leaves in `Graph.tables`."""
    applied: Applied | None = None
    """What the node computes, if another operation might take that in. See `fusion.py`."""
    fused_with: Callable[[Applied], Operation | None] | None = None
    """This operation after a norm, whose reductions it then gets; or for `SUM` with a shortcut as a second input."""


@dataclass(eq=False)
class LazyMap:
    """A feature map (..., H, W): given as `tensor`, or made by `operation` from `inputs` and `reductions`."""

    graph: Graph
    shape: tuple[int, ...]
    dtype: torch.dtype
    operation: Operation | None = None
    inputs: tuple[tuple[LazyMap, ReceptiveField], ...] = ()
    reductions: tuple[Reduction, ...] = ()
    tensor: Tensor | None = None

    def __post_init__(self) -> None:
        self.row_bytes = math.prod(self.shape[:-2]) * self.shape[-1] * self.dtype.itemsize
        self.graph.add(self)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def device(self) -> torch.device:
        return self.graph.device

    @property
    def nbytes(self) -> int:
        return self.row_bytes * self.shape[-2]

    @property
    def shrinks_its_input(self) -> bool:
        """True if each row comes from the same row of one map, and is at most half as large."""
        if len(self.inputs) != 1 or self.reductions:
            return False
        source, receptive_field = self.inputs[0]
        return receptive_field == ReceptiveField() and 2 * self.row_bytes <= source.row_bytes

    def __add__(self, other: Any) -> Any:
        if not isinstance(other, LazyMap):
            return NotImplemented
        if self.shape != other.shape and (self.shape[-2] != other.shape[-2] or self.ndim != other.ndim):
            raise ShapeError(f"The model adds maps of the shapes {self.shape} and {other.shape}, which do not fit.")
        shape = tuple(map(max, self.shape, other.shape))
        dtype = torch.promote_types(self.dtype, other.dtype)
        return rowwise(torch.add, self, other, shape=shape, dtype=dtype, applied=SUM)

    __radd__ = __add__


@dataclass(eq=False)
class Reduction:
    """A value that depends on all rows of `source`: `finish(merge([part(band) for each band]))`."""

    source: LazyMap
    part: Callable[[Tensor], Tensor]
    merge: Callable[[Sequence[Tensor]], Tensor]
    """Associative, so that each device can merge its own parts first."""
    finish: Callable[[Tensor], Tensor]
    part_bytes: int | None
    """None if the parts are the bands themselves."""
    copies: float = 0
    """The workspace of `part`, in copies of a band."""
    part_share: float = 0
    """What a part takes beyond `part_bytes`, as a share of its band."""

    def __post_init__(self) -> None:
        self.source.graph.add(self)

    def merge_each_part(self) -> None:
        """Spends a few launches on each band, so that the parts no longer grow with the picture's width."""
        part, merge = self.part, self.merge
        self.part = lambda band: merge([part(band)])
        self.copies += 3 * self.part_share
        self.part_share = 0


class Tap(NamedTuple):
    """A side result `select(source)`, which is taken from each band as it passes if the caller asks for it."""

    source: LazyMap
    select: Callable[[Tensor], Tensor]
    shape: tuple[int, ...]


TensorOrLazy: TypeAlias = Tensor | LazyMap


def rowwise(
    fn: Callable[..., Tensor],
    *maps: Any,
    shape: Sequence[int],
    dtype: torch.dtype | None = None,
    reductions: Sequence[Any] = (),
    copies: float = 0,
    extra: Callable[[int], float] | None = None,
    applied: Applied | None = None,
) -> TensorOrLazy:
    """`fn(*maps, *reductions)`, for a function that treats every row alike and whose result owns its memory.

    The heights of `maps` may differ from the result's by whole factors. The workspace of `fn` is `copies` times the
    larger of its first input and its result, plus `extra(rows)` bytes. `applied` is as in `Operation`.
    """
    first = maps[0]
    if not isinstance(first, LazyMap):
        return fn(*maps, *reductions)
    height, dtype = shape[-2], dtype or first.dtype
    inputs = tuple((x, ReceptiveField(max(1, height // x.shape[-2]), max(1, x.shape[-2] // height))) for x in maps)
    per_row = copies * max(math.prod(shape) * dtype.itemsize, first.nbytes) / height

    def workspace(window: Window) -> float:
        rows = window.stop - window.start
        return per_row * rows + (extra(rows) if extra else 0)

    operation = Operation(lambda: lambda _, *bands: fn(*bands), workspace, applied=applied)
    return LazyMap(first.graph, tuple(shape), dtype, operation, inputs, tuple(reductions))


def reduce(
    x: TensorOrLazy,
    part: Callable[[Tensor], Tensor],
    merge: Callable[[Sequence[Tensor]], Tensor],
    finish: Callable[[Tensor], Tensor] = lambda merged: merged,
    **sizes: Any,
) -> Tensor | Reduction:
    """A value computed from all of `x`, to pass to `rowwise` among its `reductions`. `sizes` are a `Reduction`'s."""
    return Reduction(x, part, merge, finish, **sizes) if isinstance(x, LazyMap) else finish(part(x))


def gather(x: TensorOrLazy, finish: Callable[[Tensor], Tensor] = lambda whole: whole) -> Tensor | Reduction:
    """`finish` of all rows of `x` at once."""
    return reduce(x, lambda band: band, lambda bands: join(bands, -2), finish, part_bytes=None)


def all_at_once(
    fn: Callable[[Tensor], Tensor], x: LazyMap, shape: Sequence[int], dtype: torch.dtype, copies: float
) -> LazyMap:
    """`fn(x)`, for a function that cannot be split into bands. Its workspace is `copies`, as for `rowwise`."""
    whole: Any = gather(x)
    size = math.prod(shape) * dtype.itemsize

    def open_() -> Callable[..., Tensor]:
        result: list[Tensor] = []

        def kernel(window: Window, rows: Tensor) -> Tensor:
            result[:] = result or [fn(rows)]
            band = result[0][..., window.start : window.stop, :]
            if not x.graph.backend.channels_last:
                return band.clone()
            return empty_channels_last(band.shape, band.dtype, band.device).copy_(band)

        return kernel

    operation = Operation(open_, lambda _: copies * max(size, x.nbytes), prepared_bytes=size)
    return LazyMap(x.graph, tuple(shape), dtype, operation, reductions=(whole,))
