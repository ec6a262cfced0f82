"""`window=`: overlapping windows in time, for a model that no cache can stream.

Each window runs as a clip of its own, and is blended with the end of the one before it.
"""

import contextlib
import math
import numbers
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, cast

import torch
from torch import Tensor

from .. import _progress
from .._arch import Arch
from .._errors import BudgetError, UsageError
from . import limits, passes
from .call import Call
from .output import Output
from .plan import choose
from .thread_mode import ThreadMode

HELD_OUTPUTS = 8
"""A window's output, the tail of the one before it and the products of blending, in copies of one output."""


class Window(NamedTuple):
    """The input frames of one window."""

    start: int
    frames: int
    is_alone: bool = False
    """True if the clip is so short that it is not cut."""


class Blended(NamedTuple):
    final_frames: Tensor
    tail: Tensor
    """The window's last frames, which the next window is blended with."""


class TemporalTiles(NamedTuple):
    """How a clip is cut. A window has `size` + 1 frames.

    `size` and `stride` count input frames; `blend` and `keep` count output frames.
    """

    size: int
    stride: int
    blend: int
    keep: int
    drops_last: bool = False
    """Every window but the first loses one output frame: its first, or with this its last."""

    @classmethod
    def of(cls, call: Call) -> "TemporalTiles":
        request = call.request
        length, stride = checked_window(request.arch, request.options.window)
        factor = request.timing.factor
        if request.direction == "encode":
            return cls(size=length, stride=stride, blend=(length - stride) // factor, keep=stride // factor)
        return cls(size=length // factor, stride=stride // factor, blend=length - stride, keep=stride)

    def windows(self, frames: int, starts: bool = True, ends: bool = True) -> list[Window]:
        """The windows that can run on `frames`. `starts` and `ends` say whether those start and end the clip."""
        if starts and ends and 0 < frames <= self.size:
            return [Window(0, frames, is_alone=True)]
        last_start = frames - 1 if ends else frames - self.size
        return [Window(start, min(self.size + 1, frames - start)) for start in range(0, last_start, self.stride)]

    def blended(
        self, run: Callable[[Window], Tensor], windows: Sequence[Window], tail: Tensor | None = None
    ) -> Iterator[Blended]:
        """Runs each window, and blends it with the one before. `tail` is that of the window before the first."""
        for number, window in enumerate(windows):
            with _progress.in_part(number, len(windows)):
                y = run(window)
            if tail is None:
                kept_frames = self.keep + 1
            else:
                kept_frames = self.keep
                y = blended(tail, y[:, :, :-1] if self.drops_last else y[:, :, 1:], self.blend, -3)
            tail = y[:, :, max(0, y.shape[2] - self.blend) :].clone(memory_format=torch.contiguous_format)
            yield Blended(y if window.is_alone else y[:, :, :kept_frames], tail)
            del y


def checked_window(arch: Arch, window: object) -> tuple[int, int]:
    """The caller's `window`: its length and its stride, in frames of pixels."""
    if arch.usual_window is None:
        raise UsageError("window= is for HunyuanVideo 1. This model gives the whole clip's result in flat memory.")
    factor = arch.timing.factor
    if isinstance(window, tuple | list) and len(window) == 2:
        length, stride = window
        are_multiples = all(isinstance(n, numbers.Integral) and n % factor == 0 for n in window)
        if are_multiples and 0 < stride <= length:
            return int(length), int(stride)
    raise UsageError(
        f"window must be (length, stride) in frames: two multiples of {factor}, with a stride above 0 and no "
        f"longer than the length, such as (16, 12). It is {window!r:.80}."
    )


def blended(before: Tensor, tile: Tensor, extent: int, axis: int, grain: int = 1) -> Tensor:
    """`tile`, whose start fades in from the end of `before`, along a negative `axis`. `grain` lines share a weight."""
    extent = min(extent, before.shape[axis], tile.shape[axis])
    if not extent:
        return tile
    steps = torch.arange(extent, device=tile.device, dtype=torch.promote_types(tile.dtype, torch.float32))
    ramp = (steps // grain / (extent // grain)).view(-1, *(1,) * (-1 - axis))
    old = before.narrow(axis, -extent, extent)
    new, rest = tile.split([extent, tile.shape[axis] - extent], axis)
    overlap = (old * (1 - ramp)).to(tile.dtype) + (new * ramp).to(tile.dtype)
    return torch.cat([overlap, rest], axis)


def run(call: Call, x: Tensor) -> Tensor | None:
    tiles = TemporalTiles.of(call)
    output = Output(call, call.request.output_frames, has_several_parts=True)
    windows = tiles.windows(call.request.shape[2])
    if call.request.origin:  # The first window gives one frame more than the others.
        last_frame = call.request.origin[0] + call.request.size[0] - 1
        windows = windows[: max(1, math.ceil(last_frame / tiles.keep))]
    for y, _ in run_windows(call, x, windows):
        with torch.set_grad_enabled(y.requires_grad):
            output.add(y)
        del y
    return output.result(x)


def stream(call: Call, x: Tensor) -> Iterator[Tensor]:
    """Each window's frames as soon as they are final, in the mode of this call. Errors in the options come at once."""
    tiles = TemporalTiles.of(call)
    with counting_held_frames(call, tiles):
        choose(longest(call, tiles))

    def pieces() -> Iterator[Tensor]:
        frames_left = call.request.output_frames
        for y, _ in run_windows(call, x, tiles.windows(call.request.shape[2])):
            if frames_left > 0:
                output = Output(call, frames_left, has_several_parts=False)
                output.add(y)
                frames_left -= y.shape[2]
                yield cast(Tensor, output.result(x))

    return ThreadMode.current(call.request.device).kept_for(pieces())


def run_windows(call: Call, x: Tensor, windows: list[Window], tail: Tensor | None = None) -> Iterator[Blended]:
    """As `TemporalTiles.blended`. Each window is a pass of its own, by whichever plan suits it."""
    tiles = TemporalTiles.of(call)

    def run_window(window: Window) -> Tensor:
        start = min(window.start, x.shape[2] - 1)  # Padding repeats the last frame.
        part = x[:, :, start : window.start + window.frames]
        window_call = _of_window(call, tiles, window.frames).with_request(given_shape=tuple(part.shape))
        with counting_held_frames(call, tiles):
            if call.request.streams:
                return next(passes.stream(window_call, part))
            return cast(Tensor, passes.run(window_call, part)[0])

    return tiles.blended(run_window, windows, tail)


def longest(call: Call, tiles: TemporalTiles) -> Call:
    """The pass over one window of full length."""
    return _of_window(call, tiles, min(call.request.shape[2], tiles.size + 1))


def held_bytes(call: Call, tiles: TemporalTiles) -> int:
    """What blending holds beside the pass over one window."""
    request = call.request
    frames = request.timing.total(request.direction, min(request.shape[2], tiles.size + 1))
    return HELD_OUTPUTS * math.prod(request.output_shape(frames)) * max(request.dtype.itemsize, 4)


@contextlib.contextmanager
def counting_held_frames(call: Call, tiles: TemporalTiles, backward: bool = False) -> Iterator[None]:
    """A window's budget is what `held_bytes` leaves of the caller's, so a refusal has to add that again."""
    try:
        yield
    except limits.NoRoomError:
        raise
    except BudgetError as error:
        budget = call.request.options.max_memory or 0
        minimum = error.minimum + held_bytes(call, tiles)
        raise limits.too_small(budget, minimum, call.request, backward) from None


def _of_window(call: Call, tiles: TemporalTiles, frames: int) -> Call:
    """The pass over one window of that many frames."""
    request = call.request
    options = request.options._replace(output_device=None, output_dtype=None, window=None)
    if options.max_memory is not None:
        options = options._replace(max_memory=max(0, options.max_memory - held_bytes(call, tiles)))
    if request.shape[2] > tiles.size:  # All windows share the budget.
        options = options._replace(saved_activation_limit=0)
    return call.with_request(
        shape=(*request.shape[:2], frames, *request.shape[3:]),
        given_shape=(*request.shape[:2], min(frames, request.given_shape[2]), *request.given_shape[3:]),
        emitted_frames=request.timing.total(request.direction, frames),
        size=(),
        origin=(),
        options=options,
        starts=True,
        ends=True,
    )
