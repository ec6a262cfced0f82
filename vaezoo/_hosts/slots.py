"""Keeps our cache in Wan's `feat_cache`: a list that the host makes for each stream, with None in every slot.

The cache lies in the first slot. Each step puts a new one there, so a shallow copy of the list forks the stream.
"""

import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from .._cache import Cache
from .._errors import BudgetError, ShapeError, UsageError
from .._kernels import torch_private
from .._kernels.tensors import is_traced

Slots = list[Any]
Step = Callable[[Cache, bool], tuple[Tensor, Cache]]
"""Takes the cache, and whether it may write over the entries. Gives the output and the next cache."""


@dataclass
class _Checkpointed:
    """For one of the caller's checkpoints. When it runs a step again, the list has long moved on."""

    first_cache: Cache
    """What the list held when the checkpoint began."""
    recomputed: dict[int, Cache] = field(default_factory=dict)
    """By recomputation, what stands in for the list's content."""


class _Stream(dict[str, Tensor]):
    """A cache in a slot."""

    checkpoints: "weakref.WeakKeyDictionary[Any, _Checkpointed] | None" = None
    """By torch's record of each checkpoint in which the stream took a step."""
    backward_pass: int | None = None
    """The number of the backward pass that made this cache, if one did."""


class _Lost(dict[str, Tensor]):
    """Lies in the slot while a step writes over the cache, and stays there if that step fails."""


def is_fresh(slots: Slots) -> bool:
    return all(slot is None for slot in slots)


def is_ours(slots: Slots) -> bool:
    return len(slots) > 0 and isinstance(slots[0], dict)


def starts(slots: Slots) -> bool:
    """True if the next step is the first of its stream."""
    return not _cache_for_next_step(slots)


def require_whole_latent_frames(frames: int, factor: int, is_first: bool) -> None:
    """An encoder's step holds no frames back, since no call marks the end of such a stream."""
    if frames % factor != int(is_first) % factor or not frames:
        raise ShapeError(
            f"With feat_cache, the encoder takes 1 frame first and then {factor} at a time, but it got {frames}."
        )


def advance(slots: Slots, step: Step, may_overwrite: bool = False) -> Tensor:
    """The output of the next step of the stream in `slots`.

    With `may_overwrite`, a cache that nothing but this list holds is written over, so that it is never there twice.
    """
    if is_traced():
        y, slots[0] = step(dict(slots[0] or {}), False)
        return y
    checkpoint = torch_private.enclosing_checkpoint() if torch.is_grad_enabled() else None
    if checkpoint is None or checkpoint.recomputation is None:
        _refuse_unforeseen_recomputation(slots)
    if checkpoint is not None:
        return _advance_in_checkpoint(slots, step, checkpoint)
    checkpoints = getattr(slots[0], "checkpoints", None)
    if may_overwrite and _can_be_overwritten(_cache_for_next_step(slots)):
        cache, is_unshared = _taken_out(slots)
    else:
        cache, is_unshared = _cache_for_next_step(slots), False
    try:
        y, next_cache = step(cache, is_unshared)
    except (ShapeError, BudgetError):  # These come before any work.
        if is_unshared:
            slots[0] = _stream(cache, checkpoints)
        raise
    slots[0] = _stream(next_cache, checkpoints)
    return y


def _advance_in_checkpoint(slots: Slots, step: Step, checkpoint: torch_private.EnclosingCheckpoint) -> Tensor:
    cache = _cache_for_next_step(slots)
    y, next_cache = step(cache, False)
    checkpoints = getattr(slots[0], "checkpoints", None)
    if checkpoint.recomputation is None:
        checkpoints = weakref.WeakKeyDictionary(checkpoints or {})
        checkpoints.setdefault(checkpoint.record, _Checkpointed(cache))
    elif checkpoints is not None and checkpoint.record in checkpoints:
        checkpoints[checkpoint.record].recomputed[checkpoint.recomputation] = next_cache
        return y
    slots[0] = _stream(next_cache, checkpoints)
    return y


def _cache_for_next_step(slots: Slots) -> Cache:
    """While a checkpoint recomputes a step on the caller's own list, that is the cache which the step had at first."""
    if isinstance(slots[0], _Lost):
        raise UsageError("This stream cannot go on, because its last step failed. Start again with a new feat_cache.")
    checkpoints = getattr(slots[0], "checkpoints", None)
    checkpoint = torch_private.enclosing_checkpoint() if checkpoints else None
    if checkpoints and checkpoint and checkpoint.recomputation is not None and checkpoint.record in checkpoints:
        earlier: _Checkpointed = checkpoints[checkpoint.record]
        return earlier.recomputed.get(checkpoint.recomputation, earlier.first_cache)
    return dict(slots[0] or {})


def _stream(cache: Cache, checkpoints: "weakref.WeakKeyDictionary[Any, _Checkpointed] | None") -> _Stream:
    stream = _Stream(cache)
    stream.checkpoints = checkpoints or None
    stream.backward_pass = torch_private.backward_pass_number()
    return stream


def _refuse_unforeseen_recomputation(slots: Slots) -> None:
    backward_pass = torch_private.backward_pass_number()
    if backward_pass is not None and isinstance(slots[0], _Stream) and slots[0].backward_pass != backward_pass:
        raise UsageError(
            "A checkpoint runs this step again, but its feat_cache has moved on. Around a part of a stream, use one "
            "checkpoint and no nested ones, with use_reentrant=False."
        )


def _can_be_overwritten(cache: Cache) -> bool:
    if not cache or torch.is_grad_enabled() or torch_private.is_transformed():
        return False
    is_writable = torch.is_inference_mode_enabled()
    return not any(entry.requires_grad or (entry.is_inference() and not is_writable) for entry in cache.values())


def _taken_out(slots: Slots) -> tuple[Cache, bool]:
    """The cache, and whether the list was its only holder. If it was not, the list keeps the cache."""
    aliases = {key: entry.detach() for key, entry in slots[0].items()}
    references = {key: weakref.ref(entry) for key, entry in slots[0].items()}
    checkpoints = getattr(slots[0], "checkpoints", None)
    slots[0] = _Lost()
    survivors = {key: entry for key, reference in references.items() if (entry := reference()) is not None}
    if not survivors:
        return aliases, True
    cache = aliases | survivors
    slots[0] = _stream(cache, checkpoints)
    return cache, False
