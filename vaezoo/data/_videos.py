"""Video files, through PyAV, a frame at a time: upright, and in RGB whatever their matrix and range."""

import contextlib
import functools
import os
import re
import struct
from collections.abc import Callable, Iterator
from fractions import Fraction
from pathlib import Path
from typing import Any

import av
import torch
from av.video.reformatter import ColorRange, Colorspace, Interpolation
from torch import Tensor

from .._atomic import replacing
from .._errors import MediaError, UsageError, WriteError
from ._media import Frame, as_rgb, check_size, to_bytes

_FORMATS = {".mp4": "mp4", ".m4v": "mp4", ".mov": "mov", ".mkv": "matroska", ".webm": "webm"}
_READABLE = "mov,mp4,matroska,webm,avi,mpeg,mpegts,mpegvideo"
"""Not FFmpeg's playlist formats, by which a file could make it open others."""
_BT709, _UNSPECIFIED = 1, 2
_EXACT = Interpolation.BILINEAR | 0x40000 | 0x2000
"""With swscale's ACCURATE_RND and FULL_CHR_H_INT, which have no names in PyAV 17."""

_DECODERS_WITH_ALPHA = {"vp8": "libvpx", "vp9": "libvpx-vp9"}
"""FFmpeg's own drop a WebM file's alpha."""


def rate_of(path: Path) -> float:
    with _opened(path) as (_, stream):
        return _rate(stream)


def frames(path: Path, max_pixels: int, position: float = 0, room: int = 0) -> Iterator[Frame]:
    """From the start, or from the share `position` of the way to the last start that leaves `room` frames."""
    with _opened(path) as (container, stream):
        check_size(stream.height, stream.width, max_pixels)
        step, time, size, start = 1 / _rate(stream), None, None, None
        if offset := position * max(0.0, (container.duration or 0) / av.time_base - (room + 1) * step):
            start = offset + (container.start_time or 0) / av.time_base
            container.seek(int(start * av.time_base))
        for frame in _decoded(container, stream, None if offset else os.path.getsize(path)):
            check_size(frame.height, frame.width, max_pixels)
            # An AVI has no times of presentation. Those of decoding come out in the order of the frames.
            stamp = frame.dts if container.format.name == "avi" else frame.pts
            expected = 0.0 if time is None else time + step
            time = expected if stamp is None else float(stamp * stream.time_base)
            size = size or (frame.width, frame.height)  # A stream may change its size on the way.
            duration = float(frame.duration * stream.time_base) if frame.duration else step
            if start is None or time + step > start:
                yield Frame(time, duration, functools.partial(_values, frame, size))


def _rate(stream: Any) -> float:
    return float(stream.average_rate or stream.guessed_rate or 25)


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[tuple[Any, Any]]:
    try:
        with (
            open(path, "rb") as file,
            av.open(file, "r", metadata_errors="ignore", options={"format_whitelist": _READABLE}) as container,
        ):
            if not container.streams.video:
                raise MediaError("has no video stream")
            yield container, container.streams.video[0]
    except av.FFmpegError as error:
        raise MediaError(f"cannot be read as a video ({error.strerror})") from error


def _decoded(container: Any, stream: Any, file_size: int | None) -> Iterator[Any]:
    """FFmpeg ends quietly where a file is cut short. With `file_size`, the end is checked against the header."""
    tags = {key.upper(): value for key, value in stream.metadata.items()}
    decoder: Any = stream.codec_context
    packets, end = 0, 0.0
    if tags.get("ALPHA_MODE") == "1" and decoder.name in _DECODERS_WITH_ALPHA:
        decoder = av.CodecContext.create(_DECODERS_WITH_ALPHA[decoder.name], "r")
        decoder.colorspace, decoder.color_range = stream.codec_context.colorspace, stream.codec_context.color_range
    for packet in container.demux(stream):
        packets += packet.size > 0
        if (stamp := packet.dts if packet.pts is None else packet.pts) is not None:
            end = max(end, float((stamp + (packet.duration or 0)) * stream.time_base))
        yield from decoder.decode(packet)
    promised = re.fullmatch(r"(\d+):(\d+):(\d+\.?\d*)", tags.get("DURATION", ""))
    seconds = sum(float(part) * unit for part, unit in zip(promised.groups(), (3600, 60, 1))) if promised else 0
    seconds = float(stream.frames * stream.time_base) if container.format.name == "avi" else seconds
    # An edit list hides frames on purpose, so an MP4 is judged by whether its index points past its end.
    indexed = max((entry.pos + entry.size for entry in stream.index_entries), default=0)
    if file_size is not None and (indexed > file_size or end < seconds - 2 / _rate(stream) - 0.05):
        raise MediaError(f"is truncated after {packets} frames")


def _values(frame: Any, size: tuple[int, int]) -> Tensor:
    if frame.colorspace == _UNSPECIFIED and not frame.format.is_rgb and min(size) >= 720:
        frame.colorspace = _BT709  # As players assume of HD.
    alpha = any(component.is_alpha for component in frame.format.components)
    rgb = frame.reformat(*size, "rgba" if alpha else "rgb24", interpolation=_EXACT, dst_color_range=ColorRange.JPEG)
    x = torch.from_numpy(rgb.to_ndarray()).permute(2, 0, 1) / 255
    if (matrix := frame.side_data.get("DISPLAYMATRIX")) is None:
        return x
    a, b, _, c, d = struct.unpack_from("5i", bytes(matrix))  # The pixel (x, y) is shown at (ax + cy, bx + dy).
    x, across, down = (x, a, d) if abs(a) >= abs(b) else (x.transpose(1, 2), c, b)
    return x.flip([axis for axis, direction in ((1, down), (2, across)) if direction < 0])


def check_name(path: Path) -> None:
    if path.suffix.lower() not in _FORMATS:
        raise UsageError(f"{path}: a video's name must end in one of {', '.join(_FORMATS)}.")


@contextlib.contextmanager
def writing(path: Path, fps: float) -> Iterator[Callable[[Tensor], None]]:
    """Yield a function that appends frames, (C, T, H, W). The file appears when all are written."""
    check_name(path)
    kind = _FORMATS[path.suffix.lower()]
    try:
        with replacing(path) as temporary, open(temporary, "wb") as file, av.open(file, "w", format=kind) as container:
            rate = Fraction(fps).limit_denominator(1001)
            stream: Any = container.add_stream("libvpx-vp9" if kind == "webm" else "libx264", rate, {"crf": "14"})
            context = stream.codec_context
            context.colorspace, context.color_range = _BT709, ColorRange.MPEG

            def append(clip: Tensor) -> None:
                if not context.is_open:
                    stream.height, stream.width = clip.shape[-2:]
                    stream.pix_fmt = "yuv444p" if stream.height % 2 or stream.width % 2 else "yuv420p"
                for pixels in to_bytes(as_rgb(clip)).permute(1, 2, 3, 0).contiguous():
                    frame = av.VideoFrame.from_ndarray(pixels.numpy(), "rgb24").reformat(
                        format=stream.pix_fmt, dst_colorspace=Colorspace.ITU709, dst_color_range=ColorRange.MPEG
                    )
                    container.mux(stream.encode(frame))

            yield append
            container.mux(stream.encode())
    except av.FFmpegError as error:
        raise WriteError(f"{path}: cannot be written: {error.strerror}.") from error
