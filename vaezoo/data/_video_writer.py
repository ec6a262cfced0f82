"""Writes a video through PyAV, piece by piece. A second thread encodes each piece while the next one is computed."""

import contextlib
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from fractions import Fraction
from pathlib import Path
from typing import Any, BinaryIO

import av
from av.video.reformatter import ColorRange, Colorspace
from torch import Tensor

from .._atomic import naming_write_errors, replacing, scratch_path
from .._errors import UsageError, WriteError
from .._overwriting import seal
from ._media import as_rgb, bytes_on_their_way
from ._open_files import can_seek, write_all

_CONTAINERS = {".mp4": "mp4", ".m4v": "mp4", ".mov": "mov", ".mkv": "matroska", ".webm": "webm"}
_BT709 = 1
"""Its code in ITU-T H.273."""
_INDEX_FIRST = {"movflags": "faststart", "cues_to_front": "1"}
_FRAGMENTED = {
    "movflags": "empty_moov+default_base_moof+frag_every_frame",
    "cluster_time_limit": "0",
    "flush_packets": "1",
}
_WITHOUT_DELAY = {"libx264": {"tune": "zerolatency"}, "libvpx-vp9": {"lag-in-frames": "0"}}
Append = Callable[[Tensor], None]
"""Takes the next frames, (C, T, H, W)."""


def check_name(path: Path) -> None:
    if path.suffix.lower() not in _CONTAINERS:
        raise UsageError(f"{path}: a video's name must end in one of {', '.join(_CONTAINERS)}.")


@contextlib.contextmanager
def writing(path: Path, fps: float, stamp: str = "", ending: str | None = None) -> Iterator[Append]:
    """The file has its index at the front, and appears when all frames are written. `ending` overrides the path's."""
    check_name(name := path.with_suffix(ending or path.suffix))
    # FFmpeg moves the index by opening the file again, so it gets a name. The prefix keeps that from being a URL.
    with replacing(path) as temporary:
        with _encoding(f"file:{temporary.absolute()}", name, fps, stamp) as append:
            yield append
        if stamp:
            seal(temporary, name.suffix)


@contextlib.contextmanager
def sending(file: BinaryIO, name: Path, fps: float) -> Iterator[Append]:
    """To an open file, in the format of `name`. One that cannot seek gets each frame as soon as it is encoded."""
    check_name(name)
    if can_seek(file):
        with naming_write_errors(name), scratch_path() as temporary:
            with _encoding(f"file:{temporary}", name, fps) as append:
                yield append
            with open(temporary, "rb") as whole:
                while block := whole.read(1 << 20):
                    write_all(file, block)
        return
    with _encoding(pipe := _Pipe(file, name), name, fps, check=pipe.check) as append:
        yield append
    pipe.check()


class _Pipe:
    """Keeps an error for `check`, since one that passes through FFmpeg loses its cause."""

    def __init__(self, file: BinaryIO, name: Path) -> None:
        self._file, self._name = file, name
        self._error: Exception | None = None

    def write(self, data: bytes) -> None:
        try:
            if self._error is None:
                write_all(self._file, data)
        except Exception as error:
            self._error = error

    def check(self) -> None:
        if self._error is not None:
            cause = "its reader has hung up" if isinstance(self._error, ConnectionError) else self._error
            raise WriteError(f"{self._name}: cannot be written: {cause}.") from self._error


@contextlib.contextmanager
def _encoding(
    target: Any, name: Path, fps: float, stamp: str = "", check: Callable[[], object] = bool
) -> Iterator[Append]:
    is_live, running = not isinstance(target, str), list[Future[None]]()
    options = dict(_FRAGMENTED if is_live else _INDEX_FIRST)

    def encode(arrive: Callable[[], Tensor]) -> None:
        for pixels in arrive().permute(1, 2, 3, 0).contiguous():
            frame = av.VideoFrame.from_ndarray(pixels.numpy(), "rgb24").reformat(
                format="yuv420p", dst_colorspace=Colorspace.ITU709, dst_color_range=ColorRange.MPEG
            )
            container.mux(container.streams.video[0].encode(frame))
        check()

    def append(clip: Tensor) -> None:
        if not container.streams:
            _add_stream(container, name, fps, clip.shape[2], clip.shape[3], is_live)
        arrive = bytes_on_their_way(as_rgb(clip))
        wait()
        running.append(worker.submit(encode, arrive))

    def wait() -> None:
        while running:
            running.pop().result()

    try:
        with av.open(target, "w", _CONTAINERS[name.suffix.lower()], container_options=options) as container:
            container.metadata.update({"comment": stamp} if stamp else {})
            with ThreadPoolExecutor(1) as worker:
                yield append
                wait()
            container.mux(container.streams.video[0].encode())
    except av.FFmpegError as error:
        if isinstance(error, OSError):  # Such as a full disk, which callers tell by its number.
            raise OSError(error.errno, error.strerror) from error
        raise WriteError(f"{name}: cannot be written: {error.strerror}.") from error


def _add_stream(container: Any, name: Path, fps: float, height: int, width: int, is_live: bool) -> None:
    """Browsers play only 4:2:0. In that, H.264 needs even sides, and VP9 takes any."""
    is_odd = height % 2 or width % 2
    if is_odd and container.format.name == "mov":
        raise UsageError(f"{name}: a MOV file needs even sides, not {height}x{width}. Name it .mp4, .mkv or .webm.")
    codec = "libvpx-vp9" if is_odd or container.format.name == "webm" else "libx264"
    options = {"crf": "14"} | (_WITHOUT_DELAY[codec] if is_live else {})
    stream = container.add_stream(codec, Fraction(fps).limit_denominator(1001), options)
    stream.height, stream.width, stream.pix_fmt = height, width, "yuv420p"
    stream.codec_context.colorspace, stream.codec_context.color_range = _BT709, ColorRange.MPEG
