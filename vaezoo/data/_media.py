"""What all readers share. Pixels are float32 in [-1, 1]: (C, H, W), or (C, T, H, W) for a clip."""

import contextlib
import errno
import re
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from .._errors import MediaError, VaezooError, WriteError
from .._kernels import tensors

IMAGES = {".jpg", ".jpeg", ".jfif", ".png", ".apng", ".webp", ".avif", ".bmp", ".tif", ".tiff", ".gif"}
PLUG_INS = {".heic": "pillow-heif", ".heif": "pillow-heif", ".jxl": "pillow-jxl-plugin"}
"""Pictures that Pillow reads only with that package."""
VIDEOS = {".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".mpg", ".mpeg"}
MEDIA = IMAGES | VIDEOS | PLUG_INS.keys()
_FULL_OR_READ_ONLY = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS)


class Frame(NamedTuple):
    """A decoded frame of a clip. It is converted only if it is used."""

    time: float
    duration: float
    values: Callable[[], Tensor]
    """RGB or RGBA in [0, 1]."""


def resampled(frames: Iterable[Frame], fps: float) -> Iterator[Frame]:
    """At each tick, the frame that is on the screen then."""
    shown, start, ticks = None, None, 0
    slack = 0.001  # Timestamps are often rounded to milliseconds.
    for frame in frames:
        start = frame.time if start is None else start
        while shown is not None and ticks / fps < frame.time - start - slack:
            ticks += 1
            yield shown
        shown = frame
    while (
        shown is not None
        and start is not None
        and (not ticks or ticks / fps < shown.time + shown.duration - start - slack)
    ):
        ticks += 1
        yield shown


@contextlib.contextmanager
def failing_alone(fail: Callable[[str], None]) -> Iterator[None]:
    """Give `fail` the cause of an error that concerns one item, so that the other items go on.

    A disk that takes no more concerns all of them, so that error is raised.
    """
    try:
        yield
    except (VaezooError, OSError, MemoryError, RuntimeError) as error:
        if isinstance(error, WriteError) and getattr(error.__cause__, "errno", None) in _FULL_OR_READ_ONLY:
            raise
        # On a CPU and on Apple GPUs, torch reports a lack of memory as a plain RuntimeError.
        lacks_memory = isinstance(error, MemoryError) or re.search(
            r"allocate|out of memory|bad_alloc|buffer size", str(error)
        )
        cause = " ".join(str(error).split()) or type(error).__name__
        if isinstance(error, VaezooError | OSError):
            fail(cause)
        elif lacks_memory or isinstance(error, torch.OutOfMemoryError):
            fail(f"does not fit in memory. Use a lower --resolution, or --max-memory ({cause[:160]})")
        else:
            raise


def check_size(height: int, width: int, limit: int) -> None:
    if height * width > limit:
        raise MediaError(f"has {height}x{width} pixels, more than the limit of {limit} (--max-pixels)")


def with_channels(x: Tensor, channels: int) -> Tensor:
    """RGB or RGBA in [0, 1], as a model with that many channels takes it. Without alpha, the background is white."""
    if channels not in (1, 3, 4):
        raise MediaError(f"a model of {channels} channels takes no pictures")
    if channels == 4:
        x = x if len(x) == 4 else torch.cat([x, torch.ones_like(x[:1])])
    elif len(x) == 4:
        x = x[:3] * x[3:] + (1 - x[3:])
    if channels == 1:
        x = 0.299 * x[:1] + 0.587 * x[1:2] + 0.114 * x[2:]
    return x * 2 - 1


def as_rgb(x: Tensor) -> Tensor:
    """Pixels or bytes of 1, 3 or 4 channels along the first axis, with three."""
    if len(x) != 4:
        return x.expand(3, *x.shape[1:])
    return with_channels(x / 255 if x.dtype == torch.uint8 else (x + 1) / 2, 3)


def to_bytes(x: Tensor) -> Tensor:
    """Pixels as 0 to 255, on the CPU. Bytes stay as they are."""
    return bytes_on_their_way(x)()


def bytes_on_their_way(x: Tensor) -> Callable[[], Tensor]:
    """Starts `to_bytes` without waiting for a GPU. The function that it returns waits, in any thread."""
    is_finite, values = x.detach().isfinite().all(), x if x.dtype == torch.uint8 else tensors.to_bytes(x)
    # A copy even on the CPU, since the caller may write the next piece into the same memory.
    is_finite, values = (t.to("cpu", non_blocking=x.is_cuda, copy=True) for t in (is_finite, values))
    copied = torch.cuda.current_stream(x.device).record_event() if x.is_cuda else None

    def arrive() -> Tensor:
        if copied is not None:
            copied.synchronize()
        if not is_finite:
            raise MediaError("the result is not finite")
        return values

    return arrive
