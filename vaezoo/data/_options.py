"""How `encode` and `compare` size pictures and cut clips. Bad values are refused here, before any work."""

import numbers
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from .._errors import UsageError

MAX_PIXELS = 100_000_000
MAX_SIDE = 16384
MAX_COUNT = 1 << 31
MAX_FPS = 1000
MAX_WORKERS = 1024
CROPS = ("center", "top", "random", "none")


@dataclass
class Options:
    """The fields are described at `encode`."""

    resolution: int | None = None
    buckets: Any = None
    bucket_step: int = 64
    crop: str | None = None
    flip: bool = False
    mask: bool = False
    frames: Any = None
    fps: float | None = None
    stride: int | None = None
    min_frames: int | None = None
    trim: bool = False
    max_pixels: int = MAX_PIXELS

    def __post_init__(self) -> None:
        self.frames = whole_numbers(self.frames, ",") if self.frames is not None else []
        self.frames = sorted(set(self.frames))
        if self.buckets is not None:
            listed = self.buckets.split(",") if isinstance(self.buckets, str) else self.buckets
            self.buckets = [whole_numbers(size, "x") for size in listed] if isinstance(listed, Sequence) else []
            if not self.buckets or any(len(size) != 2 for size in self.buckets):
                raise UsageError("buckets must be sizes such as [(512, 512), (448, 576)], or '512x512,448x576'.")
        for side in (side for size in self.buckets or () for side in size):
            require_count(MAX_SIDE, **{"A bucket's side": side})
        for length in self.frames:
            require_count(MAX_COUNT, frames=length)
        require_count(MAX_SIDE, resolution=self.resolution, bucket_step=self.bucket_step)
        require_count(MAX_COUNT, stride=self.stride, min_frames=self.min_frames)
        require_count(max_pixels=self.max_pixels)
        require_rate(self.fps)
        if self.resolution and self.buckets:
            raise UsageError("Give either a resolution or buckets, and not both.")
        if self.crop not in (None, *CROPS):
            raise UsageError(f"crop must be one of {', '.join(CROPS)}, not {self.crop!r:.40}.")
        if self.stride and not self.frames:
            raise UsageError("A stride needs the windows' length: give --frames too.")
        if self.frames and (self.min_frames or 0) > self.frames[-1]:
            raise UsageError(
                f"--min-frames {self.min_frames} is above --frames {self.frames[-1]}, so no clip would be left."
            )


def require_count(most: int | None = None, **values: object) -> None:
    """Each value is None, or a whole number from 1 to `most`."""
    for name, value in values.items():
        whole = isinstance(value, numbers.Integral) and not isinstance(value, bool)
        if value is not None and not (whole and 1 <= int(value) <= (most or int(value))):  # type: ignore[call-overload]
            limits = f"from 1 to {most}" if most else "of at least 1"
            raise UsageError(f"{name} must be a whole number {limits}, not {value!r:.40}.")


def require_rate(fps: Any) -> None:
    if fps is not None and not (isinstance(fps, numbers.Real) and 0 < fps <= MAX_FPS):  # type: ignore[operator]
        raise UsageError(f"fps must be above 0 and at most {MAX_FPS}, not {fps!r:.40}.")


def whole_numbers(value: Any, separator: str) -> list[int]:
    """From one number, several, or text as on the command line."""
    parts = (
        value.lower().split(separator) if isinstance(value, str) else value if hasattr(value, "__iter__") else [value]
    )
    if not all(str(part).strip().isdecimal() for part in parts):
        raise UsageError(f"Expected whole numbers, not {value!r:.60}.")
    return [int(part) for part in parts]
