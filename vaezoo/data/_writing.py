"""`write`, for a picture, a clip, or a stream of pieces."""

import contextlib
import io
import itertools
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

import torch
from torch import Tensor

from .._atomic import is_special_file, naming_write_errors, replacing
from .._errors import InputTypeError, ShapeError, UsageError, naming_missing_extras
from . import _images
from ._media import IMAGES, VIDEOS, to_bytes
from ._open_files import write_all
from ._options import require_rate


def write(
    path: str | os.PathLike[str] | BinaryIO,
    pixels: Tensor | Iterable[Tensor],
    *,
    fps: float = 25,
    format: str | None = None,
) -> None:
    """The inverse of `read`. A video is written piece by piece, so its length costs no memory.

    Args:
        path: A file's name, whose ending chooses the format: for a clip MP4, MOV, MKV or WebM, or an animated GIF, WebP
            or PNG. The file appears only when it is whole. Or an open binary file. A pipe or a socket is sent a
            fragmented video, which plays while the rest is decoded.
        pixels: (C, H, W) or (C, T, H, W), in [-1, 1] or as uint8. Or a clip's pieces, each (C, T, H, W) or
            (1, C, T, H, W), such as those of `decode_stream`.
        fps: A clip's frame rate.
        format: Such as "mp4" or "png", instead of the name's ending.
    """
    is_path = isinstance(path, str | os.PathLike)
    if not is_path and (not hasattr(path, "write") or isinstance(path, io.TextIOBase)):
        raise UsageError(f"write takes the path first, or a binary file, but got a {type(path).__name__} first.")
    require_rate(fps)
    target: Any = Path(path).expanduser() if is_path else path  # type: ignore[arg-type]
    name = _name_of(target, format)
    if is_path and target.is_symlink() and not is_special_file(target):
        target = Path(os.path.realpath(target))
    if name.suffix.lower() in VIDEOS:
        return _write_video(target, name, _pieces(pixels), fps)
    _images.check_name(name)
    whole = _checked(pixels) if isinstance(pixels, Tensor) else torch.cat([to_bytes(x) for x in _pieces(pixels)], 1)
    content = _images.encoded(name, whole, fps)
    if is_path:
        with replacing(target) as temporary:
            temporary.write_bytes(content)
    else:
        with naming_write_errors(name):
            write_all(target, content)


def video_writer() -> Any:
    """The module that needs PyAV, which pictures do without."""
    with naming_missing_extras():
        from . import _video_writer

    return _video_writer


def _name_of(target: Any, format: str | None) -> Path:
    """What messages call the file. Its ending is the format."""
    given = target if isinstance(target, Path) else getattr(target, "name", None)
    name = Path(given if isinstance(given, str | Path) and Path(given).name else "stream")
    if format is None and not isinstance(target, Path) and name.suffix.lower() not in VIDEOS | IMAGES:
        raise UsageError('An open file has no ending that tells its format. Pass one, such as format="mp4".')
    if format is not None and f".{str(format).lower().lstrip('.')}" not in VIDEOS | IMAGES:
        raise UsageError(f"format must be a file ending such as 'mp4', 'webm' or 'png', not {format!r:.40}.")
    return name if format is None else name.with_suffix(f".{format.lstrip('.')}")


def _write_video(target: Any, name: Path, pieces: Iterator[Tensor], fps: float) -> None:
    writer = video_writer()
    writer.check_name(name)
    pieces = itertools.chain([next(pieces)], pieces)  # An empty stream is refused before a byte is sent.
    try:
        with contextlib.ExitStack() as stack:
            if isinstance(target, Path) and is_special_file(target):
                stack.enter_context(naming_write_errors(name))
                target = stack.enter_context(open(target, "wb", buffering=0))
            if isinstance(target, Path):
                append = stack.enter_context(writer.writing(target, fps, ending=name.suffix))
            else:
                append = stack.enter_context(writer.sending(target, name, fps))
            for piece in _keeping_errors(pieces):
                append(piece)
    except _OfTheSource as carrier:
        raise carrier.args[0] from carrier.args[0].__cause__


class _OfTheSource(Exception):
    """Carries an error of the caller's iterable past the code that would take it for an error in writing."""


def _keeping_errors(pieces: Iterator[Tensor]) -> Iterator[Tensor]:
    try:
        yield from pieces
    except Exception as error:
        raise _OfTheSource(error) from None


def _pieces(pixels: Tensor | Iterable[Tensor]) -> Iterator[Tensor]:
    """Each is (C, T, H, W), has frames, and is like the first."""
    if isinstance(pixels, Tensor) or not isinstance(pixels, Iterable) or hasattr(pixels, "shape"):
        whole = _checked(pixels)
        yield from (whole if whole.ndim == 4 else whole[:, None]).split(8, 1)
        return
    first = None
    for number, piece in enumerate(pixels, 1):
        _check_type(piece)
        x = piece[0] if piece.ndim == 5 and len(piece) == 1 else piece
        if x.ndim != 4 or len(x) not in (1, 3, 4) or not x.shape[2:].numel():
            raise ShapeError(
                f"Each piece must be (C, T, H, W) or (1, C, T, H, W) with 1, 3 or 4 channels, but piece {number} is "
                f"{tuple(piece.shape)}."
            )
        if x.shape[1]:
            first, kind = first or _described(x), _described(x)
            if kind != first:
                raise ShapeError(f"Piece {number} has {kind}, but the clip began with {first}.")
            yield from x.split(8, 1)
    if first is None:
        raise ShapeError("The stream is empty: it gave no frames to write. A generator can be read only once.")


def _described(x: Tensor) -> str:
    return f"{len(x)} channels and the size {x.shape[2]}x{x.shape[3]}"


def _checked(x: Any) -> Tensor:
    _check_type(x)
    if x.ndim not in (3, 4) or len(x) not in (1, 3, 4) or not x.numel():
        raise ShapeError(
            f"write takes (C, H, W) or (C, T, H, W) with 1, 3 or 4 channels, and no batch, not {tuple(x.shape)}."
        )
    return x


def _check_type(x: object) -> None:
    if not isinstance(x, Tensor) or not (x.is_floating_point() or x.dtype == torch.uint8):
        kind = x.dtype if isinstance(x, Tensor) else type(x).__name__
        raise InputTypeError(f"The pixels must be a torch.Tensor of floats or of uint8, not {kind}.")
