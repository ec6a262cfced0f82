"""Compiles a model's steps. The loop over chunks stays in Python, so graphs do not grow with a clip's length."""

import inspect
import itertools
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._cache import Cache

_copies = itertools.count()


class CompiledSteps:
    """The compiled forms of `functions`, for one model. A copy or a pickle compiles afresh."""

    def __init__(self, functions: dict[str, Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._recipe = functions, args, kwargs
        # A model meets several kinds of chunk, each with and without gradients, which soon makes the usual 8 graphs.
        if "recompile_limit" in inspect.signature(torch.compile).parameters:
            kwargs = {"recompile_limit": 64} | kwargs
        self._compiled = {name: torch.compile(_own_copy(fn), *args, **kwargs) for name, fn in functions.items()}

    def __getitem__(self, name: str) -> Callable[..., Any]:
        return self._compiled[name]

    def __reduce__(self) -> tuple[Any, ...]:
        return CompiledSteps, self._recipe


def _own_copy(fn: Any) -> Any:
    """Dynamo limits recompiles per code object, and notes changing sizes per name. Models must share neither."""
    code = fn.__code__.replace(co_name=f"{fn.__name__}_{next(_copies)}")
    return types.FunctionType(code, fn.__globals__, fn.__name__, fn.__defaults__, fn.__closure__)


def as_input(chunk: Tensor, cache: Cache | None) -> Tensor:
    """A chunk as a compiled step takes it. A slice keeps the clip's strides, so a new clip length would recompile."""
    chunk = chunk.clone(memory_format=torch.contiguous_format)
    for tensor in (chunk, *(cache or {}).values()):
        torch._dynamo.mark_static(tensor, list(range(1, tensor.ndim - 2)))
    return chunk
