"""Writes that leave either the old file or the whole new one."""

import contextlib
import os
import platform
import re
import time
import uuid
import zlib
from collections.abc import Iterator
from pathlib import Path

from ._errors import WriteError

_HOST = f"{zlib.crc32(platform.node().encode()):08x}"
_ASKS_BY_SIGNAL = os.name == "posix"
"""There signal 0 only asks whether a process exists. On Windows it would interrupt the process."""
ABANDONED_AFTER = 600
"""Seconds without a write, on Windows. A file that is still open cannot be removed there anyway."""


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a hidden path beside `path`, and rename it to `path` once the block has written it and it is on disk."""
    temporary = path.with_name(f".{_HOST}-{os.getpid()}-{uuid.uuid4().hex}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield temporary
        with open(temporary, "rb+") as file:
            os.fsync(file.fileno())
        os.replace(temporary, path)
    except WriteError:
        raise
    except OSError as error:
        raise WriteError(f"{path}: cannot be written: {error.strerror or error}.") from error
    finally:
        with contextlib.suppress(OSError):
            temporary.unlink()


def sweep(folder: Path) -> None:
    """Remove what killed processes of this machine left half-written in `folder`."""
    for file in folder.glob(f".{_HOST}-*.partial"):
        match = re.fullmatch(r"\.\w+-(\d{1,9})-\w+\.partial", file.name)
        with contextlib.suppress(OSError):
            if match and _is_abandoned(file, int(match[1])):
                file.unlink()


def _is_abandoned(file: Path, process: int) -> bool:
    if not _ASKS_BY_SIGNAL:
        return time.time() - file.stat().st_mtime > ABANDONED_AFTER
    try:
        os.kill(process, 0)
    except ProcessLookupError:
        return True
    return False
