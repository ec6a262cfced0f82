"""`torch.compile`, with graphs and a limit on recompiling of its own for each compiled function."""

import inspect
import itertools
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .torch_private import pytree, recompiling_up_to

RECOMPILE_LIMIT = 64
"""A model meets several kinds of chunk, each with and without gradients, which soon makes Dynamo's usual 8 graphs."""
_copies = itertools.count()


class CompiledSteps:
    """The compiled forms of `functions`, for one model. A copy or a pickle compiles afresh."""

    def __init__(self, functions: dict[str, Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._recipe = functions, args, kwargs
        self._compiled = {name: compiled_apart(fn, *args, **kwargs) for name, fn in functions.items()}
        self.uses_inductor = kwargs.get("backend", "inductor") == "inductor"
        self._uses_cuda_graphs = (
            kwargs.get("mode") in ("reduce-overhead", "max-autotune")
            or kwargs.get("backend") == "cudagraphs"
            or (kwargs.get("options") or {}).get("triton.cudagraphs")
        )

    def __getitem__(self, name: str) -> Callable[..., Any]:
        compiled = self._compiled[name]
        if not self._uses_cuda_graphs:
            return compiled
        # The next replay of a CUDA graph writes over its results, which are the next chunk's cache and the caller's.
        return lambda *inputs, **keywords: pytree.tree_map_only(Tensor, torch.clone, compiled(*inputs, **keywords))

    def __reduce__(self) -> tuple[Any, ...]:
        return CompiledSteps, self._recipe


def compiled_apart(fn: Any, *args: Any, **kwargs: Any) -> Callable[..., Any]:
    """Dynamo limits recompiles for each code object, and notes changing sizes for each name. A copy shares neither."""
    code = fn.__code__.replace(co_name=f"{fn.__name__}_{next(_copies)}")
    copy = types.FunctionType(code, fn.__globals__, fn.__name__, fn.__defaults__, fn.__closure__)
    if "recompile_limit" in inspect.signature(torch.compile).parameters:
        return torch.compile(copy, *args, **{"recompile_limit": RECOMPILE_LIMIT, **kwargs})
    compiled = torch.compile(copy, *args, **kwargs)

    def with_settings(*inputs: Any, **keywords: Any) -> Any:
        with recompiling_up_to(RECOMPILE_LIMIT):
            return compiled(*inputs, **keywords)

    return with_settings
