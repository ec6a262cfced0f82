"""Ways to watch a call without changing its route."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from vaezoo._kernels.counting import LiveBytes


class Operations(TorchDispatchMode):
    """Records each operator's name and arguments, and the most elements of any result."""

    def __init__(self):
        super().__init__()
        self.calls, self.namespaces, self.largest = [], [], 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        self.calls.append((func.overloadpacket.__name__, args))
        self.namespaces.append(func.namespace)
        if not func.is_view:
            self.largest = max([self.largest, *(t.numel() for t in tree_leaves(result) if hasattr(t, "numel"))])
        return result

    def names_in(self, namespace):
        return [name for (name, _), where in zip(self.calls, self.namespaces) if where == namespace]

    def count(self, name):
        return sum(name in called for called, _ in self.calls)


def peak_of_live_tensors(fn):
    """The most bytes of the tensors that `fn` makes, on the CPU or the meta device, without any workspace."""
    most = 0

    class Counter(LiveBytes):
        def __torch_dispatch__(self, *arguments, **keywords):
            nonlocal most
            result = super().__torch_dispatch__(*arguments, **keywords)
            most = max(most, self.live)
            return result

    with Counter(torch.device("meta")):
        fn()
    return most


class Graphs:
    """A `torch.compile` backend that notes the size of each graph."""

    def __init__(self):
        self.sizes, self.graphs = [], []

    def __call__(self, graph, inputs):
        self.sizes.append(len(graph.graph.nodes))
        self.graphs.append(graph)
        return graph.forward
