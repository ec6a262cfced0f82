"""`read`, for any picture or clip."""

import itertools
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .._errors import MediaError, NotFoundError, naming_missing_extras
from . import _images
from ._media import VIDEOS, Frame, resampled, with_channels
from ._options import MAX_PIXELS, require_count, require_rate


def read(
    path: str | os.PathLike[str],
    *,
    frames: int | None = None,
    fps: float | None = None,
    channels: int = 3,
    max_pixels: int = MAX_PIXELS,
) -> Tensor:
    """A picture as (C, H, W), or a video or an animation as (C, T, H, W): float32 in [-1, 1], upright and in sRGB.

    Args:
        path: The file.
        frames: Take at most this many frames of a clip, from its start.
        fps: Resample a clip to this rate, by its timestamps. By default every frame is kept.
        channels: 3 lays transparent parts over white, 4 keeps alpha, and 1 gives grey.
        max_pixels: A larger picture or frame is refused before it is decompressed.

    Raises:
        MediaError: With the file and the cause.
    """
    require_count(frames=frames, max_pixels=max_pixels)
    require_rate(fps)
    path = Path(path).expanduser()
    if not path.is_file():
        raise NotFoundError(f"{path}: there is no such file.")
    try:
        if not is_clip(path):
            return with_channels(_images.read(path, max_pixels), channels)
        return torch.stack([with_channels(x, channels) for x in Clip(path, max_pixels, fps).values(frames)], 1)
    except MediaError as error:
        raise MediaError(f"{path}: {error}.") from error.__cause__


def videos() -> Any:
    """The module that needs PyAV, which pictures do without."""
    with naming_missing_extras():
        from . import _videos

    return _videos


def is_clip(path: Path) -> bool:
    return path.suffix.lower() in VIDEOS or _images.is_animated(path)


def needs_correction(clip: Path) -> bool:
    """Whether the clip is of a kind that is easily misread, and was when latent files had version 1 or 2."""
    return videos().needs_correction(clip) if clip.suffix.lower() in VIDEOS else _images.has_ignored_delays(clip)


class Clip:
    """A video or an animation, read a frame at a time: at the rate `fps`, if that is given."""

    def __init__(self, path: Path, max_pixels: int, fps: float | None) -> None:
        self._path, self._max_pixels, self._fps = path, max_pixels, fps
        self._is_video = path.suffix.lower() in VIDEOS

    def rate(self) -> float:
        if self._fps or self._is_video:
            return self._fps or videos().rate_of(self._path)
        durations = [frame.duration for frame in self._frames(None, 0)]
        return len(durations) / sum(durations)

    def count(self, limit: int | None) -> int:
        return sum(1 for _ in self._frames(limit, 0))

    def values(self, limit: int | None, position: float = 0) -> Iterator[Tensor]:
        """At most `limit` frames, RGB or RGBA in [0, 1].

        They begin that share of the way to the last place where all fit.
        """
        return (frame.values() for frame in self._frames(limit, position))

    def _frames(self, limit: int | None, position: float) -> Iterator[Frame]:
        if self._is_video:
            frames = videos().frames(self._path, self._max_pixels, position, limit or 0)
        else:
            skipped = position and position * max(0, self.count(None) - (limit or 0) + 1)
            frames = itertools.islice(_images.frames(self._path, self._max_pixels), int(skipped), None)
        frame = None
        for frame in itertools.islice(resampled(frames, self._fps) if self._fps else frames, limit):
            yield frame
        if frame is None:
            raise MediaError("has no frames")
