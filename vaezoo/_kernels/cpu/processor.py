"""Every choice between kernels that depends on the processor."""

import functools
import platform
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from ..torch_private import processor_features

IS_X86 = platform.machine().lower() in ("x86_64", "amd64")
"""`Processor.winograd` as a constant, which a compiler can read."""


class Processor(NamedTuple):
    winograd: bool
    """Winograd's convolution in torch's operators has been measured to win, which is on x86 only."""
    slow_products: bool
    """MKL's matrix products have half oneDNN's speed. MKL uses AVX-512 on Intel's processors only, oneDNN on all."""
    native: frozenset[torch.dtype]
    """The half-precision dtypes that it has instructions for. torch emulates the others many times slower than float32.
    """
    outruns_winograd: frozenset[torch.dtype]
    """Those that it multiplies in matrix units, which gain more than Winograd's convolution in float32 does."""


def described_by(features: Mapping[str, Any]) -> Processor:
    """`features` are those of `torch.cpu.get_capabilities`."""

    def has(*names: str) -> bool:
        return any(features.get(name) for name in names)

    instructions = {
        torch.bfloat16: has("avx512_bf16", "amx_bf16", "avx_ne_convert", "bf16"),
        torch.float16: has("avx512_fp16", "amx_fp16", "avx_ne_convert", "fp16_arith"),
    }
    matrix_units = {torch.bfloat16: has("amx_bf16", "bf16"), torch.float16: has("amx_fp16")}
    return Processor(
        winograd=has("sse2"),
        slow_products=has("avx512_f") and has("sse4a"),  # SSE4a marks AMD's.
        native=frozenset(dtype for dtype in instructions if instructions[dtype]),
        outruns_winograd=frozenset(dtype for dtype in matrix_units if matrix_units[dtype]),
    )


@functools.cache
def this_processor() -> Processor:
    found = described_by(processor_features())
    if torch.backends.mkldnn.is_available():
        return found
    return found._replace(slow_products=False, native=frozenset(), outruns_winograd=frozenset())


def working_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype in which products of `dtype` are fastest."""
    return dtype if dtype.itemsize >= 4 or dtype in this_processor().native else torch.float32
