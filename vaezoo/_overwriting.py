"""The rule of every command: replace only its own earlier result for the same job, and never an input."""

import hashlib
import mmap
import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

from ._checkpoints import folders
from ._errors import OverwriteError

PathLike = str | os.PathLike[str]
_STAMP_START = "vaezoo job "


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
    return _STAMP_START + _digest(repr(job))


def is_stamped(path: Path, stamp: str = _STAMP_START) -> bool:
    """By that job, or by any. Every format stores its metadata as plain text, so the bytes are searched."""
    if not path.is_file() or not path.stat().st_size:
        return False
    with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        return content.find(stamp.encode()) >= 0


def check_stamped_outputs(
    stamps: Mapping[Path, str], inputs: Iterable[PathLike], models: Iterable[PathLike], force: bool
) -> None:
    """`check_outputs` for pictures and videos, each given with the stamp that it is going to get."""

    def objection(path: Path) -> str | None:
        if is_stamped(path, stamps[path]):
            return None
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
