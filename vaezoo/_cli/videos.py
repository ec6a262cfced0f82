"""Video files, through PyAV, a frame at a time: upright, and in RGB whatever their matrix and range."""

import contextlib
import itertools
import re
from collections.abc import Callable, Iterable, Iterator
from fractions import Fraction
from pathlib import Path
from typing import Any

import av
import torch
from av.video.reformatter import ColorRange, Colorspace, Interpolation
from torch import Tensor

from .._atomic import replacing
from .._errors import UsageError, WriteError
from .media import MediaError, check_size, to_bytes, with_channels

_FORMATS = {".mp4": "mp4", ".m4v": "mp4", ".mov": "mov", ".mkv": "matroska", ".webm": "webm"}
_READABLE = "mov,mp4,matroska,webm,avi,mpeg,mpegts,mpegvideo"
"""Not FFmpeg's playlist formats, by which a file could make it open others."""
_BT709, _UNSPECIFIED = 1, 2
_EXACT = Interpolation.BILINEAR | 0x40000 | 0x2000
"""With swscale's ACCURATE_RND and FULL_CHR_H_INT, which have no names in PyAV 17."""


class Video:
    """Iterating gives its frames, (C, H, W): at most `limit`, and at the rate `fps` if that is given."""

    def __init__(self, path: Path, channels: int, max_pixels: int, limit: int | None, fps: float | None) -> None:
        self._path, self._channels, self._max_pixels, self._limit, self._rate = path, channels, max_pixels, limit, fps
        with self._opened() as (_, stream):
            check_size(stream.height, stream.width, max_pixels)
            self._own_rate = float(stream.average_rate or stream.guessed_rate or 25)
        self.fps = fps or self._own_rate

    def __iter__(self) -> Iterator[Tensor]:
        with self._opened() as (container, stream):
            frames = self._decoded(container, stream)
            count, size = 0, None
            for frame in itertools.islice(self._resampled(frames) if self._rate else frames, self._limit):
                check_size(frame.height, frame.width, self._max_pixels)
                size = size or (frame.width, frame.height)  # A stream may change its size on the way.
                count += 1
                yield self._pixels(frame, size)
            if not count:
                raise MediaError("has no frames")

    @contextlib.contextmanager
    def _opened(self) -> Iterator[tuple[Any, Any]]:
        try:
            with (
                open(self._path, "rb") as file,
                av.open(file, "r", metadata_errors="ignore", options={"format_whitelist": _READABLE}) as container,
            ):
                if not container.streams.video:
                    raise MediaError("has no video stream")
                yield container, container.streams.video[0]
        except av.FFmpegError as error:
            raise MediaError(f"cannot be read as a video ({error.strerror})") from error

    def _decoded(self, container: Any, stream: Any) -> Iterator[Any]:
        """FFmpeg ends quietly where a file is cut short, so what came is compared with what the header promises."""
        packets, end = 0, 0.0
        for packet in container.demux(stream):
            packets += packet.size > 0
            if packet.pts is not None:
                end = max(end, float((packet.pts + (packet.duration or 0)) * packet.time_base))
            yield from packet.decode()
        promised = re.fullmatch(r"(\d+):(\d+):(\d+\.?\d*)", stream.metadata.get("DURATION", ""))
        seconds = sum(float(part) * unit for part, unit in zip(promised.groups(), (3600, 60, 1))) if promised else 0
        if ("mp4" in container.format.name and packets < stream.frames) or end < seconds - 2 / self._own_rate - 0.05:
            raise MediaError(f"is truncated after {packets} frames")

    def _resampled(self, frames: Iterable[Any]) -> Iterator[Any]:
        """At each tick, the frame that is on the screen then."""
        shown, start, ticks, time = None, None, 0, 0.0
        slack = 0.001  # Timestamps are often rounded to milliseconds.
        for index, frame in enumerate(frames):
            time = index / self._own_rate if frame.time is None else frame.time
            start = time if start is None else start
            while shown is not None and ticks / self.fps < time - start - slack:
                ticks += 1
                yield shown
            shown = frame
        if shown is not None and start is not None:
            duration = float(shown.duration * shown.time_base) if shown.duration else 1 / self._own_rate
            while not ticks or ticks / self.fps < time + duration - start - slack:
                ticks += 1
                yield shown

    def _pixels(self, frame: Any, size: tuple[int, int]) -> Tensor:
        if frame.colorspace == _UNSPECIFIED and not frame.format.is_rgb and min(size) >= 720:
            frame.colorspace = _BT709  # As players assume of HD.
        alpha = any(component.is_alpha for component in frame.format.components)
        rgb = frame.reformat(*size, "rgba" if alpha else "rgb24", interpolation=_EXACT, dst_color_range=ColorRange.JPEG)
        x = torch.from_numpy(rgb.to_ndarray()).permute(2, 0, 1) / 255
        return with_channels(x.rot90(round(frame.rotation / 90), (1, 2)), self._channels)


def check_name(path: Path) -> None:
    if path.suffix.lower() not in _FORMATS:
        raise UsageError(f"{path}: a video's name must end in one of {', '.join(_FORMATS)}.")


@contextlib.contextmanager
def writing(path: Path, fps: float) -> Iterator[Callable[[Tensor], None]]:
    """Yield a function that appends frames, (C, T, H, W). The file appears when all are written."""
    check_name(path)
    kind = _FORMATS[path.suffix.lower()]
    try:
        with replacing(path) as temporary, av.open(str(temporary), "w", format=kind) as container:
            rate = Fraction(fps).limit_denominator(1001)
            stream: Any = container.add_stream("libvpx-vp9" if kind == "webm" else "libx264", rate, {"crf": "14"})
            context = stream.codec_context
            context.colorspace, context.color_range = _BT709, ColorRange.MPEG

            def append(clip: Tensor) -> None:
                if not context.is_open:
                    stream.height, stream.width = clip.shape[-2:]
                    stream.pix_fmt = "yuv444p" if stream.height % 2 or stream.width % 2 else "yuv420p"
                rgb = with_channels((clip + 1) / 2, 3) if len(clip) == 4 else clip.expand(3, -1, -1, -1)
                for pixels in to_bytes(rgb).permute(1, 2, 3, 0).contiguous():
                    frame = av.VideoFrame.from_ndarray(pixels.numpy(), "rgb24").reformat(
                        format=stream.pix_fmt, dst_colorspace=Colorspace.ITU709, dst_color_range=ColorRange.MPEG
                    )
                    container.mux(stream.encode(frame))

            yield append
            container.mux(stream.encode())
    except av.FFmpegError as error:
        raise WriteError(f"{path}: cannot be written: {error.strerror}.") from error
