"""Peak memory, arithmetic and the machine's limit."""

import functools
import gc
import math
import os
import platform
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch._C._profiler import ProfilerActivity, RecordScope
from torch.utils.flop_counter import FlopCounterMode

from vaezoo._layers.processor import EMULATED


def timed(fn: Callable[[], Any], device: torch.device) -> tuple[float, Any]:
    wait = (lambda: None) if device.type == "cpu" else torch.accelerator.synchronize
    wait()
    start = time.perf_counter()
    result = fn()
    wait()
    return time.perf_counter() - start, result


def peak_memory(fn: Callable[[], Any], device: torch.device | str = "cpu") -> tuple[int, Any]:
    """The most bytes that torch's allocator has handed out during `fn`, the kernels' workspaces included."""
    if torch.device(device).type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before, result = torch.cuda.memory_allocated(), fn()
        return torch.cuda.max_memory_allocated() - before, result
    # Below torch.profiler, to record allocations alone: recording every operator too would slow thin bands.
    config = torch.autograd.profiler.profile(profile_memory=True, use_kineto=True).config()
    torch.autograd._prepare_profiler(config, {ProfilerActivity.CPU})
    torch.autograd._enable_profiler(config, {ProfilerActivity.CPU}, {RecordScope.USER_SCOPE})  # type: ignore[call-arg]
    gc.disable()  # Older garbage, freed meanwhile, would count against what `fn` allocates.
    try:
        result = fn()
    finally:
        gc.enable()
        recorded: Any = torch.autograd._disable_profiler()
    events = [event for event in recorded.events() if event.name() == "[memory]"]
    live = most = 0
    for event in sorted(events, key=lambda event: event.start_ns()):
        live += event.nbytes()
        most = max(most, live)
    return most, result


def executed_flops(fn: Callable[[], Any]) -> int:
    """Of the convolutions, products and attention that `fn` really runs."""

    def attention(query: Any, key: Any, *_: Any, **__: Any) -> int:
        return 4 * math.prod(query) * key[-2]

    def accumulated(total: Any, first: Any, second: Any, *_: Any, **__: Any) -> int:
        return 2 * math.prod(first) * second[-1]

    aten = torch.ops.aten
    missing = {aten._scaled_dot_product_flash_attention_for_cpu: attention, aten.baddbmm_: accumulated}
    with FlopCounterMode(display=False, custom_mapping=missing) as counter:
        counter.mod_tracker.__exit__()  # Its hooks are for a breakdown by module, and would slow every layer.
        fn()
    return counter.get_total_flops()


@functools.cache
def best_rate(device: torch.device, dtype: torch.dtype) -> float:
    """FLOP/s of the fastest of a few large convolutions and matrix products."""
    rates, scale = [], 1 if device.type == "cpu" else 4
    for width in (128, 256, 512):
        x = torch.randn(scale**2, width, 64, 64, device=device, dtype=dtype).contiguous(
            memory_format=torch.channels_last
        )
        weight = torch.randn(width, width, 3, 3, device=device, dtype=dtype).contiguous(
            memory_format=torch.channels_last
        )
        square = torch.randn(4 * width * scale, 4 * width * scale, device=device, dtype=dtype)
        stack = torch.randn(32, width * scale, width * scale, device=device, dtype=dtype)
        for fn, flops in (
            (functools.partial(F.conv2d, x, weight, padding=1), 18 * x.numel() * width),
            (functools.partial(torch.mm, square, square), 2 * len(square) ** 3),
            (functools.partial(torch.bmm, stack, stack), 2 * stack.numel() * stack.shape[1]),
        ):
            rates.append(flops / min(timed(fn, device)[0] for _ in range(8)))
    return max(rates)


def has_bfloat16(device: torch.device) -> bool:
    if device.type == "cpu":
        return torch.bfloat16 not in EMULATED
    return device.type != "cuda" or torch.cuda.is_bf16_supported()


def machine(device: torch.device) -> dict[str, Any]:
    import diffusers

    info = Path("/proc/cpuinfo")
    names = [line for line in info.read_text().splitlines() if line.startswith("model name")] if info.exists() else []
    processor = names[0].partition(":")[2].strip() if names else platform.processor()
    return {
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else processor,
        "instructions": torch.backends.cpu.get_cpu_capability(),
        "cores": os.cpu_count(),
        "threads": torch.get_num_threads(),
        "bfloat16": has_bfloat16(device),
        "torch": torch.__version__,
        "diffusers": diffusers.__version__,
    }
