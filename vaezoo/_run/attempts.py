"""One more attempt at a pass that ran out of memory, or in which a replayed Triton kernel failed."""

import math
from collections.abc import Callable, Iterator
from typing import TypeVar

from torch import Tensor

from .._errors import BudgetError
from .._kernels import devices, select
from .._kernels.interface import KernelError
from . import estimate, limits
from .call import Call
from .output import frame_count
from .plan import choose
from .request import Plan

T = TypeVar("T")


def run(call: Call, plan: Plan, attempt: Callable[[Call, Plan], T]) -> T:
    """`attempt(call, plan)`. It must leave its inputs unchanged, so that it can start again."""
    try:
        return attempt(call, plan)
    except RuntimeError as error:
        if plan.uses_autograd or call.request.overwrites_cache:
            raise
        call, plan = _second_plan(call, plan, error)
    return attempt(call, plan)


def stream(call: Call, plan: Plan, attempt: Callable[[Call, Plan], Iterator[Tensor]]) -> Iterator[Tensor]:
    """The pieces of `attempt(call, plan)`.

    The chunk that failed has written over part of the cache. So the second attempt starts at the clip's first frame
    again, and drops the frames that were handed out already.
    """
    handed_out = 0
    try:
        for piece in attempt(call, plan):
            handed_out += frame_count(piece)
            yield piece
            del piece
        return
    except RuntimeError as error:
        call, plan = _second_plan(call, plan, error)
    for piece in attempt(call, plan):
        repeated = min(handed_out, frame_count(piece))
        handed_out -= repeated
        if repeated < frame_count(piece):
            yield piece[:, :, repeated:].contiguous() if repeated else piece
        del piece


def _second_plan(call: Call, plan: Plan, error: RuntimeError) -> tuple[Call, Plan]:
    """What to try after `error`. Raises `error` if it is of no kind that another attempt can avoid."""
    request = call.request
    if request.options.group is not None:  # The other ranks would go on with the first plan.
        raise error
    if isinstance(error, KernelError):
        selection = select.after_failure(error, request.device, request.dtype)
        call = call.with_request(selection=selection)
        _release_failed_pass(error)
        return call, choose(call)
    if not devices.is_out_of_memory(error) or devices.is_capturing(request.device):
        raise error
    _release_failed_pass(error)
    devices.release_cached_memory(request.device)
    leaner = _leaner_plan(call, plan)
    if leaner.uses_autograd:
        raise error
    return call, leaner


def _release_failed_pass(error: BaseException) -> None:
    """The frames of a traceback hold the activations and the cache of the pass that raised it."""
    error.__traceback__ = error.__context__ = error.__cause__ = None


def _leaner_plan(call: Call, plan: Plan) -> Plan:
    """A plan within what is free now, and below the peak of `plan`, which has proved too high."""
    free_room = limits.room_of(call.request.with_budget(None))
    if free_room == math.inf:  # The device does not tell, so only the leanest plan is safe.
        free_room = 0
    room = min(free_room, int(limits.HEADROOM * estimate.forward(call, plan)))
    try:
        return choose(call, room)
    except limits.NoRoomError:
        raise
    except BudgetError as error:
        return choose(call, error.minimum)
