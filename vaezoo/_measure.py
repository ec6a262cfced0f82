"""The time and the peak memory of a call, for `vaezoo check`, `vaezoo compare` and the benchmark."""

import gc
import time
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch._C._profiler import ProfilerActivity, RecordScope

from ._kernels import devices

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
    # Below torch.profiler, to record allocations alone: recording every operator too would slow thin bands.
    config = torch.autograd.profiler.profile(profile_memory=True, use_kineto=True).config()
    torch.autograd._prepare_profiler(config, {ProfilerActivity.CPU})
    torch.autograd._enable_profiler(config, {ProfilerActivity.CPU}, {RecordScope.USER_SCOPE})  # type: ignore[call-arg]
    collecting = gc.isenabled()
    gc.disable()  # Older garbage, freed meanwhile, would count against what `fn` allocates.
    try:
        result = fn()
    finally:
        if collecting:
            gc.enable()
        recorded: Any = torch.autograd._disable_profiler()
    live = most = 0
    for event in sorted((e for e in recorded.events() if e.name() == "[memory]"), key=lambda e: e.start_ns()):
        live += event.nbytes()
        most = max(most, live)
    return most, result
