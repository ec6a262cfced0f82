"""Feature maps whose rows are computed later.

A network called on `Rows` instead of a tensor computes nothing: each layer adds a node that says which input rows
an output row needs. The functions here take either kind, so a model is written once.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor


@dataclass(eq=False)
class Graph:
    """The nodes of one chunk's pass in running order, and the settings that layers read while recording."""

    device: torch.device
    dtype: torch.dtype
    weight_limit: float = math.inf
    """The most bytes that one layer may spend on transformed weights."""
    wrap_columns: bool = False
    nodes: list[Rows | Summary] = field(default_factory=list)
    shared: dict[Any, Any] = field(default_factory=dict)
    """What kernels keep for each other until the pass ends. See `Op.shares`."""

    @property
    def wide_itemsize(self) -> int:
        """Bytes per element of what is accumulated in at least float32."""
        return max(4, self.dtype.itemsize)


class Reach(NamedTuple):
    """Which input rows an output row reads: the output has `up`/`down` times the rows, and looks past its own."""

    up: int = 1
    down: int = 1
    above: int = 0
    below: int = 0

    def rows(self, start: int, stop: int) -> tuple[int, int]:
        return start * self.down // self.up - self.above, -(-stop * self.down // self.up) + self.below


class Window(NamedTuple):
    """The output rows that a kernel is to compute, and the rows of zeros that its input lacks at either end."""

    start: int
    stop: int
    above: int = 0
    below: int = 0
    dense: bool = True
    """Whether the input is a whole tensor, as opposed to a slice of one."""
    usual: bool = False
    """Whether the node has several bands of this height."""


@dataclass(frozen=True)
class Op:
    """What a node computes, and what that costs in bytes beyond its inputs and output."""

    open: Callable[[], Callable[..., Tensor]]
    """Prepares the weights and returns `kernel(window, *bands, *summaries)`."""
    scratch: Callable[[Window], float]
    held: int = 0
    """Bytes of prepared weights, kept from the first band to the last."""
    appetite: int = 0
    """Bytes of a band that is large enough to pay for reading the weights."""
    tile: int = 0
    """If not 0, thin bands are wasteful and rows are best computed in multiples of this."""
    pieces: bool = False
    """Whether the kernel takes each input as a list of consecutive bands, which saves joining them."""
    shares: Callable[[Window], tuple[Hashable, int]] | None = None
    """The name and bytes of what a usual band leaves in `Graph.shared`."""


@dataclass(eq=False)
class Rows:
    """A feature map (..., H, W): given as `tensor`, or made by `op` from `inputs` and `summaries`."""

    graph: Graph
    shape: tuple[int, ...]
    op: Op | None = None
    inputs: tuple[tuple[Rows, Reach], ...] = ()
    summaries: tuple[Summary, ...] = ()
    tensor: Tensor | None = None

    def __post_init__(self) -> None:
        self.graph.nodes.append(self)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def row_size(self) -> int:
        """Elements in one row."""
        return math.prod(self.shape[:-2]) * self.shape[-1]

    @property
    def row_bytes(self) -> int:
        return self.row_size * self.graph.dtype.itemsize

    def __add__(self, other: Map) -> Map:
        return rowwise(torch.add, self, other, shape=self.shape)

    __radd__ = __add__


@dataclass(eq=False)
class Summary:
    """Something that depends on all rows of `source`: `finish(merge([part(band) for each band]))`."""

    source: Rows
    part: Callable[[Tensor], Tensor]
    merge: Callable[[Sequence[Tensor]], Tensor]
    """Associative, so that devices can merge their own parts first."""
    finish: Callable[[Tensor], Tensor]
    size: int | None
    """Bytes of one part, or None if the parts are the bands themselves."""
    copies: float
    """Scratch of `part`, in copies of a band."""

    def __post_init__(self) -> None:
        self.source.graph.nodes.append(self)


class Tap(NamedTuple):
    """A side result `fn(source)`, taken from each band as it passes if the caller asks for it."""

    source: Rows
    fn: Callable[[Tensor], Tensor]
    shape: tuple[int, ...]


