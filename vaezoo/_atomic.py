"""Writes that leave either the old file or the whole new one."""

import contextlib
import os
import shutil
import time
import uuid
from collections.abc import Iterator
from pathlib import Path

from ._errors import WriteError

ABANDONED_AFTER = 3600
"""Seconds without a write, after which a temporary file counts as the remains of a killed process."""


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a hidden path beside `path`, and rename it to `path` once the block has written it and it is on disk."""
    temporary = path.with_name(f".vaezoo-{uuid.uuid4().hex}.partial")
    try:
        with naming_write_errors(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            yield temporary
            with open(temporary, "rb+") as file:
                os.fsync(file.fileno())
            os.replace(temporary, path)
    finally:
        with contextlib.suppress(OSError):
            temporary.unlink()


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
