"""Compiles a model's steps. The loop over chunks stays in Python, so graphs do not grow with a clip's length."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._cache import Cache
from .._kernels.compiling import compiled_apart
from .._kernels.cpu.fused import fused_backend


class CompiledSteps:
    """The compiled forms of `functions`, for one model. A copy or a pickle compiles afresh."""

    def __init__(self, functions: dict[str, Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._recipe = functions, args, kwargs
        self._compiled = {name: compiled_apart(fn, *args, **kwargs) for name, fn in functions.items()}
        self.cpu_kernels = fused_backend(kwargs) if kwargs.get("backend", "inductor") == "inductor" else None
        """Without gradients a CPU is fastest in bands, so there Inductor compiles the kernels and not the step."""

    def __getitem__(self, name: str) -> Callable[..., Any]:
        return self._compiled[name]

    def __reduce__(self) -> tuple[Any, ...]:
        return CompiledSteps, self._recipe


def as_input(chunk: Tensor, cache: Cache | None, growing_entries: tuple[str, ...]) -> Tensor:
    """A chunk as a compiled step takes it. A slice keeps the clip's strides, so a new clip length would recompile."""
    chunk = chunk.clone(memory_format=torch.contiguous_format)
    for key, tensor in {"": chunk, **(cache or {})}.items():
        if key.endswith(growing_entries):
            torch._dynamo.maybe_mark_dynamic(tensor, 2)
        else:
            torch._dynamo.mark_static(tensor, list(range(1, tensor.ndim - 2)))
    return chunk
