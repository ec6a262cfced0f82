"""Writing to a caller's open file, which may be a pipe or a socket."""

import contextlib
import io
import os
import select
import stat
from typing import BinaryIO


def write_all(file: BinaryIO, data: bytes) -> None:
    """An unbuffered socket may take only a part of what it is given, and one that does not block may take nothing."""
    rest = memoryview(data)
    while rest:
        written = file.write(bytes(rest[: 1 << 20]))
        if written is None and isinstance(file, io.RawIOBase):
            select.select([], [file], [])
        else:
            rest = rest[written if isinstance(written, int) else 1 << 20 :]
    getattr(file, "flush", bool)()


def can_seek(file: BinaryIO) -> bool:
    """On Windows a pipe calls itself seekable, so the system is asked too."""
    with contextlib.suppress(AttributeError, OSError):  # A file in memory has no descriptor.
        if not stat.S_ISREG(os.fstat(file.fileno()).st_mode):
            return False
    return bool(getattr(file, "seekable", bool)())
