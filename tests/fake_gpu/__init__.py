"""A simulated GPU: torch's real CUDA build runs on a driver that has no device behind it.

torch's own CUDA code does everything but the arithmetic. The values come from the CPU's kernels and from Triton's
interpreter, on the same memory. `python -m tests.fake_gpu COMMAND` runs a command on it, and CONTRIBUTING.md says what
it can and cannot show. This module is what a program on the simulator may ask of it.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import weakref
from collections.abc import Iterator
from typing import TYPE_CHECKING

if TYPE_CHECKING:  # This module is imported before the program has set the variables that torch reads.
    from torch import Tensor, UntypedStorage

MOST_DRY_ELEMENTS = 1 << 18
"""In the dry mode, an operator on more elements than this touches no memory, and nor does one that reads its result."""
is_dry = os.environ.get("FAKE_GPU_DRY") == "1"
storages_without_values: weakref.WeakSet[UntypedStorage] = weakref.WeakSet()


def is_active() -> bool:
    """True if this process runs on the simulator."""
    return os.environ.get("FAKE_GPU") == "1"


def launches() -> int:
    """The kernels that were launched so far."""
    return _counter("fake_launches")


def waits() -> int:
    """How often the host has waited for the device so far."""
    return _counter("fake_waits")


def transferred() -> int:
    """The bytes that were copied between the host and a device so far."""
    return _counter("fake_transferred")


def take(count: int, device: int = 0) -> None:
    """From now on, another process holds `count` bytes of that card."""
    ctypes.CDLL("libcuda.so.1").fake_take(device, ctypes.c_size_t(count))


@contextlib.contextmanager
def hiding_free_memory() -> Iterator[None]:
    """The driver refuses to tell how much memory is free, as that of Intel's integrated GPUs does."""
    hide = ctypes.CDLL("libcuda.so.1").fake_hide_free_memory
    hide(True)
    try:
        yield
    finally:
        hide(False)


@contextlib.contextmanager
def dry() -> Iterator[None]:
    """Full-size models run in seconds, with meaningless values. On a real device this changes nothing."""
    global is_dry
    was_dry, is_dry = is_dry, True
    try:
        yield
    finally:
        is_dry = was_dry


def without_values(x: Tensor) -> Tensor:
    """`x`. The dry mode then skips all that depends on it, however small. On a real device this changes nothing."""
    storages_without_values.add(x.untyped_storage())
    return x


@contextlib.contextmanager
def host_only() -> Iterator[None]:
    """No values are computed and no operator passes through the simulator's Python, so a time is the host's own.

    Let the Triton kernels check themselves before this.
    """
    from . import operators

    operators.uninstall()
    try:
        yield
    finally:
        operators.install()


def _counter(name: str) -> int:
    function = getattr(ctypes.CDLL("libcuda.so.1"), name)
    function.restype = ctypes.c_long
    return int(function())
