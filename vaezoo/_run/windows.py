"""Overlapping windows in time, for a model that no cache can stream.

Each runs as a clip of its own, and they are blended.
"""

import contextlib
import math
import numbers
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _progress
from .._chunking import Direction
from .._errors import BudgetError, UsageError
from . import plan, scan
from .execute import Mode
from .model import Call

HELD_OUTPUTS = 8
"""A window's output, the tail of the one before it and the products of blending, in copies of one output."""


class Span(NamedTuple):
    """One window's input frames."""

    start: int
    frames: int
    alone: bool = False
    """True if the clip is so short that it is not cut."""


class Windows(NamedTuple):
    """`size` and `stride` count input frames; `blend` and `keep` count output frames.

    A window has `size` + 1 frames.
    """

    size: int
    stride: int
    blend: int
    keep: int
    drops_last: bool = False
    """Every window but the first loses one output frame: its first, or with this its last."""

    @classmethod
    def of(cls, direction: Direction, window: Any, factor: int) -> "Windows":
        """From the caller's `window`: its length and its stride, in frames of pixels."""
        pair = isinstance(window, tuple | list) and len(window) == 2
        whole = pair and all(isinstance(n, numbers.Integral) and n % factor == 0 for n in window)
        if not (whole and 0 < window[1] <= window[0]):
            raise UsageError(
                f"window must be (length, stride) in frames: two multiples of {factor}, with a stride above 0 and no "
                f"longer than the length, such as (16, 12). It is {window!r:.80}."
            )
        length, stride = map(int, window)
        if direction == "encode":
            return cls(length, stride, (length - stride) // factor, stride // factor)
        return cls(length // factor, stride // factor, length - stride, stride)

    def spans(self, frames: int, first: bool = True, ends: bool = True) -> list[Span]:
        """The windows that can run on `frames`. `first` says that those start the clip, and `ends` that they end it."""
        if first and ends and 0 < frames <= self.size:
            return [Span(0, frames, alone=True)]
        starts = range(0, frames - 1 if ends else frames - self.size, self.stride)
        return [Span(start, min(self.size + 1, frames - start)) for start in starts]

    def finished(
        self, run: Callable[[Span], Tensor], spans: Sequence[Span], tail: Tensor | None = None
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """For each window its final frames, and its `tail`, which the next one is blended with."""
        for i, span in enumerate(spans):
            with _progress.in_part(i, len(spans)):
                y, keep = run(span), self.keep + (tail is None)
            if tail is not None:
                y = blended(tail, y[:, :, :-1] if self.drops_last else y[:, :, 1:], self.blend, -3)
            tail = y[:, :, max(0, y.shape[2] - self.blend) :].clone(memory_format=torch.contiguous_format)
            yield y if span.alone else y[:, :, :keep], tail
            del y


def blended(before: Tensor, tile: Tensor, extent: int, axis: int, grain: int = 1) -> Tensor:
    """`tile`, whose start fades in from the end of `before`, along a negative `axis`. `grain` lines share a weight."""
    extent = min(extent, before.shape[axis], tile.shape[axis])
    if not extent:
        return tile
    steps = torch.arange(extent, device=tile.device, dtype=torch.promote_types(tile.dtype, torch.float32))
    ramp = (steps // grain / (extent // grain)).view(-1, *(1,) * (-1 - axis))
    old, (new, rest) = before.narrow(axis, -extent, extent), tile.split([extent, tile.shape[axis] - extent], axis)
    return torch.cat([(old * (1 - ramp)).to(tile.dtype) + (new * ramp).to(tile.dtype), rest], axis)


def run(call: Call, windows: Windows, x: Tensor) -> Tensor:
    output = scan.Output(call.request, call.request.output_frames, joins=True)
    for y, _ in finished(call, windows, x, windows.spans(call.request.shape[2]), None):
        with torch.set_grad_enabled(y.requires_grad):
            output.add(y)
        del y
    return output.result(call, x)  # type: ignore[return-value]


def stream(call: Call, windows: Windows, x: Tensor) -> Iterator[Tensor]:
    """Each window's frames as soon as they are final, in the mode of this call. Errors in the options come at once."""
    with counting_held_frames(call, windows):
        plan.choose(longest(call, windows))

    def pieces() -> Iterator[Tensor]:
        left = call.request.output_frames
        for y, _ in finished(call, windows, x, windows.spans(call.request.shape[2]), None):
            if left > 0:
                (output := scan.Output(call.request, left, joins=False)).add(y)
                left -= y.shape[2]
                yield output.result(call, x)  # type: ignore[misc]

    return Mode.current(call.request.device).kept_for(pieces())


def finished(
    call: Call, windows: Windows, x: Tensor, spans: list[Span], tail: Tensor | None
) -> Iterator[tuple[Tensor, Tensor]]:
    """As `Windows.finished`. Each window is a pass of its own, by whichever route suits it."""

    def network(span: Span) -> Tensor:
        part = x[:, :, min(span.start, x.shape[2] - 1) : span.start + span.frames]  # Padding repeats the last frame.
        one = _of_window(call, windows, span.frames)
        one = one._replace(request=replace(one.request, given_shape=tuple(part.shape)))
        with counting_held_frames(call, windows):
            return next(scan.stream(one, part)) if one.request.streams else scan.run(one, part)[0]

    return windows.finished(network, spans, tail)


def longest(call: Call, windows: Windows) -> Call:
    """The pass over one window of full length."""
    return _of_window(call, windows, min(call.request.shape[2], windows.size + 1))


def held_bytes(call: Call, windows: Windows) -> int:
    """What blending holds beside the pass over one window."""
    request = call.request
    frames = request.timing.total(request.direction, min(request.shape[2], windows.size + 1))
    return HELD_OUTPUTS * math.prod(request.output_shape(frames)) * max(request.dtype.itemsize, 4)


@contextlib.contextmanager
def counting_held_frames(call: Call, windows: Windows, backward: bool = False) -> Iterator[None]:
    """A window's budget is what `held_bytes` leaves of the caller's, so a refusal has to add that again."""
    try:
        yield
    except BudgetError as error:
        budget, minimum = call.request.options.max_memory or 0, error.minimum + held_bytes(call, windows)
        raise plan.too_small(budget, minimum, call.request, backward) from None


def _of_window(call: Call, windows: Windows, frames: int) -> Call:
    request, budget = call.request, call.request.options.max_memory
    budget = budget and max(0, budget - held_bytes(call, windows))
    changed = replace(
        request,
        shape=(*request.shape[:2], frames, *request.shape[3:]),
        given_shape=(*request.shape[:2], min(frames, request.given_shape[2]), *request.given_shape[3:]),
        emitted_frames=request.timing.total(request.direction, frames),
        size=(),
        options=request.options._replace(max_memory=budget, output_device=None, output_dtype=None, window=None),
        starts=True,
        ends=True,
        most_held=0 if request.shape[2] > windows.size else request.most_held,  # All windows share the budget.
    )
    return call._replace(request=changed)
