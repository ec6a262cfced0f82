"""Autograd for kernels that save less than torch's would, and work out the rest again in the backward pass."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .tensors import without_autocast
from .torch_private import version_of

Formula = Callable[..., Tensor]


def saving_only_inputs(forward: Formula, formula: Formula, *inputs: Tensor | None) -> Tensor:
    """`forward(*inputs)`, with the gradients of `formula(*inputs)`, which has the same value."""
    return _Recomputed.apply(forward, formula, *inputs)


def saving_no_input(weight: Tensor, prepared: Tensor, prepare: Callable[[], Tensor]) -> Any:
    """Around a convolution with the frozen `weight`, laid out as `prepared`: autograd then saves no tensor.

    The input's gradient needs only the input's shape, and the weight, which `prepare` lays out again.
    """
    storage, version = weakref.ref(prepared.untyped_storage()), version_of(weight)

    def pack(saved: Tensor) -> tuple[Any, ...]:
        is_weight = saved.untyped_storage() is storage()
        return is_weight, saved.shape, saved.stride(), saved.storage_offset(), saved.dtype, saved.device

    def unpack(packed: tuple[Any, ...]) -> Tensor:
        is_weight, shape, strides, offset, dtype, device = packed
        if not is_weight:
            return torch.empty((), dtype=dtype, device=device).expand(shape)
        if version_of(weight) != version:
            raise RuntimeError("A weight that the backward pass needs was changed in place after the forward pass.")
        return prepare().as_strided(shape, strides, offset)

    return torch.autograd.graph.saved_tensors_hooks(pack, unpack)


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
