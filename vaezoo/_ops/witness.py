"""Watches other people's code in a pass that the backward pass will run again, so that no gradient is silently wrong.

Three things can go wrong with such code, and the witness sees to each:

- It uses a trainable tensor that is none of the model's. The witness finds that tensor, so that it gets its gradient.
- It hands an activation to the loss, as a feature loss does. If autograd did not record the pass, that activation's
  backward pass raises.
- It does something else the second time. The witness notes what went into each result, and raises on a difference.
  That check involves no rounding, so it is as sharp in bfloat16 as in float64.
"""

import os
import sys
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from .._errors import cannot_rerun
from .._kernels import torch_private
from .._kernels.torch_private import pytree

Ingredients = frozenset[Hashable]
"""The torch calls that other people's code made on the way to a tensor, with their numbers and outside tensors."""

_TORCH_FOLDER = os.path.dirname(torch.__file__) + os.sep
_TORCH_PARAMETRIZATIONS_FOLDER = os.path.dirname(nn.utils.__file__) + os.sep
_OUR_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep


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
            result, ingredients = _traced(module, inputs, keywords)
        else:
            result, ingredients = self._first_run_unrecorded(module, inputs, keywords)
        self._ingredients.setdefault(module, set()).add(ingredients)
        return result

    def rerun(self, module: nn.Module, inputs: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
        result, ingredients = _traced(module, inputs, keywords)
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
            result, ingredients = _traced(module, inputs, keywords)
        for node in _nodes_behind(_tensors_in(result)):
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


def _tensors_in(value: object) -> list[Tensor]:
    return [leaf for leaf in pytree.tree_leaves(value) if isinstance(leaf, Tensor)]


def _traced(module: nn.Module, inputs: Sequence[Any], keywords: Mapping[str, Any]) -> tuple[Any, Ingredients]:
    """The module's result, and its ingredients. Those of a hook that only watches are empty."""
    tracer = _IngredientTracer(_tensors_in((inputs, keywords)))
    with tracer:
        result = module(*inputs, **keywords)
    return result, frozenset().union(*map(tracer.ingredients_of, _tensors_in(result)))


class _OutsideTensor:
    """Equals another only for the same tensor with the same values. Holding the tensor keeps its id from reuse."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor = tensor
        self._key = id(tensor), torch_private.version_of(tensor)

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _OutsideTensor) and self._key == other._key


class _IngredientTracer(TorchFunctionMode):
    """Hands each tensor's ingredients on to the tensors that are computed from it."""

    def __init__(self, inputs: Iterable[Tensor]) -> None:
        super().__init__()
        self._first_node_number = torch_private.next_node_number()
        self._by_tensor = WeakIdKeyDictionary({tensor: frozenset() for tensor in inputs})

    def ingredients_of(self, tensor: Tensor) -> Ingredients:
        return self._by_tensor.get(tensor, frozenset())

    @torch.compiler.disable  # A hook may call compiled code, and the compiler must not trace this method into it.
    def __torch_function__(
        self, function: Callable[..., Any], types: object, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        arguments = pytree.tree_leaves((args, kwargs or {}))
        tensors = _tensors_in(arguments)
        ingredients = frozenset().union(*map(self.ingredients_of, tensors))
        if _is_called_by_other_code(sys._getframe(1)):
            ingredients |= {(getattr(function, "__name__", ""), *map(self._described, arguments))}
        versions = [torch_private.version_of(tensor) for tensor in tensors]
        result = function(*args, **(kwargs or {}))
        for tensor, version in zip(tensors, versions):
            if torch_private.version_of(tensor) != version:
                self._note_change_in_place(tensor, ingredients)
        for tensor in _tensors_in(result):
            if not any(tensor is argument for argument in tensors):
                self._by_tensor[tensor] = ingredients
        return result

    def _note_change_in_place(self, tensor: Tensor, ingredients: Ingredients) -> None:
        for changed in (tensor, torch_private.base_of_view(tensor)):
            if changed is not None and self._is_made_inside(changed):
                self._by_tensor[changed] = self.ingredients_of(changed) | ingredients

    def _described(self, argument: object) -> Hashable:
        if isinstance(argument, Tensor):
            return None if self._is_made_inside(argument) else _OutsideTensor(argument)
        if isinstance(argument, slice | float):  # A slice has no hash, and NaN does not equal itself.
            return repr(argument)
        return argument if isinstance(argument, int | str) else None

    def _is_made_inside(self, tensor: Tensor) -> bool:
        if tensor in self._by_tensor:
            return True
        # An autograd function makes its results without any call that this mode sees.
        return tensor.grad_fn is not None and torch_private.number_of(tensor.grad_fn) >= self._first_node_number


def _is_called_by_other_code(frame: FrameType | None) -> bool:
    """True if the nearest caller outside torch is not vaezoo. torch's parametrizations count as other code."""
    while frame is not None:
        file = frame.f_code.co_filename
        if file.startswith(_TORCH_PARAMETRIZATIONS_FOLDER):
            return True
        if not file.startswith(_TORCH_FOLDER):
            return not file.startswith(_OUR_FOLDER)
        frame = frame.f_back
    return False
