"""One more attempt at a pass that ran out of memory, or in which a replayed Triton kernel failed."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import TypeVar

from torch import Tensor

from .._errors import BudgetError
from .._kernels import devices, select
from .._kernels.interface import KernelError
from . import estimate, plan
from .model import Call
from .request import Route

T = TypeVar("T")


def run(call: Call, route: Route, attempt: Callable[[Call, Route], T]) -> T:
    """`attempt(call, route)`. It must leave its inputs unchanged, so that it can start again."""
    try:
        return attempt(call, route)
    except RuntimeError as error:
        if route.records:
            raise
        call, route = _second_plan(call, route, error)
    return attempt(call, route)


def stream(call: Call, route: Route, attempt: Callable[[Call, Route], Iterator[Tensor]]) -> Iterator[Tensor]:
    """The pieces of `attempt(call, route)`.

    The chunk that failed has written over part of the cache. So the second attempt starts at the clip's first frame
    again, and drops the frames that were handed out already.
    """
    handed_out = 0
    try:
        for piece in attempt(call, route):
            handed_out += _frames(piece)
            yield piece
            del piece
        return
    except RuntimeError as error:
        call, route = _second_plan(call, route, error)
    for piece in attempt(call, route):
        repeated = min(handed_out, _frames(piece))
        handed_out -= repeated
        if repeated < _frames(piece):
            yield piece[:, :, repeated:].contiguous() if repeated else piece
        del piece


def _frames(piece: Tensor) -> int:
    return piece.shape[2] if piece.ndim == 5 else 1


def _second_plan(call: Call, route: Route, error: RuntimeError) -> tuple[Call, Route]:
    """What to try after `error`. Raises `error` if it is of no kind that another attempt can avoid."""
    request = call.request
    if request.options.group is not None:  # The other ranks would go on with the first plan.
        raise error
    if isinstance(error, KernelError):
        selection = select.after_failure(error, request.device, request.dtype)
        call = call._replace(request=replace(request, selection=selection))
        _release_failed_pass(error)
        return call, plan.choose(call)
    if not devices.is_out_of_memory(error) or devices.is_capturing(request.device):
        raise error
    _release_failed_pass(error)
    devices.release_cached_memory(request.device)
    leaner = _leaner_route(call, route)
    if leaner.records:
        raise error
    return call, leaner


def _release_failed_pass(error: BaseException) -> None:
    """The frames of a traceback hold the activations and the cache of the pass that raised it."""
    error.__traceback__ = error.__context__ = error.__cause__ = None


def _leaner_route(call: Call, route: Route) -> Route:
    """A route within what is free now, and below the peak of `route`, which has proved too high."""
    request = call.request
    unbounded = replace(request, options=request.options._replace(max_memory=None))
    free_room = plan.room_of(unbounded)
    if free_room == math.inf:  # The device does not tell, so only the leanest route is safe.
        free_room = 0
    room = min(free_room, int(plan.HEADROOM * estimate.forward(call, route)))
    try:
        return plan.choose(call, room)
    except BudgetError as error:
        return plan.choose(call, error.minimum)
