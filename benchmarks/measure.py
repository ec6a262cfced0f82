"""Arithmetic, and the machine's limit."""

import functools
import math
import os
import platform
import re
from collections.abc import Callable
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch.utils.flop_counter import FlopCounterMode

from vaezoo._kernels.cpu.native import operators  # noqa: F401  It defines an operator that is counted.
from vaezoo._kernels.cpu.native.winograd import TILE, Layer
from vaezoo._kernels.cpu.processor import this_processor
from vaezoo._measure import timed


def executed_flops(fn: Callable[[], Any]) -> int:
    """Of the convolutions, products and attention that `fn` really runs."""

    def attention(query: Any, key: Any, *_: Any, **__: Any) -> int:
        return 4 * math.prod(query) * key[-2]

    def accumulated(total: Any, first: Any, second: Any, *_: Any, **__: Any) -> int:
        return 2 * math.prod(first) * second[-1]

    def convolution(x: Any, weight: Any, *_: Any, out_shape: Any, **__: Any) -> int:
        return 2 * math.prod(out_shape) * math.prod(weight[1:])

    def linear(x: Any, weight: Any, *_: Any, **__: Any) -> int:
        return 2 * math.prod(x) * weight[0]

    def winograd_in_c(pieces: Any, weights: Any, bias: Any, shortcut: Any, layer: Any, *_: Any, **known: Any) -> int:
        sizes = Layer(*layer)
        return 2 * math.prod(known["out_shape"]) * sizes.products * sizes.inputs * sizes.taps // TILE**2

    aten = torch.ops.aten
    missing: dict[Any, Any] = {aten._scaled_dot_product_flash_attention_for_cpu: attention, aten.baddbmm_: accumulated}
    missing |= {aten.mkldnn_convolution: convolution, torch.ops.mkldnn._convolution_pointwise: convolution}
    missing[torch.ops.mkldnn._linear_pointwise] = linear
    missing[torch.ops.vaezoo.native_winograd] = winograd_in_c
    with FlopCounterMode(display=False, custom_mapping=missing) as counter:
        counter.mod_tracker.__exit__()  # Its hooks are for a breakdown by module, and would slow every layer.
        fn()
    return counter.get_total_flops()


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
        return torch.bfloat16 in this_processor().native
    return device.type != "cuda" or torch.cuda.is_bf16_supported()


def machine(device: torch.device) -> dict[str, Any]:
    info = Path("/proc/cpuinfo")
    names = [line for line in info.read_text().splitlines() if line.startswith("model name")] if info.exists() else []
    processor = names[0].partition(":")[2].strip() if names else platform.processor()
    if names:  # A virtual machine's name may not tell the generation.
        family, model = (
            re.search(rf"^{key}\s*: (\d+)", info.read_text(), re.MULTILINE) for key in ("cpu family", "model")
        )
        processor += f" (family {family[1]}, model {model[1]})" if family and model else ""
    libraries = ["torch", "diffusers", *(["triton"] if device.type == "cuda" else ["onnxruntime", "openvino"])]
    return {
        "device": f"{torch.cuda.get_device_name(device)} in {processor}" if device.type == "cuda" else processor,
        "instructions": torch.backends.cpu.get_cpu_capability(),
        "cores": os.cpu_count(),
        "threads": torch.get_num_threads(),
        "bfloat16": has_bfloat16(device),
        "versions": {name: version(name) for name in libraries if find_spec(name)},
    }
