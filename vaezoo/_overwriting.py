"""The rule of every command: replace only its own earlier result for the same job, and never an input."""

import contextlib
import hashlib
import mmap
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path

from ._checkpoints import folders
from ._errors import OverwriteError

PathLike = str | os.PathLike[str]
_STAMP_START = "vaezoo job "
_SEALED = " sealed"
"""Ends the stamp of a file that has a seal."""
_SEAL_START = b"vaezoo seal "
_SEAL_BYTES = len(_SEAL_START) + 32
_AS_FREE_BOX = (8 + _SEAL_BYTES).to_bytes(4, "big") + b"free"
_AS_VOID_ELEMENT = bytes([0xEC, 0x80 | _SEAL_BYTES])
_SEAL_HEADERS = dict.fromkeys((".mp4", ".m4v", ".mov", ".avif"), _AS_FREE_BOX)
_SEAL_HEADERS |= dict.fromkeys((".mkv", ".webm"), _AS_VOID_ELEMENT)
"""What makes readers of a container skip the seal. Those of the other formats stop before it."""


def check_outputs(
    outputs: Iterable[PathLike],
    *,
    inputs: Iterable[PathLike] = (),
    models: Iterable[PathLike] = (),
    objection: Callable[[Path], str | None] | None = None,
    force: bool = False,
) -> None:
    """Raise a `UsageError` if writing `outputs` would destroy a file. Call it before anything is written.

    Args:
        outputs: The files that are about to be written or deleted.
        inputs: The files that are read. An output that is one of them, by any path, is refused even with `force`.
        models: More inputs, each as `load` takes it. A folder stands for its weights and its config.
        objection: Says why an existing output must be kept, or gives None if it is an earlier result of the same job.
            By default every existing output is kept.
        force: Ignore objections.
    """
    existing = [path for path in map(Path, outputs) if os.path.lexists(path)]
    if not existing:
        return
    model_files = (file for model in models for file in folders.files_of_model(Path(model).expanduser()))
    read = {*map(_identity, inputs), *map(_identity, model_files)} - {None}
    for path in existing:
        if _identity(path) in read:
            raise OverwriteError(f"{path}: is an input, which would be lost. Choose another output.")
    if not force and (
        kept := [(path, reason) for path in existing if (reason := objection(path) if objection else "exists already")]
    ):
        (path, reason), others = kept[0], f" (and {len(kept) - 1} more)" if len(kept) > 1 else ""
        raise OverwriteError(
            f"{path}{others}: {reason}. Nothing was changed. Choose another output, or pass --force (force=True) to "
            "replace what is there."
        )


def stamp_of(*job: object) -> str:
    """A text for a picture's or a video's metadata, by which the same job knows the file again. It shows no path."""
    return _STAMP_START + _digest(repr(job)) + _SEALED


def seal(file: Path, ending: str) -> None:
    """Appends a hash of a stamped file's content. An editor may keep the stamp, but cannot keep that hash true."""
    with open(file, "ab") as content:
        content.write(_SEAL_HEADERS.get(ending.lower(), b""))
    with _mapped(file) as whole:
        trailer = _seal_of(whole, len(whole))
    with open(file, "ab") as content:
        content.write(trailer)


def is_stamped(path: Path, stamp: str = _STAMP_START) -> bool:
    """By that job, or by any. Every format stores its metadata as plain text, so the bytes are searched."""
    with _mapped(path) as content:
        return content.find(stamp.removesuffix(_SEALED).encode()) >= 0


def is_untouched(path: Path, stamp: str) -> bool:
    """True if the file is that job's result, byte for byte as it was written."""
    return is_stamped(path, stamp) and _has_true_seal(path)


def was_edited(path: Path) -> bool:
    """True if the file's stamp says that it was sealed, and the seal no longer holds."""
    with _mapped(path) as content:
        was_sealed = re.search(f"{_STAMP_START}\\w+{_SEALED}".encode(), content) is not None
    return was_sealed and not _has_true_seal(path)


def _has_true_seal(path: Path) -> bool:
    with _mapped(path) as content:
        return content[-_SEAL_BYTES:] == _seal_of(content, len(content) - _SEAL_BYTES)


def _seal_of(content: mmap.mmap | bytes, length: int) -> bytes:
    with memoryview(content) as view:
        return _SEAL_START + hashlib.sha256(view[:length]).hexdigest()[:32].encode()


@contextlib.contextmanager
def _mapped(path: Path) -> Iterator[mmap.mmap | bytes]:
    """A file's content, without reading it into memory. Anything but a regular file has none."""
    if not path.is_file() or not path.stat().st_size:
        yield b""
        return
    with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        yield content


def check_stamped_outputs(
    stamps: Mapping[Path, str], inputs: Iterable[PathLike], models: Iterable[PathLike], force: bool
) -> None:
    """`check_outputs` for pictures and videos, each given with the stamp that it is going to get."""

    def objection(path: Path) -> str | None:
        if is_untouched(path, stamps[path]):
            return None
        if is_stamped(path, stamps[path]):
            return "is an earlier result of this command, but may have been edited since"
        return "exists already, and is no result of this command with this model, input and options"

    check_outputs(stamps, inputs=inputs, models=models, objection=objection, force=force)


def location_id(path: PathLike) -> str:
    """The same for every spelling of a path, which it does not show."""
    return _digest(os.path.realpath(path))


def model_id(model: str) -> str:
    """As `location_id`, for a model that may be a name instead of a path."""
    path = os.path.expanduser(model)
    return location_id(path) if os.path.lexists(path) else model


def _digest(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:16]


def _identity(path: PathLike) -> tuple[int, int | str] | None:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_dev, status.st_ino or os.path.realpath(path)  # Some network drives number no files.
