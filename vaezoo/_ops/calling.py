"""Calls a module as it is, because it is not provably ordinary."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from .._bands.graph import LazyMap, all_at_once, rowwise
from .._kernels.tensors import is_traced
from . import scope
from .maps import FeatureMap, computed, graph_of, like
from .ordinary import HOOKED, SUBCLASSED_WEIGHTS, LayerError, why_called

Invoke = Callable[[Tensor], Tensor]


def invoke(module: nn.Module, *inputs: Any, **keywords: Any) -> Any:
    if (trainables := scope.current().trainables) is None or torch.is_grad_enabled():
        return module(*inputs, **keywords)
    with torch.enable_grad():
        result = module(*inputs, **keywords)
    waiting: list[Any] = [leaf.grad_fn for leaf in tree_leaves(result) if isinstance(leaf, Tensor)]
    seen = set()
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [source for source, _ in node.next_functions]
            if hasattr(node, "variable"):
                trainables[id(node.variable)] = node.variable
    return tree_map_only(Tensor, Tensor.detach, result)


def may_split(layer: nn.Module, x: FeatureMap) -> bool:
    """True if `layer`, which treats all rows alike, is to be called on each band of `x` by itself."""
    graph = graph_of(x)
    return graph is not None and graph.splits_hooked_layers and why_called(layer) in (HOOKED, SUBCLASSED_WEIGHTS)


def invoke_on_band(layer: nn.Module, band: Tensor) -> Tensor:
    """A hook that changes values may need all rows and samples to do so, so on a part of them it may only watch."""
    expected = type(layer).forward(layer, band.clone()) if why_called(layer) == HOOKED else None
    result = invoke(layer, band)
    if expected is not None and not _are_identical(result, expected):
        raise LayerError(
            layer,
            "has a hook that changes its values, and max_memory has no room for its whole input. Raise max_memory.",
        )
    return result


def _are_identical(first: Tensor, second: Tensor) -> bool:
    """Unlike `torch.equal`, it takes NaN to equal NaN. Unlike `torch.allclose`, it allocates only masks."""
    if first.shape != second.shape:
        return False
    return bool(first.isnan().logical_and_(second.isnan()).logical_or_(first == second).all())


def call(
    layer: nn.Module,
    x: FeatureMap,
    *,
    around: Callable[[Invoke, Tensor], Tensor] = lambda invoke, x: invoke(x),
    shape: Sequence[int] | None = None,
    dtype: torch.dtype | None = None,
    local: bool = False,
) -> FeatureMap:
    """`around(layer, x)`, once and on all of `x`.

    Args:
        shape: That of the result, if it is not that of `x`. Only the banded route relies on it.
        local: The stock layer treats every row by itself.
    """
    source, expected, dtype = computed(x), tuple(shape or x.shape), dtype or x.dtype
    is_one_of_batch = isinstance(source, LazyMap) and source.graph.splits_hooked_batch
    invoking = invoke_on_band if is_one_of_batch else invoke

    def whole(rows: Tensor) -> Tensor:
        # Other people's code may use `view`, and torch's channels-last group norm loses precision far from zero.
        return around(lambda given: invoking(layer, given if is_traced() else given.contiguous()), rows)

    def as_expected(rows: Tensor) -> Tensor:
        result = whole(rows)
        if not isinstance(result, Tensor) or result.shape != expected:
            found = tuple(result.shape) if isinstance(result, Tensor) else type(result).__name__
            raise LayerError(layer, f"gave {found} where its own sizes give {expected}. Put a new layer in its place.")
        return result.to(dtype)

    if not isinstance(source, LazyMap):
        return like(x, whole(source))
    if not source.graph.banded or (local and may_split(layer, x)):
        split = lambda band: around(lambda given: invoke_on_band(layer, given), band).to(dtype).clone()  # noqa: E731
        return like(x, rowwise(split, source, shape=expected, dtype=dtype, copies=4 * max(1, 4 // dtype.itemsize)))
    # Checking that a hook only watches takes the layer's own result too, and two masks.
    copies = 2 + 2 / dtype.itemsize if is_one_of_batch else 1
    return like(x, all_at_once(as_expected, source, expected, dtype, copies))
