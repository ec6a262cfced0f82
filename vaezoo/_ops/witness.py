"""Watches other people's code in a pass that the backward pass will run again, so that no gradient is silently wrong.

Three things can go wrong with such code, and the witness sees to each:

- It uses a trainable tensor that is none of the model's. The witness finds that tensor, so that it gets its gradient.
- It hands an activation to the loss, as a feature loss does. If autograd did not record the pass, that activation's
  backward pass raises.
- It does something else the second time. The witness notes each result's ingredients, and raises on a difference.
  That check involves no rounding, so it is as sharp in bfloat16 as in float64.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node

from .._errors import cannot_rerun
from .._kernels import torch_private
from .._kernels.torch_private import pytree
from .ingredients import Ingredients, tensors_in, traced_call


class Witness:
    """Lives as long as one call's backward pass may come. `paths` names the modules to watch."""

    def __init__(self, paths: Mapping[nn.Module, str]) -> None:
        self.paths = dict(paths)
        self.trainables: dict[int, Tensor] = {}
        """The trainable leaves that the watched modules have used, by id."""
        self.user_of_outer_graph: str | None = None
        """The path of a module that has used a tensor with a graph from before its call."""
        self.user_of_other_activations: str | None = None
        """The path of a module that has used an activation from another module's call, or from an earlier chunk."""
        self._ingredients: dict[nn.Module, set[Ingredients]] = {}
        self._anchor: list[Tensor] = []

    def follows_from(self, tensors: Iterable[Tensor]) -> None:
        """In a pass that autograd does not record: every activation from now on depends on `tensors`."""
        with torch.enable_grad():
            self._anchor = [_Anchor.apply(*self._anchor, *tensors)]

    def end_forward_pass(self) -> None:
        self._anchor = []

    def first_run(self, module: nn.Module, inputs: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
        if torch.is_grad_enabled():
            result, ingredients = traced_call(module, inputs, keywords)
        else:
            result, ingredients = self._first_run_unrecorded(module, inputs, keywords)
        self._ingredients.setdefault(module, set()).add(ingredients)
        return result

    def rerun(self, module: nn.Module, inputs: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
        result, ingredients = traced_call(module, inputs, keywords)
        if ingredients not in self._ingredients.get(module, {ingredients}):
            raise cannot_rerun(f"the code on {self.paths[module]} now computes something else than in the forward pass")
        return result

    def _first_run_unrecorded(
        self, module: nn.Module, inputs: Sequence[Any], keywords: Mapping[str, Any]
    ) -> tuple[Any, Ingredients]:
        """Autograd records this one module, from a tripwire on its inputs on. The pass goes on without that graph."""
        path = self.paths[module]
        sources = [*self._anchor, *self.trainables.values()]
        first_node_number = torch_private.next_node_number()

        def behind_tripwire(tensor: Tensor) -> Tensor:
            return _Tripwire.apply(path, [tensor], *sources) if tensor.is_floating_point() else tensor

        with torch.enable_grad():
            inputs, keywords = pytree.tree_map_only(Tensor, behind_tripwire, (inputs, keywords))
            result, ingredients = traced_call(module, inputs, keywords)
        for node in _nodes_behind(tensors_in(result)):
            self._note_source(path, node, is_older=torch_private.number_of(node) < first_node_number)
        return pytree.tree_map_only(Tensor, Tensor.detach, result), ingredients

    def _note_source(self, path: str, node: Node, is_older: bool) -> None:
        if hasattr(node, "variable"):
            self.trainables[id(node.variable)] = node.variable
        elif is_older and _is_tripwire(node):
            self.user_of_other_activations = path
        elif is_older:
            self.user_of_outer_graph = path


class _Anchor(torch.autograd.Function):
    """One empty tensor that depends on many."""

    @staticmethod
    def forward(ctx: Any, *tensors: Tensor) -> Tensor:
        return torch.empty(0, device="cpu")


class _Tripwire(torch.autograd.Function):
    """An activation depends on `sources`, but no graph says how. So a gradient that arrives here raises."""

    @staticmethod
    def forward(ctx: Any, path: str, boxed_activation: list[Tensor], *sources: Tensor) -> Tensor:
        ctx.tripwire_of = path
        return boxed_activation[0].detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> None:  # type: ignore[override]
        raise cannot_rerun(f"the loss uses an activation that the code on {ctx.tripwire_of} took from the forward pass")


def _is_tripwire(node: Node) -> bool:
    return hasattr(node, "tripwire_of")


def _nodes_behind(tensors: Iterable[Tensor]) -> Iterator[Node]:
    """Each node of the graph of `tensors`, as far back as the tripwires."""
    waiting = [tensor.grad_fn for tensor in tensors]
    seen: set[Node] = set()
    while waiting:
        node = waiting.pop()
        if node is None or node in seen:
            continue
        seen.add(node)
        yield node
        if not _is_tripwire(node):
            waiting += [source for source, _ in node.next_functions]
