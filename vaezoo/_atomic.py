"""Writes that leave either the old file or the whole new one."""

import contextlib
import os
import shutil
import tempfile
import time
import uuid
from collections.abc import Iterator
from pathlib import Path

from ._errors import WriteError
from ._lru import LRU

ABANDONED_AFTER = 3600
"""Seconds without a write, after which a temporary file counts as the remains of a killed process."""
SWEEPING_SHARE = 0.01
"""Writing many files into a large folder spends at most this share of its time on sweeping that folder."""
_next_sweeps = LRU[float](64)


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a hidden path beside `path`, and rename it to `path` once the block has written it and it is on disk.

    A named pipe or a device is not replaced. It is sent the finished file.
    """
    with naming_write_errors(path):
        if is_special_file(path):
            with scratch_path() as temporary:
                yield temporary
                with open(temporary, "rb") as whole, open(path, "wb") as target:
                    shutil.copyfileobj(whole, target)
            return
        path.parent.mkdir(parents=True, exist_ok=True)
        with scratch_path(path.parent) as temporary:
            yield temporary
            with open(temporary, "rb+") as file:
                os.fsync(file.fileno())
            os.replace(temporary, path)


@contextlib.contextmanager
def scratch_path(folder: Path | None = None) -> Iterator[Path]:
    """A hidden path in `folder`, or a private one among the system's temporary files.

    The file is removed afterwards. If the process is killed, a later write in the same place removes it.
    """
    name = f".vaezoo-{uuid.uuid4().hex}.partial"
    temporary = (folder or Path(tempfile.gettempdir())) / name
    _sweep_if_due(temporary.parent)
    if folder is None:
        temporary.touch(0o600, exist_ok=False)
    try:
        yield temporary
    finally:
        with contextlib.suppress(OSError):
            temporary.unlink()


def is_special_file(path: Path) -> bool:
    return path.exists() and not path.is_file() and not path.is_dir()


def _sweep_if_due(folder: Path) -> None:
    start = time.monotonic()
    if start >= (_next_sweeps.get(folder) or start):
        sweep(folder)
        _next_sweeps.put(folder, start + (time.monotonic() - start) / SWEEPING_SHARE)


@contextlib.contextmanager
def naming_write_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except WriteError:
        raise
    except OSError as error:
        raise WriteError(f"{path}: cannot be written: {error.strerror or error}.") from error


def sweep(folder: Path) -> None:
    """Remove what killed processes left half-written in `folder`."""
    for file in folder.glob(".vaezoo-*.partial"):
        with contextlib.suppress(OSError):
            if time.time() - file.stat().st_mtime > ABANDONED_AFTER:
                shutil.rmtree(file) if file.is_dir() else file.unlink()
