"""Counts the memory of a pass on whole tensors without running it."""

import weakref
from dataclasses import dataclass

from .graph import Graph, LazyMap, Reduction, Window


@dataclass(eq=False)
class ByteCounter(Graph):
    """A graph that keeps no node.

    Each counts for as long as Python holds it, exactly as a tensor in its place would.
    """

    dry: bool = True
    live: int = 0
    peak: int = 0
    made: int = 0
    """The bytes of all the maps together."""
    prepared: int = 0
    """The bytes of all the prepared weights together."""

    banded = False

    def add(self, node: LazyMap | Reduction) -> None:
        if isinstance(node, Reduction):
            source = node.source.nbytes
            size = source if node.part_bytes is None else node.part_bytes + int(node.part_share * source)
            workspace = node.copies * source + (0 if node.part_bytes is None else 4 * size)
            del node.source
        elif node.operation is None:
            size, workspace = 0 if node.tensor is not None else node.nbytes, 0
        else:
            field = node.inputs[0][1] if node.inputs else None
            low, high = field.rows(0, node.shape[-2]) if field else (0, 0)
            window = Window(0, node.shape[-2], -low, max(0, high - node.inputs[0][0].shape[-2]) if field else 0)
            size, workspace = node.nbytes, node.operation.prepared_bytes + node.operation.workspace(window)
            self.prepared += node.operation.prepared_bytes
            node.operation, node.inputs, node.reductions = None, (), ()
        self.live += size
        self.made += size
        self.peak = max(self.peak, self.live + int(workspace))
        weakref.finalize(node, self._free, size)

    def _free(self, size: int) -> None:
        self.live -= size
