"""Keeps a call's decisions the same when the caller's `torch.utils.checkpoint` runs the call a second time.

The second run must save the same tensors as the first. But it happens in the backward pass, when another amount of
memory is free, and on a GPU in a thread that does not see `vaezoo.backend`.
"""

import weakref
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from .torch_private import enclosing_checkpoint

T = TypeVar("T")
_decisions = weakref.WeakKeyDictionary[Any, dict[str, list[Any]]]()
"""By torch's record of one checkpoint, and then by topic: what its forward pass decided, in order."""
_unrepeated = weakref.WeakKeyDictionary[Any, dict[tuple[int, str], list[Any]]]()
"""By the same record, and then by recomputation and topic: the decisions that it has yet to repeat."""


def as_in_forward_pass(topic: str, decide: Callable[[], T]) -> T:
    """`decide()`. While a checkpoint recomputes, it is the next decision on that topic of the forward pass."""
    checkpoint = enclosing_checkpoint() if torch.is_grad_enabled() else None
    if checkpoint is None:
        return decide()
    decisions = _decisions.setdefault(checkpoint.record, {}).setdefault(topic, [])
    if checkpoint.recomputation is None:
        decisions.append(decide())
        return decisions[-1]
    recomputations = _unrepeated.setdefault(checkpoint.record, {})
    unrepeated = recomputations.setdefault((checkpoint.recomputation, topic), list(decisions))
    return unrepeated.pop(0) if unrepeated else decide()
