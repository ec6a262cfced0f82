"""Reads videos through PyAV, a frame at a time: upright, and in RGB whatever their matrix, range and pixel shape."""

import contextlib
import functools
import itertools
import os
import re
import struct
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import av
import torch
from av.video.reformatter import ColorRange, Interpolation, VideoReformatter
from torch import Tensor

from .._errors import MediaError
from ._media import Frame, check_size

_READABLE = "mov,mp4,matroska,webm,avi,mpeg,mpegts,mpegvideo"
"""Not FFmpeg's playlist formats, by which a file could make it open others."""
_BT709, _UNSPECIFIED, _BT2020, _PQ, _HLG = 1, 2, 9, 16, 18
"""The codes of ITU-T H.273."""
_UNREADABLE_MATRICES = {8: "YCgCo", 10: "BT.2020 with constant luminance", 14: "ICtCp"}
_EXACT = Interpolation.BILINEAR | Interpolation.ACCURATE_RND | Interpolation.FULL_CHR_H_INT
_THREAD = threading.local()

_DECODERS_WITH_ALPHA = {"vp8": "libvpx", "vp9": "libvpx-vp9"}
"""FFmpeg's own drop a WebM file's alpha."""


def rate_of(path: Path) -> float:
    with _opened(path) as (_, stream):
        return _rate(stream)


def needs_correction(path: Path) -> bool:
    with _opened(path) as (container, stream):
        for frame in _decoded(container, stream, None):
            is_untagged_hd = frame.colorspace == _UNSPECIFIED and min(frame.width, frame.height) >= 720
            return is_untagged_hd or _is_hdr_or_wide(frame) or _shown_size(frame, stream)[0] != frame.width
    return False


def frames(path: Path, max_pixels: int, position: float = 0, room: int = 0) -> Iterator[Frame]:
    """From the start, or from the share `position` of the way to the last start that leaves `room` frames."""
    count, first_time, last_time = _extent(path, path.stat().st_mtime_ns) if position else (0, 0.0, 0.0)
    if skipped := int(position * max(0, count - room + 1)):
        start = first_time + (last_time - first_time) * skipped / max(1, count - 1)
        with contextlib.suppress(MediaError):
            if len(sought := list(itertools.islice(_frames_from(path, max_pixels, start), room))) == room:
                return iter(sought)
    # A seek can land too late, as in an MPEG file with one keyframe. Counting from the start always works.
    return itertools.islice(_frames_from(path, max_pixels, None), skipped, None)


@functools.lru_cache(100_000)
def _extent(path: Path, changed: int) -> tuple[int, float, float]:
    """The number of frames, and the times of the first and the last. The container's duration may be the sound's."""
    with _opened(path) as (container, stream):
        count, times = 0, list[float]()
        for packet in container.demux(stream):
            if packet.size and not packet.is_discard:
                count += 1
                if (stamp := packet.dts if packet.pts is None else packet.pts) is not None:
                    times.append(float(stamp * stream.time_base))
        return count, min(times, default=0.0), max(times, default=0.0)


def _frames_from(path: Path, max_pixels: int, start: float | None) -> Iterator[Frame]:
    with _opened(path) as (container, stream):
        check_size(stream.height, stream.width, max_pixels)
        step, time, size = 1 / _rate(stream), None, None
        if start is not None:
            container.seek(int(start / stream.time_base), stream=stream)
        for frame in _decoded(container, stream, os.path.getsize(path) if start is None else None):
            check_size(frame.height, frame.width, max_pixels)
            # An AVI has no times of presentation. Those of decoding come out in the order of the frames.
            stamp = frame.dts if container.format.name == "avi" else frame.pts
            expected = 0.0 if time is None else time + step
            time = expected if stamp is None else float(stamp * stream.time_base)
            size = size or _shown_size(frame, stream)  # A stream may change its size on the way.
            check_size(size[1], size[0], max_pixels)
            duration = float(frame.duration * stream.time_base) if frame.duration else step
            if start is None or time + step / 2 > start:
                yield Frame(time, duration, functools.partial(_values, frame, size))


def _shown_size(frame: Any, stream: Any) -> tuple[int, int]:
    """(width, height) in square pixels."""
    return max(1, round(frame.width * (stream.sample_aspect_ratio or 1))), frame.height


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


def _is_hdr_or_wide(frame: Any) -> bool:
    return frame.color_trc in (_PQ, _HLG) or frame.color_primaries == _BT2020


def _values(frame: Any, size: tuple[int, int]) -> Tensor:
    alpha = any(component.is_alpha for component in frame.format.components)
    how: dict[str, Any] = {"interpolation": _EXACT, "dst_color_range": ColorRange.JPEG}
    try:
        if _is_hdr_or_wide(frame):
            # FFmpeg 8 gets the colours wrong if it also has to enlarge the chroma, so that is a step of its own.
            frame = frame.reformat(*size, "yuva444p16le" if alpha else "yuv444p16le", interpolation=_EXACT)
            # Its table of colours takes seconds to build, so each thread keeps its converter.
            converter = vars(_THREAD).setdefault("converter", VideoReformatter())
            how |= {"dst_color_trc": _BT709, "dst_color_primaries": _BT709}
        else:
            converter = VideoReformatter()
        rgb = converter.reformat(frame, *size, "rgba" if alpha else "rgb24", **how)
    except OSError as error:
        matrix = _UNREADABLE_MATRICES.get(frame.colorspace, f"the matrix {frame.colorspace}")
        raise MediaError(
            f"has its colours in {matrix}, which FFmpeg cannot turn into RGB. Export it as BT.709"
        ) from error
    x = torch.from_numpy(rgb.to_ndarray()).permute(2, 0, 1) / 255
    if (matrix := frame.side_data.get("DISPLAYMATRIX")) is None:
        return x
    a, b, _, c, d = struct.unpack_from("5i", bytes(matrix))  # The pixel (x, y) is shown at (ax + cy, bx + dy).
    x, across, down = (x, a, d) if abs(a) >= abs(b) else (x.transpose(1, 2), c, b)
    return x.flip([axis for axis, direction in ((1, down), (2, across)) if direction < 0])
