"""How much of the host's memory this process can still fill, without swapping and without being killed."""

import contextlib
import ctypes
import re
import sys
from collections.abc import Iterator
from pathlib import Path

PROC = Path("/proc")
CONTROL_GROUPS = Path("/sys/fs/cgroup")


def available() -> int | None:
    """In bytes. None on a system that has no CUDA devices."""
    if sys.platform == "win32":
        return _on_windows()
    if sys.platform != "linux":
        return None
    limits = [_figures(PROC / "meminfo")["MemAvailable"] * 1024, *_left_by_ulimit(), *_left_in_control_groups()]
    return max(0, min(limits))


def _figures(file: Path) -> dict[str, int]:
    return {name: int(value) for name, value in re.findall(r"^(\w+):?\s+(\d+)", file.read_text(), re.MULTILINE)}


def _left_by_ulimit() -> Iterator[int]:
    import resource

    kibibytes = _figures(PROC / "self" / "status")
    for kind, name in ((resource.RLIMIT_DATA, "VmData"), (resource.RLIMIT_AS, "VmSize")):
        limit = resource.getrlimit(kind)[0]
        if limit != resource.RLIM_INFINITY and name in kibibytes:
            yield limit - kibibytes[name] * 1024


def _left_in_control_groups() -> Iterator[int]:
    """Containers and Slurm set their limits there, on the process's own group or on one above it."""
    for controllers, path in re.findall(r"^\d+:(|memory):/(.*)$", (PROC / "self" / "cgroup").read_text(), re.MULTILINE):
        is_version_1 = controllers == "memory"
        names = ("memory.limit_in_bytes", "memory.usage_in_bytes") if is_version_1 else ("memory.max", "memory.current")
        for group in (Path(path), *Path(path).parents):
            folder = CONTROL_GROUPS / controllers / group
            with contextlib.suppress(OSError, ValueError):  # A group without a limit has no such file, or says "max".
                limit, used = (int((folder / name).read_text()) for name in names)
                figures = _figures(folder / "memory.stat")
                prefix = "total_" if is_version_1 else ""
                cached_files = figures.get(f"{prefix}inactive_file", 0) + figures.get(f"{prefix}active_file", 0)
                yield limit - used + cached_files


class _MemoryStatus(ctypes.Structure):
    """Windows' MEMORYSTATUSEX."""

    _fields_ = (
        ("length", ctypes.c_uint32),
        ("load", ctypes.c_uint32),
        ("total_physical", ctypes.c_uint64),
        ("available_physical", ctypes.c_uint64),
        ("total_committable", ctypes.c_uint64),
        ("available_committable", ctypes.c_uint64),
        ("virtual", ctypes.c_uint64 * 3),
    )


def _on_windows() -> int:
    status = _MemoryStatus(length=ctypes.sizeof(_MemoryStatus))
    ctypes.windll.kernel32.GlobalMemoryStatusEx(ctypes.byref(status))  # type: ignore[attr-defined]
    return int(min(status.available_physical, status.available_committable))
