"""Joins a node with the one before it, where one kernel does the work of both. Their map then never exists."""

from collections import Counter
from collections.abc import Sequence

from .graph import SUM, LazyMap, ReceptiveField, Reduction


def fuse(nodes: Sequence[LazyMap | Reduction], outputs: Sequence[LazyMap]) -> None:
    """Changes `nodes`, which are in running order. Some of them are no longer needed afterwards."""
    readers = Counter(outputs)
    for node in nodes:
        readers.update([node.source] if isinstance(node, Reduction) else [x for x, _ in node.inputs])
    for node in nodes:
        if isinstance(node, Reduction) or node.operation is None:
            continue
        only_read_here = [x for x, _ in node.inputs if readers[x] == 1]
        if node.operation.applied is SUM:
            _join_sum(node, only_read_here)
        elif len(node.inputs) == 1 and only_read_here:
            _take_in_norm(node)


def _take_in_norm(node: LazyMap) -> None:
    norm, field = node.inputs[0]
    if norm.operation is None or norm.operation.applied in (None, SUM):
        return
    assert node.operation is not None and norm.operation.applied is not None
    if node.operation.fused_with is not None and (fused := node.operation.fused_with(norm.operation.applied)):
        node.operation = fused
        node.inputs = ((norm.inputs[0][0], field),)
        node.reductions = norm.reductions


def _join_sum(node: LazyMap, candidates: Sequence[LazyMap]) -> None:
    """The sum becomes one of its terms, with the other as a shortcut."""
    first, second = (x for x, _ in node.inputs)
    if (first.shape, first.dtype) != (second.shape, second.dtype):
        return
    for term in reversed(candidates):
        fused_with = term.operation and term.operation.fused_with
        if fused_with and (fused := fused_with(SUM)):
            node.operation = fused
            node.inputs = (*term.inputs, (first if term is second else second, ReceptiveField()))
            node.reductions = term.reductions
            return
