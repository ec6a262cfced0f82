"""Multiplies one half of the channels by the activation of the other."""

from collections.abc import Iterator
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from ..tensors import empty_channels_last
from ..torch import elementwise
from .launching import SIZES, Tiling, addressed, dense, operator, readable
from .self_check import Examples, checked
from .tiles import activate, locate, pixels_of, read_sum, write


@triton.jit(do_not_specialize=SIZES)
def gate_kernel(
    out, x, bias, channels, pixels, height, width, parts,
    PIXELS: tl.constexpr, CHANNELS: tl.constexpr, ACTIVATION: tl.constexpr,
):  # fmt: skip
    sample, tile, channel = locate(channels, parts, CHANNELS)
    pixel = pixels_of(tile, PIXELS)
    inside = (pixel < pixels) & (channel < channels)
    values = read_sum(x, bias, None, sample, pixel, channel, inside, 2 * channels, height, width)
    gates = read_sum(x, bias, None, sample, pixel, channel + channels, inside, 2 * channels, height, width)
    write(out, values * activate(gates, ACTIVATION), sample, pixel, channel, inside, height, width)


@operator("out")
def _gate(out: Tensor, x: Tensor, bias: Tensor | None, activation: str) -> None:
    Tiling.of(out).launch(gate_kernel, out.device, addressed(out), addressed(x), bias, ACTIVATION=activation)


def _examples(make: Examples) -> Iterator[tuple[Tensor, dict[str, Any]]]:
    yield make.map(192), {"bias": make.values(192), "activation": "silu"}


@checked(elementwise.gate, _examples)
def gate(x: Tensor, *, activation: str, bias: Tensor | None = None, out: Tensor | None = None) -> Tensor:
    out = empty_channels_last((len(x), x.shape[1] // 2, *x.shape[2:]), x.dtype, x.device) if out is None else out
    _gate(out, readable(x), dense(bias), activation)
    return out
