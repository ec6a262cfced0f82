"""Window attention under autograd, which saves only its inputs. The backward pass takes one slab at a time."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from . import counting
from .interface import Backend
from .recompute import gradients_of
from .select import select
from .tensors import empty_channels_last, needs_grad, wide_dtype
from .torch import window_attention as formulas
from .torch_private import is_exporting, is_transformed

Differentiate = Callable[[Callable[..., Tensor], Sequence[Tensor], Tensor], Sequence[Tensor]]
"""Is given a function, its inputs and its result's gradient, and gives the inputs' gradients."""
BACKWARD_WORKSPACES = 3
"""A slab's backward pass holds the slab's copies, their gradients, and those of its boxes before they are summed."""


def attend(
    backend: Backend, x: Tensor, keys: Tensor, values: Tensor, window: Sequence[int], head: int, first_row: int
) -> Tensor:
    """`backend.window_attention`, in whichever way autograd or a compiler has to follow it."""
    is_compiled = torch.compiler.is_compiling() and not is_exporting()
    if is_compiled or (needs_grad(x, keys, values) and not _follows_the_formula()):
        return _WindowAttention.apply(x, keys, values, list(window), head, first_row)
    return _forward(backend, x, keys, values, window, head, first_row)


def _follows_the_formula() -> bool:
    return is_exporting() or torch.jit.is_tracing() or is_transformed()


def _forward(
    backend: Backend, x: Tensor, keys: Tensor, values: Tensor, window: Sequence[int], head: int, first_row: int
) -> Tensor:
    if (device := counting.device()) is not None:
        y = _blank(x)
        _allocate(x, backend.window_attention.workspace(x.dtype, **_sizes(x, device, window, head)))
        return y
    return backend.window_attention.run(x, keys=keys, values=values, window=window, head=head, first_row=first_row)


def _forward_on_usual_backend(x: Tensor, *others: Any) -> Tensor:
    return _forward(select(x.device, x.dtype).backend, x, *others)


def _gradients(
    differentiate: Differentiate,
    grad: Tensor,
    x: Tensor,
    keys: Tensor,
    values: Tensor,
    window: Sequence[int],
    head: int,
    first_row: int,
) -> tuple[Tensor, Tensor, Tensor]:
    of_queries = _blank(x)
    # A dozen slabs add to each key's gradient, so those are summed in float32.
    of_keys, of_values = (_blank(keys, wide_dtype(x.dtype)).zero_() for _ in range(2))
    if (device := counting.device()) is not None:
        _allocate(x, _backward_workspace(x, device, window, head))
    else:
        for slab in formulas.slabs(x, keys, window, first_row):
            inputs = slab.queries_of(x), slab.keys_of(keys), slab.keys_of(values)
            found = differentiate(functools.partial(formulas.attended, slab, head), inputs, slab.queries_of(grad))
            slab.queries_of(of_queries).copy_(found[0])
            slab.keys_of(of_keys).add_(found[1])
            slab.keys_of(of_values).add_(found[2])
            del found
    return of_queries, of_keys.to(x.dtype), of_values.to(x.dtype)


def _inside_an_operator(function: Callable[..., Tensor], inputs: Sequence[Tensor], grad: Tensor) -> Sequence[Tensor]:
    """Plain autograd is switched off there."""
    return torch.func.vjp(function, *inputs)[1](grad)


def _backward_workspace(x: Tensor, device: torch.device, window: Sequence[int], head: int) -> float:
    forward = formulas.window_attention_workspace(x.dtype, **_sizes(x, device, window, head))
    boxes = min(formulas.MOST_BOXES, -(-x.shape[4] // formulas.BOX))
    keys_of_boxes = len(x) * x.shape[1] * boxes * math.prod(size + formulas.BOX - 1 for size in window)
    masks = 8 * formulas.BOX**3 * math.prod(size + formulas.BOX - 1 for size in window)  # Each call keeps its own.
    return BACKWARD_WORKSPACES * forward + (3 * keys_of_boxes + masks) * wide_dtype(x.dtype).itemsize


def _sizes(x: Tensor, device: torch.device, window: Sequence[int], head: int) -> dict[str, Any]:
    return {"device": device, "queries": x.shape, "window": window, "head": head}


def _blank(like: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    return empty_channels_last(like.shape, dtype or like.dtype, like.device)


def _allocate(beside: Tensor, size: float) -> None:
    """Shows a workspace of `size` bytes to whoever counts."""
    beside.new_empty(math.ceil(size), dtype=torch.uint8)


# A compiler would unroll the loop over slabs, so it sees these two as operators.
_ARGUMENTS = "Tensor x, Tensor keys, Tensor values, int[] window, int head, SymInt first_row"
_OPERATORS = torch.library.Library("vaezoo", "FRAGMENT")
_OPERATORS.define(f"attend_in_windows({_ARGUMENTS}) -> Tensor")
_OPERATORS.impl("attend_in_windows", _forward_on_usual_backend, "CompositeExplicitAutograd")
_OPERATORS.impl("attend_in_windows", lambda x, *_: _blank(x), "Meta")
_OPERATORS.define(f"window_gradients(Tensor grad, {_ARGUMENTS}) -> (Tensor, Tensor, Tensor)")
_OPERATORS.impl("window_gradients", functools.partial(_gradients, _inside_an_operator), "CompositeExplicitAutograd")
_OPERATORS.impl("window_gradients", lambda grad, *given: tuple(map(_blank, given[:3])), "Meta")


class _WindowAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, keys: Tensor, values: Tensor, window: list[int], head: int, row: int) -> Tensor:
        ctx.save_for_backward(x, keys, values)
        ctx.settings = window, head, row
        if torch.compiler.is_compiling():
            return torch.ops.vaezoo.attend_in_windows(x, keys, values, window, head, row)
        return _forward_on_usual_backend(x, keys, values, window, head, row)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        if torch.compiler.is_compiling():
            grads = torch.ops.vaezoo.window_gradients(grad, *ctx.saved_tensors, *ctx.settings)
        else:
            grads = _gradients(gradients_of, grad, *ctx.saved_tensors, *ctx.settings)
        return *grads, None, None, None
