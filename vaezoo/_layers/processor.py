"""What this machine's CPU is slow at."""

from collections.abc import Mapping
from typing import Any

import torch

Features = Mapping[str, Any]


def has_slow_products(features: Features) -> bool:
    """MKL uses AVX-512 on Intel's processors only, and oneDNN on all. SSE4a marks AMD's."""
    return bool(features.get("avx512_f") and features.get("sse4a"))


def has_bfloat16(features: Features) -> bool:
    """oneDNN also accepts bfloat16 on AVX-512 without these instructions, at under a third of its float32 rate."""
    return any(features.get(name) for name in ("avx512_bf16", "amx_bf16", "avx_ne_convert", "bf16"))


def _emulated(features: Features) -> frozenset[torch.dtype]:
    if not torch.backends.mkldnn.is_available():
        return frozenset({torch.bfloat16, torch.float16})
    native = {
        torch.bfloat16: torch.ops.mkldnn._is_mkldnn_bf16_supported() and has_bfloat16(features),
        torch.float16: torch.ops.mkldnn._is_mkldnn_fp16_supported(),
    }
    return frozenset(dtype for dtype in native if not native[dtype])


SLOW_PRODUCTS = has_slow_products(torch.cpu.get_capabilities())
"""Whether convolutions are faster than the matrix products that do the same."""
EMULATED = _emulated(torch.cpu.get_capabilities())
"""The dtypes that it has no instructions for."""
