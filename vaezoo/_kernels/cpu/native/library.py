"""The compiled kernels, which run on torch's own threads."""

import ctypes
import subprocess
import threading
from pathlib import Path

from ...torch_private import openmp_parallel
from .building import UnavailableError, built


class Library:
    def __init__(self, path: Path) -> None:
        self._functions = ctypes.CDLL(str(path))
        self._parallel = openmp_parallel()
        self.lanes: int = self._functions.lanes()
        """The floats in one of the processor's vectors."""

    def run(self, name: str, job: ctypes.Structure, threads: int) -> None:
        """Calls the C function `name` with `job`, on at most that many threads at once."""
        function = getattr(self._functions, name)
        if threads > 1:
            self._parallel(function, ctypes.byref(job), threads, 0)
        else:
            function(ctypes.byref(job))


_lock = threading.RLock()
_loaded: Library | str | None = None
"""The library, or why there is none. None before the first use."""


def current() -> Library | None:
    """The first call compiles the kernels if the cache lacks them, and compares them with the formulas."""
    global _loaded
    with _lock:
        if _loaded is None:
            _loaded = _load()
    return _loaded if isinstance(_loaded, Library) else None


def why_unavailable() -> str | None:
    return None if current() else str(_loaded)


def _load() -> Library | str:
    from .self_check import check  # It runs the modules that import this one.

    try:
        library = Library(built())
        check(library)
    except UnavailableError as error:
        return str(error)
    except (OSError, subprocess.TimeoutExpired, AttributeError, RuntimeError, ValueError) as error:
        return f"they could not be compiled and loaded ({error})"
    return library