Map: TypeAlias = Tensor | Rows


def rowwise(
    fn: Callable[..., Tensor],
    *maps: Any,
    summaries: Sequence[Any] = (),
    shape: Sequence[int] | None = None,
    copies: float = 0,
    extra: Callable[[int], float] | None = None,
) -> Map:
    """`fn(*maps, *summaries)`, for a function under which no row sees another's position.

    Heights may differ by whole factors. The result must own its memory. Without `shape`, `fn` is tried on an empty
    batch. Its scratch is `copies` times the larger of first input and output, plus `extra(rows)` bytes.
    """
    first = maps[0]
    if not isinstance(first, Rows):
        return fn(*maps, *summaries)
    shape = _probe(fn, maps) if shape is None else tuple(shape)
    height = shape[-2]
    inputs = tuple((x, Reach(max(1, height // x.shape[-2]), max(1, x.shape[-2] // height))) for x in maps)
    per_row = copies * max(math.prod(shape), math.prod(first.shape)) * first.graph.dtype.itemsize / height

    def scratch(window: Window) -> float:
        rows = window.stop - window.start
        return per_row * rows + (extra(rows) if extra else 0)

    return Rows(first.graph, shape, Op(lambda: lambda _, *bands: fn(*bands), scratch), inputs, tuple(summaries))


def summarize(
    x: Map,
    part: Callable[[Tensor], Tensor],
    merge: Callable[[Sequence[Tensor]], Tensor],
    finish: Callable[[Tensor], Tensor] = lambda merged: merged,
    *,
    size: int | None = None,
    copies: float = 0,
) -> Tensor | Summary:
    """A value computed from all of `x`, to pass to `rowwise` among its `summaries`."""
    return Summary(x, part, merge, finish, size, copies) if isinstance(x, Rows) else finish(part(x))


def gather(x: Map, finish: Callable[[Tensor], Tensor] = lambda whole: whole) -> Tensor | Summary:
    """`finish` of all rows of `x` at once."""
    return summarize(x, lambda band: band, lambda bands: join(bands, -2), finish)


def whole(fn: Callable[[Tensor], Tensor], x: Map, shape: Sequence[int] | None = None) -> Map:
    """`fn(x)`, for a function that cannot be split."""
    if not isinstance(x, Rows):
        return fn(x)
    result = gather(x, fn)
    assert isinstance(result, Summary)
    op = Op(lambda: lambda window, y: y[..., window.start : window.stop, :].clone(), lambda _: 0)
    return Rows(x.graph, tuple(shape or x.shape), op, summaries=(result,))


def tap(fn: Callable[[Tensor], Tensor], x: Map) -> Tensor | Tap:
    """A compact copy of `fn(x)`, which has the rows of `x`. A view would hold all of `x` alive."""
    if isinstance(x, Rows):
        return Tap(x, fn, _probe(fn, [x]))
    return fn(x).clone(memory_format=torch.contiguous_format)


def prefers_channels_last(device: torch.device) -> bool:
    """Measured to win on the CPU. A compiler chooses for itself."""
    return device.type == "cpu" and not torch.compiler.is_compiling()


def laid_out(x: Tensor) -> Tensor:
    """`x` dense, in the layout that its device prefers."""
    return x.movedim(1, -1).contiguous().movedim(-1, 1) if prefers_channels_last(x.device) else x


def join(parts: Sequence[Tensor], dim: int) -> Tensor:
    """`torch.cat`, giving the layout that the device prefers."""
    if len(parts) == 1:
        return parts[0]
    if not prefers_channels_last(parts[0].device):
        return torch.cat(list(parts), dim)
    dim %= parts[0].ndim
    return torch.cat([part.movedim(1, -1) for part in parts], -1 if dim == 1 else max(dim - 1, 0)).movedim(-1, 1)


def _probe(fn: Callable[..., Tensor], maps: Sequence[Rows]) -> tuple[int, ...]:
    empty = (torch.empty(0, *x.shape[1:], dtype=x.graph.dtype, device=x.graph.device) for x in maps)
    return (maps[0].shape[0], *fn(*empty).shape[1:])
