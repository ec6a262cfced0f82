"""Finishes a convolution: adds its bias and a shortcut, and activates."""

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
def finish_kernel(
    out, x, bias, residual, channels, pixels, height, width, parts,
    PIXELS: tl.constexpr, CHANNELS: tl.constexpr, ACTIVATION: tl.constexpr,
):  # fmt: skip
    sample, tile, channel = locate(channels, parts, CHANNELS)
    pixel = pixels_of(tile, PIXELS)
    inside = (pixel < pixels) & (channel < channels)
    total = read_sum(x, bias, residual, sample, pixel, channel, inside, channels, height, width)
    write(out, activate(total, ACTIVATION), sample, pixel, channel, inside, height, width)


@operator("out")
def _finish(out: Tensor, x: Tensor, bias: Tensor | None, residual: Tensor | None, activation: str | None) -> None:
    maps = addressed(out), addressed(x), bias, addressed(residual)
    Tiling.of(out).launch(finish_kernel, out.device, *maps, ACTIVATION=activation)


def _examples(make: Examples) -> Iterator[tuple[Tensor, dict[str, Any]]]:
    yield make.map(), {"bias": make.values(96), "residual": make.map(), "activation": "silu", "out": make.place()}


@checked(elementwise.finish, _examples)
def finish(
    x: Tensor,
    *,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    activation: str | None = None,
    out: Tensor | None = None,
) -> Tensor:
    out = empty_channels_last(x.shape, x.dtype, x.device) if out is None else out
    _finish(out, readable(x), dense(bias), readable(residual), activation)
    return out
