"""The time and the peak memory of a call, for `vaezoo check`, `vaezoo compare` and the benchmark."""

import itertools
import time
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from ._kernels import devices, torch_private

T = TypeVar("T")


def timed(fn: Callable[[], T], device: torch.device) -> tuple[float, T]:
    """The seconds that `fn` takes, with the work that it queues on `device`, and its result."""
    wait = (lambda: None) if device.type == "cpu" else lambda: torch.accelerator.synchronize(device)
    wait()
    start = time.perf_counter()
    result = fn()
    wait()
    return time.perf_counter() - start, result


def peak_memory(fn: Callable[[], T], device: torch.device | str = "cpu") -> tuple[Any, T]:
    """The most bytes that torch's allocator hands out during `fn`, workspaces included, and its result.

    Apple GPUs and some allocators keep no such figure, and give None.
    """
    device = torch.device(device)
    if device.type != "cpu":
        before = devices.reset_peak(device)
        result = fn()
        peak = devices.peak_since_reset(device)
        return (None if before is None or peak is None else peak - before), result
    allocations, result = torch_private.cpu_allocations(fn)
    return max(itertools.accumulate(allocations, initial=0)), result
