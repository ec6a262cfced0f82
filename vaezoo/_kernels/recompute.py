"""Autograd for a kernel that saves only its inputs, and works out the rest again in the backward pass."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .tensors import without_autocast

Formula = Callable[..., Tensor]


def saving_only_inputs(forward: Formula, formula: Formula, *inputs: Tensor | None) -> Tensor:
    """`forward(*inputs)`, with the gradients of `formula(*inputs)`, which has the same value."""
    return _Recomputed.apply(forward, formula, *inputs)


def gradients_of(
    formula: Formula, inputs: Sequence[Tensor | None], grad: Tensor, needed: Sequence[bool] | None = None
) -> list[Any]:
    """For a backward pass: those of the `needed` inputs, or of all.

    They have a graph if a higher derivative is wanted.
    """
    higher, needed = torch.is_grad_enabled(), needed or [x is not None for x in inputs]
    with torch.enable_grad(), without_autocast(grad.device):
        # Aliases keep apart the gradients of two inputs of which one was computed from the other.
        # `view_as` would change the stride of a batch of one, and torch would then no longer see channels-last.
        inputs = [
            x if x is None or not need else x[...] if x.requires_grad else x.detach().requires_grad_()
            for x, need in zip(inputs, needed)
        ]
        wanted: Any = [x for x, need in zip(inputs, needed) if need]
        found = iter(torch.autograd.grad(formula(*inputs), wanted, grad, create_graph=higher))
    return [next(found) if need else None for need in needed]


class _Recomputed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, forward: Formula, formula: Formula, *inputs: Tensor | None) -> Tensor:
        ctx.formula = formula
        ctx.save_for_backward(*inputs)
        return forward(*inputs)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        return None, None, *gradients_of(ctx.formula, ctx.saved_tensors, grad, ctx.needs_input_grad[2:])
