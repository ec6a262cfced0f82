"""Computes a chain of nodes inside one other node, anew for each of that node's bands.

The scheduler then holds only the chain's source. That pays where a halo would hold rows of much wider maps.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple, cast

from torch import Tensor

from .._kernels.tensors import join
from .graph import LazyMap, Operation, ReceptiveField, Window

Evaluate = Callable[[Window, Sequence[Tensor]], list[Tensor]]
"""Is given some rows and the source's consecutive bands with them, and gives those rows of the results."""


class _Step(NamedTuple):
    node: LazyMap
    operation: Operation
    last_reads: list[LazyMap]
    """The maps that no later step reads."""


class Inlined:
    """The maps `results`, of which each row follows from the same row of `source`."""

    def __init__(self, source: LazyMap, results: Sequence[LazyMap], nodes: Sequence[LazyMap] = ()) -> None:
        self.source = source
        self.results = results
        self.widest_row = max(node.row_bytes for node in (source, *nodes))
        last_readers = {x: node for node in nodes for x, _ in node.inputs if x not in results}
        self._steps = [
            _Step(node, cast(Operation, node.operation), [x for x, reader in last_readers.items() if reader is node])
            for node in nodes
        ]

    @classmethod
    def of(cls, source: LazyMap, results: Sequence[LazyMap]) -> "Inlined | None":
        """None if the results depend on other rows or other maps, or if a hook might see rows twice."""
        nodes: list[LazyMap] = []

        def follows(node: LazyMap) -> bool:
            if node is source or node in nodes:
                return True
            if node.operation is None or node.reductions or node.operation.takes_pieces:
                return False
            if not all(field == ReceptiveField() and follows(x) for x, field in node.inputs):
                return False
            nodes.append(node)
            return True

        if source.graph.splits_hooked_layers or not all(map(follows, results)):
            return None
        return cls(source, results, nodes)

    def open(self) -> Evaluate:
        kernels = [step.operation.open() for step in self._steps]

        def evaluate(window: Window, pieces: Sequence[Tensor]) -> list[Tensor]:
            bands = {self.source: join(pieces, -2)}
            for step, kernel in zip(self._steps, kernels):
                bands[step.node] = kernel(window, *(bands[x] for x, _ in step.node.inputs))
                for x in step.last_reads:
                    del bands[x]
            return [bands[result] for result in self.results]

        return evaluate

    def peak(self, window: Window) -> float:
        """The bytes of evaluating those rows, with the joined source and the results."""
        rows = window.stop - window.start
        live: float = rows * self.source.row_bytes
        peak = live
        for step in self._steps:
            live += rows * step.node.row_bytes
            peak = max(peak, live + step.operation.workspace(window))
            live -= rows * sum(x.row_bytes for x in step.last_reads)
        return peak

    def result_bytes(self, window: Window) -> int:
        return (window.stop - window.start) * sum(result.row_bytes for result in self.results)
