"""Attention within a window around each token of a clip, and the feed-forward layers between such attentions."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn

from .._bands.graph import LazyMap, Operation, ReceptiveField, Window
from .._bands.inlining import Inlined
from .._errors import ShapeError
from .._kernels import window_gradients
from .._kernels.recompute import saving_only_inputs
from .._kernels.tensors import channels_second, is_eager, needs_grad, split_axis, wide_dtype
from .._kernels.torch import rotation
from .._kernels.torch.window_attention import BOX
from . import weights
from .blocks import recompute
from .calling import Invoke, call
from .maps import FeatureMap, backend_of, computed, graph_of, like, mapped
from .ordinary import is_ordinary


class Windows(NamedTuple):
    size: tuple[int, ...]
    """In frames, rows and columns."""
    head: int
    lead: int = 0
    """The rows by which the halos of the attentions that follow make this one run ahead of them."""


def rotated_heads(norm: nn.Module, x: FeatureMap, head: int) -> FeatureMap:
    """Each run of `head` channels after the layer `norm`, turned by its token's frame, row and column."""

    def on_heads(invoke: Invoke, rows: Tensor) -> Tensor:
        return channels_second(invoke(split_axis(rows.movedim(1, -1), -1, (-1, head))).flatten(-2))

    weight, eps = None, 0.0
    if is_ordinary(norm, nn.RMSNorm) and norm.elementwise_affine and norm.eps is not None:
        weight, eps = weights.read(norm, x, "weight")[0], cast(float, norm.eps)
        weight = weight.to(x.dtype) if weight.itemsize == 1 else weight
    else:
        x = call(norm, x, around=on_heads, local=isinstance(norm, nn.RMSNorm))
    kernel, source, turns = backend_of(x).rotated_heads, computed(x), _turns_for(x, head)

    def rotated(band: Tensor, first_row: int) -> Tensor:
        def with_(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
            return lambda band, weight: function(band, turns=turns, weight=weight, eps=eps, first_row=first_row)

        if needs_grad(band, weight) and is_eager(band):
            return saving_only_inputs(with_(kernel.run), with_(rotation.rotated_heads), band, weight)
        return with_(kernel.run)(band, weight)

    if isinstance(source, Tensor):
        return like(x, rotated(source, 0))
    row_workspace = kernel.workspace(x.dtype, frames=x.shape[2]) * source.row_bytes
    operation = Operation(
        open=lambda: lambda window, band: rotated(band, window.start),
        workspace=lambda window: (window.stop - window.start) * row_workspace,
    )
    return like(x, LazyMap(source.graph, source.shape, source.dtype, operation, ((source, ReceptiveField()),)))


def _turns_for(x: FeatureMap, head: int) -> Tensor:
    """The nodes of a graph share one table for each size of grid."""
    graph, sizes = graph_of(x), (max(x.shape[2:]), head, wide_dtype(x.dtype))
    if graph is None:
        return rotation.table_of_turns(*sizes, x.device)
    if sizes not in graph.tables:
        graph.tables[sizes] = rotation.table_of_turns(*sizes, torch.device("meta") if graph.dry else x.device)
        graph.resident += graph.tables[sizes].nbytes
    return graph.tables[sizes]


def window_attention(
    queries: FeatureMap, keys: FeatureMap, values: FeatureMap, windows: Windows, source: FeatureMap
) -> FeatureMap:
    """Each token attends to the window around it, which at an edge slides inward and keeps its size.

    The three maps follow from `source` token by token. In bands, only `source` is then held for the halo.
    """
    shape, dtype, device, backend = tuple(queries.shape), queries.dtype, queries.device, backend_of(queries)
    if any(side < size for side, size in zip(shape[2:], windows.size)):
        raise ShapeError(f"A grid of {shape[2:]} tokens is smaller than the window {windows.size} of its attention.")

    def attend(queries: Tensor, keys: Tensor, values: Tensor, first_row: int = 0) -> Tensor:
        keys, values = keys.to(dtype), values.to(dtype)
        return window_gradients.attend(backend, queries, keys, values, windows.size, windows.head, first_row)

    def workspace(rows: int) -> float:
        band = (*shape[:3], rows, shape[4])
        return backend.window_attention.workspace(
            dtype, device=device, queries=band, window=windows.size, head=windows.head
        )

    if not is_banded(queries):
        return mapped(attend, queries, keys, values, extra=workspace)
    maps = [computed(x) for x in (queries, keys, values)]
    return like(queries, _in_bands(attend, workspace, maps, windows, computed(source)))


def in_one_band(result: FeatureMap, source: FeatureMap) -> FeatureMap:
    """`result`, which follows from `source` token by token. In bands, autograd then saves nothing between the two."""
    if not is_banded(result) or (chain := Inlined.of(computed(source), [computed(result)])) is None:
        return result

    def open_() -> Callable[..., Tensor]:
        evaluate = chain.open()
        return lambda window, pieces: _saving_only_bands(lambda pieces: evaluate(window, pieces)[0], pieces)

    operation = Operation(
        open=open_,
        workspace=lambda window: chain.peak(window) - chain.result_bytes(window),
        takes_pieces=True,
        inner_row_bytes=chain.widest_row,
    )
    inputs = ((chain.source, ReceptiveField()),)
    return like(result, LazyMap(chain.source.graph, tuple(result.shape), result.dtype, operation, inputs))


def is_banded(x: FeatureMap) -> bool:
    graph = graph_of(x)
    return graph is not None and graph.banded


def _in_bands(
    attend: Callable[..., Tensor],
    workspace_of_attending: Callable[[int], float],
    maps: Sequence[LazyMap],
    windows: Windows,
    source: LazyMap,
) -> LazyMap:
    """One node. Its inputs are the sources of some chains: the queries' first, and then those with a halo."""
    queries, keys, values = maps
    reach = windows.size[1] // 2
    halo = ReceptiveField(above=reach, below=reach, slides_within=queries.shape[-2])
    of_queries, of_others = Inlined.of(source, [queries]), Inlined.of(source, [keys, values])
    chains = [of_queries, of_others] if of_queries and of_others else [Inlined(x, [x]) for x in maps]
    fields = [ReceptiveField(), *[halo] * (len(chains) - 1)]

    def rows_of_chains(window: Window) -> list[Window]:
        return [Window(*field.rows(window.start, window.stop)) for field in fields]

    def attended(evaluators: Sequence[Callable[..., Any]], window: Window, *pieces: Sequence[Tensor]) -> Tensor:
        rows = rows_of_chains(window)
        bands = [band for evaluate, *given in zip(evaluators, rows, pieces) for band in evaluate(*given)]
        return attend(*bands, first_row=window.start - rows[1].start)

    def open_() -> Callable[..., Tensor]:
        evaluators = [chain.open() for chain in chains]
        return lambda window, *pieces: _saving_only_bands(functools.partial(attended, evaluators, window), *pieces)

    def workspace(window: Window) -> float:
        """It may not depend on the band's position, so each halo is counted in full."""
        own = window.stop - window.start
        with_halo = Window(0, min(own + 2 * reach, queries.shape[-2]))
        held = peak = 0.0
        for chain, rows in zip(chains, [Window(0, own), with_halo, with_halo]):
            peak = max(peak, held + chain.peak(rows))
            held += chain.result_bytes(rows)
        return max(peak - own * queries.row_bytes, held + workspace_of_attending(own))

    operation = Operation(
        open=open_,
        workspace=workspace,
        tile_rows=BOX,
        takes_pieces=True,
        inner_row_bytes=keys.row_bytes + values.row_bytes,
        lead=windows.lead,
    )
    inputs = tuple((chain.source, field) for chain, field in zip(chains, fields))
    return LazyMap(queries.graph, queries.shape, queries.dtype, operation, inputs)


def _saving_only_bands(function: Callable[..., Tensor], *inputs: Sequence[Tensor]) -> Tensor:
    """`function(*inputs)`, checkpointed if autograd records it. Each input is a list of bands."""
    if not torch.is_grad_enabled():
        return function(*inputs)
    counts = [len(bands) for bands in inputs]

    def on_all_bands(*flat: Tensor) -> Tensor:
        remaining = iter(flat)
        return function(*([next(remaining) for _ in range(count)] for count in counts))

    return recompute(on_all_bands, *(band for bands in inputs for band in bands))
