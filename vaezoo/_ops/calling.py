"""Calls a module as it is, because it is not provably ordinary."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .._bands.graph import LazyMap, all_at_once, rowwise
from .._kernels.tensors import is_traced
from . import scope
from .maps import FeatureMap, computed, graph_of, like
from .ordinary import COMPUTED_WEIGHTS, HOOKED, SUBCLASSED_WEIGHTS, LayerError, fallback_reason

Invoke = Callable[[Tensor], Tensor]
_WRONG_ON_A_PART: dict[str | None, str] = {
    HOOKED: "has a hook that changes its values",
    COMPUTED_WEIGHTS: "computes other weights in each call",
}


def invoke(module: nn.Module, *inputs: Any, **keywords: Any) -> Any:
    """`module(*inputs, **keywords)`. Every call of a module that may be other people's code goes through here."""
    settings = scope.current()
    witness = settings.witness
    if witness is None or module not in witness.paths:
        return module(*inputs, **keywords)
    if settings.is_rerun:
        return witness.rerun(module, inputs, keywords)
    return witness.first_run(module, inputs, keywords)


def may_split(layer: nn.Module, x: FeatureMap) -> bool:
    """True if `layer`, which treats all rows alike, is to be called on each band of `x` by itself."""
    graph = graph_of(x)
    if graph is None or not graph.splits_hooked_layers:
        return False
    return fallback_reason(layer) in (HOOKED, COMPUTED_WEIGHTS, SUBCLASSED_WEIGHTS)


def invoke_on_band(layer: nn.Module, band: Tensor) -> Tensor:
    """Calls `layer` on a part of its input, and raises if the whole input might have given another result.

    A hook that changes values may need all rows, frames and samples to do so. A computed weight may differ each time.
    """
    problem = _WRONG_ON_A_PART.get(fallback_reason(layer))
    if problem is None:
        return invoke(layer, band)
    expected = type(layer).forward(layer, band.clone())
    result = invoke(layer, band)
    if not _are_identical(result, expected):
        raise LayerError(layer, f"{problem}, and max_memory has no room for its whole input. Raise max_memory.")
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
    sees_a_part = isinstance(source, LazyMap) and source.graph.cuts_hooked_layers_input
    invoking = invoke_on_band if sees_a_part else invoke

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
    copies = 2 + 2 / dtype.itemsize if sees_a_part else 1
    return like(x, all_at_once(as_expected, source, expected, dtype, copies))
