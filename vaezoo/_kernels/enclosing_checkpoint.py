"""Keeps a call's decisions the same when the caller's `torch.utils.checkpoint` runs the call a second time.

The second run must save the same tensors as the first. But it happens in the backward pass, when another amount of
memory is free, and on a GPU in a thread that does not see `vaezoo.backend`.
"""

import inspect
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.utils.checkpoint

from .torch_private import innermost_pack_hook

T = TypeVar("T")
_decisions = weakref.WeakKeyDictionary[Any, dict[str, list[Any]]]()
"""By torch's record of one checkpoint, and then by topic: what its forward pass decided, in order."""
_unrepeated = weakref.WeakKeyDictionary[Any, dict[str, list[Any]]]()
"""The same by the pack hook of one recomputation: the decisions that it has yet to repeat."""


def as_in_forward_pass(topic: str, decide: Callable[[], T]) -> T:
    """`decide()`. While a checkpoint recomputes, it is the next decision on that topic of the forward pass."""
    hook = innermost_pack_hook() if torch.is_grad_enabled() else None
    if hook is None:
        return decide()
    pack = inspect.unwrap(hook)
    variables = _closure_of_checkpoint_hook(pack)
    if "frame" in variables:
        decision = decide()
        _decisions.setdefault(variables["frame"], {}).setdefault(topic, []).append(decision)
        return decision
    if "target_frame_ref" in variables:
        earlier = _decisions.get(variables["target_frame_ref"](), {}).get(topic, [])
        unrepeated = _unrepeated.setdefault(pack, {}).setdefault(topic, list(earlier))
        if unrepeated:
            return unrepeated.pop(0)
    return decide()


def _closure_of_checkpoint_hook(pack: Any) -> dict[str, Any]:
    """Only the hook's closure tells which checkpoint it belongs to. Empty for any other kind of hook."""
    if getattr(pack, "__module__", None) != torch.utils.checkpoint.__name__:
        return {}
    return {name: cell.cell_contents for name, cell in zip(pack.__code__.co_freevars, pack.__closure__ or ())}
