"""The three kinds of feature map, and what can be done to any of them without a layer.

A function that is given a tensor computes at once. Given a `LazyMap` it records a node, and given a `Pending` it puts
its last pass off. So each gives the kind that it was given.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from .._bands.graph import Graph, LazyMap, TensorOrLazy, all_at_once, reduce, rowwise
from .._kernels.convolution import Applied
from .._kernels.interface import Backend, Kernel
from .._kernels.select import select
from .._kernels.tensors import is_eager, join, to_channels_last
from .._kernels.torch import padding
from .._kernels.torch.padding import History
from . import scope
from .pending import Pass, Pending

FeatureMap: TypeAlias = Tensor | LazyMap | Pending


def backend_of(x: FeatureMap) -> Backend:
    if isinstance(x, Tensor):
        return select(x.device, x.dtype).backend
    return x.backend if isinstance(x, Pending) else x.graph.backend


def graph_of(x: FeatureMap) -> Graph | None:
    source = x.source if isinstance(x, Pending) else x
    return source.graph if isinstance(source, LazyMap) else None


def is_dry(x: FeatureMap) -> bool:
    """True if `x` will never have values, because the pass is only being measured."""
    graph = graph_of(x)
    return graph is not None and graph.dry


def entering(x: TensorOrLazy) -> FeatureMap:
    """A network's input in its backend's layout, and pending if the backend can fuse."""
    backend = backend_of(x)
    if isinstance(x, Tensor) and backend.channels_last:
        x = to_channels_last(x)
    fuses = backend.fuses and not torch.is_grad_enabled() and (isinstance(x, LazyMap) or is_eager(x))
    return Pending(backend, x) if fuses else x


def computed(x: Any) -> Any:
    """A feature map with nothing pending. Any other value passes."""
    return x.computed() if isinstance(x, Pending) else x


def like(given: FeatureMap, result: TensorOrLazy) -> FeatureMap:
    """`result` as the kind of map that was `given`."""
    return Pending(given.backend, result) if isinstance(given, Pending) else result


def mapped(fn: Callable[..., Tensor], x: FeatureMap, *others: FeatureMap, **how: Any) -> FeatureMap:
    """`rowwise` for any kind of map. The result has the shape of `x` unless `shape` is given."""
    return like(x, rowwise(fn, computed(x), *map(computed, others), **{"shape": x.shape, **how}))


def with_whole_map(fn: Callable[[Tensor], Tensor], x: FeatureMap, *, shape: Sequence[int], copies: float) -> FeatureMap:
    """`fn(x)`, for a function that needs all rows of a small map at once. `copies` are as for `rowwise`."""
    source = computed(x)
    return like(x, fn(source) if isinstance(source, Tensor) else all_at_once(fn, source, shape, x.dtype, copies))


def once_finished(x: FeatureMap, *others: FeatureMap) -> list[FeatureMap]:
    """The same maps. In bands, what reads them begins only when all rows of `x` are computed."""
    graph = graph_of(x)
    if graph is None or not graph.banded:
        return [x, *others]
    finished = reduce(computed(x), lambda band: band.new_zeros(1), lambda parts: parts[0], part_bytes=x.dtype.itemsize)
    return [mapped(lambda band, _: band.clone(), one, reductions=[finished]) for one in (x, *others)]


def apply(
    kernel: Kernel,
    x: FeatureMap,
    settings: Mapping[str, Any],
    *,
    shape: Sequence[int] | None = None,
    maps: Mapping[str, Any] | None = None,
    reductions: Mapping[str, Any] | None = None,
    sizes: Mapping[str, Any] | None = None,
    takes_residual: bool = False,
) -> FeatureMap:
    """`kernel(x, **settings, **maps, **reductions)`. A bias that is pending on `x` is handed to it as `bias`.

    Args:
        sizes: What the kernel's bound on its workspace needs to know beside `settings`.
    """
    maps = {name: computed(value) for name, value in (maps or {}).items()}
    if isinstance(x, Tensor):
        return kernel.run(x, **settings, **maps, **(reductions or {}))
    first, bias = x.less_bias() if isinstance(x, Pending) else (x, None)
    run = functools.partial(kernel.run, **settings, **({} if bias is None else {"bias": bias}))
    copies = kernel.workspace(x.dtype, **{"channels": x.shape[1], **settings, **(sizes or {})})
    applied = Applied(kernel.fusable_as, settings) if kernel.fusable_as and not maps else None
    inputs = {"x": first, **maps}
    last = Pass(run, inputs, tuple(shape or x.shape), x.dtype, dict(reductions or {}), copies, takes_residual, applied)
    return Pending(x.backend, last) if isinstance(x, Pending) else last.run(places=False)


def cast(x: FeatureMap, dtype: torch.dtype) -> FeatureMap:
    return x if x.dtype == dtype else mapped(lambda band: band.to(dtype), x, dtype=dtype)


def constant(values: Tensor, beside: FeatureMap) -> FeatureMap:
    """A tensor with the sides that the map `beside` has in a call without a region, as that kind of map."""
    narrowing = scope.current().narrowing
    if narrowing is not None and values.numel():
        values = narrowing.of_constant(values, beside)
    graph = graph_of(beside)
    return like(beside, values if graph is None else LazyMap(graph, tuple(values.shape), values.dtype, tensor=values))


def no_frames(beside: FeatureMap, channels: int, scale: int = 1) -> FeatureMap:
    """An empty clip with `scale` times the sides of `beside`: what a layer gives while it waits for more frames."""
    shape = (beside.shape[0], channels, 0, *(side * scale for side in beside.shape[-2:]))
    return constant(torch.empty(shape, dtype=beside.dtype, device="meta" if is_dry(beside) else beside.device), beside)


def section(x: FeatureMap, dim: int, start: int, stop: int) -> FeatureMap:
    """A range of channels (1) or frames (2)."""
    if (start, stop) == (0, x.shape[dim]):
        return x
    whole, bias = x.less_bias() if isinstance(x, Pending) else (x, None)
    if isinstance(whole, Tensor):
        part: Any = whole.narrow(dim, start, stop - start)
    else:
        shape = (*x.shape[:dim], stop - start, *x.shape[dim + 1 :])
        part = rowwise(lambda band: band.narrow(dim, start, stop - start).clone(), whole, shape=shape)
    if not isinstance(x, Pending):
        return part
    return Pending(x.backend, part, bias[start:stop] if bias is not None and dim == 1 else bias)


def concat(parts: Sequence[FeatureMap], dim: int) -> FeatureMap:
    """Join along channels (1) or frames (2), in the dtype and the kind of the last part."""
    parts = [part for part in parts if part.shape[dim]] or parts[-1:]
    last = parts[-1]
    if len(parts) == 1:
        return last
    shape = (*last.shape[:dim], sum(part.shape[dim] for part in parts), *last.shape[dim + 1 :])
    if isinstance(last, Pending):
        return _in_place(
            [part if isinstance(part, Pending) else Pending(last.backend, part) for part in parts], dim, shape
        )
    dtype = last.dtype
    return rowwise(lambda *bands: join([band.to(dtype) for band in bands], dim), *parts, shape=shape, dtype=dtype)


def with_history(x: FeatureMap, history: History, before: int, after: int = 0) -> FeatureMap:
    """The clip `x` with frames of zeros, or copies of its end frames, before and after it."""
    if not before and not after:
        return x
    frames = x.shape[2]
    shape = (*x.shape[:2], before + frames + after, *x.shape[3:])
    if not isinstance(x, Pending):
        copies = (history == "zeros") / shape[2]
        return rowwise(lambda band: padding.with_history(band, history, before, after), x, shape=shape, copies=copies)

    def fill_ends(out: Tensor) -> None:
        for start, count, nearest in ((0, before, before), (before + frames, after, before + frames - 1)):
            if count and history == "zeros":
                out.narrow(2, start, count).zero_()
            elif count:
                out.narrow(2, start, count).copy_(out.narrow(2, nearest, 1))

    return _in_place([x], 2, shape, before, fill_ends)


def _in_place(
    parts: list[Pending], dim: int, shape: tuple[int, ...], start: int = 0, then: Callable[[Tensor], None] | None = None
) -> Pending:
    """A map into which each of `parts` writes itself, one after the other from `start` on."""
    passes = [part.as_pass() for part in parts]
    steps = [(one.kernel, [*one.maps, *one.reductions], one.shape[dim]) for one in passes]
    settled = parts if graph_of(parts[-1]) is None else []

    def kernel(out: Tensor, **values: Tensor) -> None:
        position = start
        for i, (write, names, size) in enumerate(steps):
            write(**{name: values[f"{i}.{name}"] for name in names}, out=out.narrow(dim, position, size))
            if settled:
                settled[i].settle(out.narrow(dim, position, size))
            position += size
        if then is not None:
            then(out)

    maps = {f"{i}.{name}": value for i, one in enumerate(passes) for name, value in one.maps.items()}
    reductions = {f"{i}.{name}": value for i, one in enumerate(passes) for name, value in one.reductions.items()}
    return Pending(
        parts[-1].backend, Pass(kernel, maps, shape, parts[-1].dtype, reductions, max(p.copies for p in passes))
    )
