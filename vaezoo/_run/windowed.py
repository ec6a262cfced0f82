"""Runs a request window by window. Each window is a pass of its own, by whichever route suits it."""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from .._errors import BudgetError
from .._kernels.tensors import may_overwrite
from . import passes
from .budgets import too_small
from .mode import Mode
from .output import OutputBuffer, cropped
from .request import Request
from .route import choose_route
from .windows import Span

HELD_OUTPUTS = 8
"""A window's output, the tail of the one before it and the products of blending, in copies of one output."""


def run(request: Request, x: Tensor) -> Tensor:
    buffer, parts, frame = None, [], 0
    for y in _pieces(request, x):
        if may_overwrite(y):
            buffer = buffer or OutputBuffer.for_pieces(request, y.shape, y.dtype, request.output_frames)
            buffer.write(y, frame=frame)
            frame += y.shape[2]
        else:
            parts.append(y)
        del y
    return buffer.tensor if buffer else cropped(request, torch.cat(parts, 2), request.output_frames)


def stream(request: Request, x: Tensor) -> Iterator[Tensor]:
    """Each window's frames as soon as they are final, in the mode of this call. Errors in the options come at once."""
    with counting_held_frames(request), torch.no_grad():
        choose_route(longest(request), None)

    def cut() -> Iterator[Tensor]:
        left = request.output_frames
        for y in _pieces(request, x):
            y = cropped(request, y, left)
            left -= y.shape[2]
            yield from [y] if y.shape[2] else ()

    return Mode.current(request.device).kept_for(cut())


def finished(request: Request, x: Tensor, spans: list[Span], tail: Tensor | None) -> Iterator[tuple[Tensor, Tensor]]:
    """As `Windows.finished`, for the network of `request`."""

    def network(span: Span) -> Tensor:
        part = x[:, :, min(span.start, x.shape[2] - 1) : span.start + span.frames]  # Padding repeats the last frame.
        with counting_held_frames(request):
            return passes.run(replace(_of_window(request, span.frames), given_shape=tuple(part.shape)), part)[0]

    assert request.windows is not None
    return request.windows.finished(network, spans, tail)


def longest(request: Request) -> Request:
    """The pass over one window of full length."""
    assert request.windows is not None
    return _of_window(request, min(request.shape[2], request.windows.size + 1))


def held_bytes(request: Request) -> int:
    """What blending holds beside the pass over one window."""
    assert request.windows is not None
    frames = request.timing.total(request.direction, min(request.shape[2], request.windows.size + 1))
    values = request.shape[0] * request.output_channels * frames * math.prod(request.output_sides)
    return HELD_OUTPUTS * values * max(request.dtype.itemsize, 4)


@contextlib.contextmanager
def counting_held_frames(request: Request) -> Iterator[None]:
    """A window's budget is what `held_bytes` leaves of the caller's, so a refusal has to add that again."""
    try:
        yield
    except BudgetError as error:
        budget, minimum = request.options.max_memory or 0, error.minimum + held_bytes(request)
        raise too_small(budget, minimum, request.direction, request.given_shape) from None


def _pieces(request: Request, x: Tensor) -> Iterator[Tensor]:
    assert request.windows is not None
    return (y for y, _ in finished(request, x, request.windows.spans(request.shape[2]), None))


def _of_window(request: Request, frames: int) -> Request:
    budget = request.options.max_memory and max(0, request.options.max_memory - held_bytes(request))
    return replace(
        request,
        shape=(*request.shape[:2], frames, *request.shape[3:]),
        given_shape=(*request.shape[:2], min(frames, request.given_shape[2]), *request.given_shape[3:]),
        output_frames=request.timing.total(request.direction, frames),
        size=(),
        options=request.options._replace(max_memory=budget, output_device=None),
        windows=None,
        starts=True,
        ends=True,
    )
