"""Gradients of a pass that ran within a budget, and so recorded none: the backward pass runs the model again.

The rerun must equal the forward pass. Whatever would make it differ raises an error instead.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .._errors import RerunError
from .mode import Mode
from .request import Request
from .survey import survey

Flat = Callable[..., Sequence[Tensor]]
SAMPLED_VALUES = 4096
_ADVICE = "Train without max_memory and group; vae.set_checkpointing(True) saves memory too."


def with_deferred_gradient(request: Request, lean: Flat, rerun: Flat, inputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
    """`lean(*inputs)`, which records no gradient. A backward pass, if one comes, differentiates `rerun(*inputs)`."""
    weights = [p for module in request.modules.values() for p in module.parameters() if p.requires_grad]
    return _Deferred.apply(_Forward(request, rerun, weights), lean, *inputs, *weights)


class _Forward:
    """What the model was like in the forward pass."""

    def __init__(self, request: Request, rerun: Flat, weights: list[nn.Parameter]) -> None:
        self.roots, self.rerun, self.weights = request.modules, rerun, weights
        self.mode, self.signature = Mode.current(request.device), request.survey.signature()
        self.random_layer, self.versions = request.survey.random_layer, self._versions()
        self.sample = torch.empty(0)

    def _versions(self) -> dict[str, tuple[int, int]]:
        named = (pair for name, root in self.roots.items() for pair in root.named_parameters(name))
        return {name: (id(weight), 0 if weight.is_inference() else weight._version) for name, weight in named}

    def check(self) -> None:
        if torch.is_grad_enabled():
            raise RerunError(f"A call with max_memory or group has no second derivative. {_ADVICE}")
        if self.random_layer is not None:
            raise _cannot_rerun(f"{self.random_layer} drops values at random in training mode")
        versions = self._versions()
        if changed := [name for name, version in self.versions.items() if versions.get(name) != version]:
            raise _cannot_rerun(f"{changed[0]} was changed after the forward pass")
        if survey(self.roots).signature() != self.signature:
            raise _cannot_rerun("its layers, hooks, adapters or training mode were changed after the forward pass")
        if any(weight._backward_hooks for weight in self.weights):
            raise _cannot_rerun("a weight has a gradient hook, which would then run twice")

    def run_again(self, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        # A batch norm in training mode has already updated its statistics. It may update copies now.
        owners = [module for root in self.roots.values() for module in root.modules() if module.training]
        buffers = [(module, name, value) for module in owners for name, value in module.named_buffers(recurse=False)]
        for module, name, value in buffers:
            setattr(module, name, value.clone())
        try:
            with self.mode.entered():
                outputs = self.rerun(*inputs)
        finally:
            for module, name, value in buffers:
                setattr(module, name, value)
        sample, tolerance = _sample(outputs[0]), 1e-3 if outputs[0].itemsize >= 4 and outputs[0].is_cpu else 0.1
        if not sample.is_meta and (sample - self.sample).norm() > tolerance * self.sample.norm():
            raise _cannot_rerun("it now gives other values than in the forward pass")
        known = {id(tensor) for tensor in (*inputs, *self.weights)}
        if any(id(leaf) not in known for leaf in _leaves(outputs)):
            raise _cannot_rerun("a hook or a layer uses a trainable tensor that is none of the model's weights")
        return outputs


class _Deferred(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, forward: _Forward, lean: Flat, *tensors: Tensor) -> tuple[Tensor, ...]:
        inputs = tensors[: len(tensors) - len(forward.weights)]
        outputs = tuple(lean(*inputs))
        ctx.forward_pass, forward.sample = forward, _sample(outputs[0])
        ctx.save_for_backward(*inputs)
        ctx.set_materialize_grads(False)
        return outputs

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        forward, needed = ctx.forward_pass, ctx.needs_input_grad[2:]
        forward.check()
        inputs = [x.detach().requires_grad_(need) for x, need in zip(ctx.saved_tensors, needed)]
        pairs = [(y, grad) for y, grad in zip(forward.run_again(inputs), grads) if grad is not None and y.requires_grad]
        wanted = [x for x, need in zip([*inputs, *forward.weights], needed) if need]
        found = iter(torch.autograd.grad([y for y, _ in pairs], wanted, [g for _, g in pairs], allow_unused=True))
        return None, None, *(next(found) if need else None for need in needed)


def _sample(y: Tensor) -> Tensor:
    return y.detach().flatten()[:: y.numel() // SAMPLED_VALUES | 1].to(torch.float32, copy=True)


def _leaves(outputs: Sequence[Tensor]) -> Iterator[Tensor]:
    """The tensors that a backward pass from `outputs` would give gradients to."""
    waiting: list[Any] = [y.grad_fn for y in outputs]
    seen = set()
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            yield from [node.variable] if hasattr(node, "variable") else ()
            waiting += [source for source, _ in node.next_functions]


def _cannot_rerun(cause: str) -> RerunError:
    return RerunError(
        f"The backward pass of a call with max_memory or group runs the model again, but {cause}. {_ADVICE}"
    )
