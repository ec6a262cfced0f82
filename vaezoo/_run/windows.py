"""Overlapping windows in time, for a model that no cache can stream.

Each runs as a clip of its own, and they are blended.
"""

import numbers
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._chunking import Direction
from .._errors import UsageError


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
        self, run: Callable[[Span], Tensor], spans: Iterable[Span], tail: Tensor | None = None
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """For each window its final frames, and its `tail`, which the next one is blended with."""
        for span in spans:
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
