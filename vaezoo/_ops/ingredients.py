"""Notes what other people's code puts into a module's result, so that two calls can be compared exactly."""

import functools
import os
import sys
import weakref
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from .._kernels import torch_private
from .._kernels.torch_private import pytree

Ingredients = frozenset[Hashable]
"""The torch calls that other people's code made on the way to a tensor, with their numbers and outside tensors."""

_NONE: Ingredients = frozenset()
_TORCH_FOLDER = os.path.dirname(torch.__file__) + os.sep
_TORCH_PARAMETRIZATIONS_FOLDER = os.path.dirname(nn.utils.__file__) + os.sep
_OUR_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep


def traced_call(module: nn.Module, inputs: Sequence[Any], keywords: Mapping[str, Any]) -> tuple[Any, Ingredients]:
    """The module's result, and its ingredients. Those of a hook that only watches are empty."""
    tracer = _uncompiled_tracer()(tensors_in((inputs, keywords)))
    with tracer:
        result = module(*inputs, **keywords)
    return result, tracer.given_to_our_code | tracer.ingredients_of(tensors_in(result))


@functools.cache
def _uncompiled_tracer() -> "type[_Tracer]":
    """A hook may call compiled code, and the compiler must not trace our method into it.

    The class is made on first use, since saying so imports the compiler.
    """
    return type("_Tracer", (_Tracer,), {"__torch_function__": torch.compiler.disable(_Tracer.__torch_function__)})


def tensors_in(value: object) -> list[Tensor]:
    if isinstance(value, Tensor):
        return [value]
    return [leaf for leaf in pytree.tree_leaves(value) if isinstance(leaf, Tensor)]


class _OutsideTensor:
    """Equals another only for the same tensor with the same values. Holding the tensor keeps its id from reuse."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor = tensor
        self._key = id(tensor), torch_private.version_of(tensor)

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _OutsideTensor) and self._key == other._key


class _Tracer(TorchFunctionMode):
    """Hands each tensor's ingredients on to the tensors that other people's code computes from it."""

    def __init__(self, inputs: Iterable[Tensor]) -> None:
        super().__init__()
        self.given_to_our_code = _NONE
        """The ingredients of whatever our own layers were given. All of them count as the result's."""
        self._first_node_number = torch_private.next_node_number()
        self._has_seen_other_code = False
        self._notes: dict[int, tuple[weakref.ref[Tensor], Ingredients]] = {}
        """By the id of each tensor that was made inside the call. The reference tells if the id has gone to another."""
        for tensor in inputs:
            self._note(tensor, _NONE)

    def ingredients_of(self, tensors: Iterable[Tensor]) -> Ingredients:
        return _NONE.union(*(self._noted(tensor) or _NONE for tensor in tensors))

    def __torch_function__(
        self, function: Callable[..., Any], types: object, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if _is_called_by_other_code(sys._getframe(1)):
            return self._call_of_other_code(function, args, kwargs or {})
        # A hooked block makes thousands of these calls, so this way is short.
        if self._has_seen_other_code:
            self.given_to_our_code |= self.ingredients_of(_shallow_tensors((*args, *(kwargs or {}).values())))
        result = function(*args, **(kwargs or {}))
        for tensor in _shallow_tensors([result]):
            if not args or tensor is not args[0]:
                self._note(tensor, _NONE)
        return result

    def _call_of_other_code(self, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        self._has_seen_other_code = True
        arguments = pytree.tree_leaves((args, kwargs))
        tensors = tensors_in(arguments)
        this_call = (getattr(function, "__name__", ""), *map(self._described, arguments))
        ingredients = self.ingredients_of(tensors) | {this_call}
        versions = [torch_private.version_of(tensor) for tensor in tensors]
        result = function(*args, **kwargs)
        for tensor, version in zip(tensors, versions):
            if torch_private.version_of(tensor) != version:
                self._note_change_in_place(tensor, ingredients)
        for tensor in tensors_in(result):
            if not any(tensor is argument for argument in tensors):
                self._note(tensor, ingredients)
        return result

    def _note_change_in_place(self, tensor: Tensor, ingredients: Ingredients) -> None:
        for changed in (tensor, torch_private.base_of_view(tensor)):
            if changed is not None and self._is_made_inside(changed):
                self._note(changed, self.ingredients_of([changed]) | ingredients)

    def _note(self, tensor: Tensor, ingredients: Ingredients) -> None:
        self._notes[id(tensor)] = weakref.ref(tensor), ingredients

    def _noted(self, tensor: Tensor) -> Ingredients | None:
        reference, ingredients = self._notes.get(id(tensor), (None, None))
        return ingredients if reference is not None and reference() is tensor else None

    def _described(self, argument: object) -> Hashable:
        if isinstance(argument, Tensor):
            return None if self._is_made_inside(argument) else _OutsideTensor(argument)
        if isinstance(argument, slice | float):  # A slice has no hash, and NaN does not equal itself.
            return repr(argument)
        return argument if isinstance(argument, int | str) else None

    def _is_made_inside(self, tensor: Tensor) -> bool:
        if self._noted(tensor) is not None:
            return True
        # An autograd function makes its results without any call that this mode sees.
        return tensor.grad_fn is not None and torch_private.number_of(tensor.grad_fn) >= self._first_node_number


def _shallow_tensors(values: Iterable[object]) -> list[Tensor]:
    """The tensors among `values`, and directly inside their lists and tuples."""
    found: list[Tensor] = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif type(value) in (list, tuple):
            found += [item for item in value if isinstance(item, Tensor)]  # type: ignore[attr-defined]
    return found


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
