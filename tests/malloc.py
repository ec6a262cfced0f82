"""Has glibc fill each allocation with a pattern, so that a kernel that reads uninitialised memory fails every time."""

import contextlib
import ctypes
import os
import platform

M_PERTURB = -6


def start_filling():
    """In this process, and in those that it starts."""
    os.environ["MALLOC_PERTURB_"] = "1"
    _set_filling(True)


@contextlib.contextmanager
def without_filling():
    """For code that reads no values. Filling would map the gigabytes that it allocates and never touches."""
    _set_filling(False)
    try:
        yield
    finally:
        _set_filling(True)


def _set_filling(fills):
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(M_PERTURB, int(fills))
