"""The norm over each pixel's channels, with the sums before it and the activation after it, in one pass."""

from collections.abc import Iterator
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..recompute import gradients_of
from ..tensors import empty_channels_last, is_eager, needs_grad
from ..torch import norms
from .launching import SIZES, Tiling, addressed, dense, operator, per_sample, readable
from .self_check import Examples, checked
from .tiles import activate, before_activation, locate, pixels_of, read, read_channels, read_sum, write

_MIN_SQUARES = tl.constexpr(norms.MIN_LENGTH**2)


@triton.jit
def _inverse_rms(values, channels, eps):
    squares = tl.sum(values * values, 1)[:, None]
    return tl.rsqrt(tl.maximum(squares, _MIN_SQUARES, tl.PropagateNan.ALL) / channels + eps), squares


@triton.jit
def _scaled(values, weight, shift, sample, channel, channels):
    if weight is not None:
        values *= read_channels(weight[0] + sample * weight[1], channel, channels)
    if shift is not None:
        values += read_channels(shift[0] + sample * shift[1], channel, channels)
    return values


@triton.jit(do_not_specialize=SIZES)
def pixel_norm_kernel(
    out, total, x, bias, shortcut, residual, weight, shift, eps, channels, pixels, height, width, parts,
    PIXELS: tl.constexpr, CHANNELS: tl.constexpr, ACTIVATION: tl.constexpr,
):  # fmt: skip
    sample, tile, channel = locate(channels, parts, CHANNELS)
    pixel = pixels_of(tile, PIXELS)
    inside = (pixel < pixels) & (channel < channels)
    values = read_sum(x, bias, shortcut, sample, pixel, channel, inside, channels, height, width)
    if total is not None:
        write(total, values, sample, pixel, channel, inside, height, width)
    inverse, _ = _inverse_rms(values, channels, eps)
    values = activate(_scaled(values * inverse, weight, shift, sample, channel, channels), ACTIVATION)
    if residual is not None:
        values += read(residual, sample, pixel, channel, inside, height, width)
    write(out, values, sample, pixel, channel, inside, height, width)


@triton.jit(do_not_specialize=[*SIZES, "tiles"])
def pixel_norm_backward_kernel(
    out, sums, x, grad, weight, shift, eps, tiles, channels, pixels, height, width, parts,
    PIXELS: tl.constexpr, CHANNELS: tl.constexpr, ACTIVATION: tl.constexpr,
):  # fmt: skip
    """Writes the gradient of `x`. `sums`, (B, parts, 2, C), gets this part's share of the weight's and shift's."""
    sample, part, channel = locate(channels, parts, CHANNELS)
    for_weight = tl.zeros((PIXELS, CHANNELS), tl.float32)
    for_shift = tl.zeros((PIXELS, CHANNELS), tl.float32)
    tile = part * tiles
    while (tile < (part + 1) * tiles) & (tile * PIXELS < pixels):
        pixel = pixels_of(tile, PIXELS)
        inside = (pixel < pixels) & (channel < channels)
        values = read(x, sample, pixel, channel, inside, height, width)
        inverse, squares = _inverse_rms(values, channels, eps)
        unit = values * inverse
        scaled = _scaled(unit, weight, shift, sample, channel, channels)
        slope = before_activation(read(grad, sample, pixel, channel, inside, height, width), scaled, ACTIVATION)
        for_weight += slope * unit
        for_shift += slope
        slope = _scaled(slope, weight, None, sample, channel, channels)
        along = tl.where(squares > _MIN_SQUARES, tl.sum(slope * unit, 1)[:, None] / channels, 0.0)
        write(out, (slope - unit * along) * inverse, sample, pixel, channel, inside, height, width)
        tile += 1
    place = sums + (sample * parts + part) * 2 * channels + channel
    tl.store(place, tl.sum(for_weight, 0)[None, :], channel < channels)
    tl.store(place + channels, tl.sum(for_shift, 0)[None, :], channel < channels)


@operator("out", "total")
def _pixel_norm(
    out: Tensor,
    total: Tensor | None,
    x: Tensor,
    bias: Tensor | None,
    shortcut: Tensor | None,
    residual: Tensor | None,
    weight: Tensor | None,
    shift: Tensor | None,
    eps: float,
    activation: str | None,
) -> None:
    maps = addressed(out), addressed(total), addressed(x), bias, addressed(shortcut), addressed(residual)
    arguments = *maps, per_sample(weight), per_sample(shift), eps
    Tiling.of(x, all_channels=True).launch(pixel_norm_kernel, x.device, *arguments, ACTIVATION=activation)


@operator("out", "sums")
def _pixel_norm_backward(
    out: Tensor,
    sums: Tensor,
    x: Tensor,
    grad: Tensor,
    weight: Tensor | None,
    shift: Tensor | None,
    eps: float,
    activation: str | None,
) -> None:
    tiling = Tiling.of(x, all_channels=True, summing=True)
    arguments = addressed(out), sums, addressed(x), addressed(grad), per_sample(weight), per_sample(shift), eps
    tiling.launch(pixel_norm_backward_kernel, x.device, *arguments, tiling.tiles_per_part, ACTIVATION=activation)


def pixel_norm(x: Tensor, *, weight: Tensor | None, shift: Tensor | None, **keywords: Any) -> Tensor:
    if needs_grad(x, weight, shift) and is_eager(x) and keywords.keys() == {"eps", "activation"}:
        return _PixelNorm.apply(x, weight, shift, keywords)
    return pixel_norm_forward(x, weight=weight, shift=shift, **keywords)


def _settings(make: Examples) -> dict[str, Any]:
    return {"weight": make.values(2, 96), "shift": make.values(96), "eps": 1e-5, "activation": "silu"}


def _examples(make: Examples) -> Iterator[tuple[Tensor, dict[str, Any]]]:
    maps = {name: make.map() for name in ("shortcut", "total", "residual")}
    yield make.map(), _settings(make) | maps | {"bias": make.values(96), "out": make.place()}


@checked(norms.pixel_norm, _examples)
def pixel_norm_forward(
    x: Tensor,
    *,
    weight: Tensor | None,
    shift: Tensor | None,
    eps: float,
    activation: str | None,
    bias: Tensor | None = None,
    shortcut: Tensor | None = None,
    total: Tensor | None = None,
    residual: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    out = empty_channels_last(x.shape, x.dtype, x.device) if out is None else out
    maps = readable(x), dense(bias), readable(shortcut), readable(residual)
    _pixel_norm(out, total, *maps, dense(weight), dense(shift), eps, activation)
    return out


def _gradients_by_formula(
    x: Tensor, *, grad: Tensor, weight: Tensor | None, shift: Tensor | None, **settings: Any
) -> list[Tensor | None]:
    def formula(x: Tensor, weight: Tensor | None, shift: Tensor | None) -> Tensor:
        return norms.pixel_norm(x, weight=weight, shift=shift, **settings)

    return gradients_of(formula, [x, weight, shift], grad)


def _backward_examples(make: Examples) -> Iterator[tuple[Tensor, dict[str, Any]]]:
    yield make.map(), _settings(make) | {"grad": make.map()}


@checked(_gradients_by_formula, _backward_examples)
def pixel_norm_backward(
    x: Tensor, *, grad: Tensor, weight: Tensor | None, shift: Tensor | None, eps: float, activation: str | None
) -> list[Tensor | None]:
    """The gradients of `x`, `weight` and `shift`."""
    out, parts = empty_channels_last(x.shape, x.dtype, x.device), Tiling.of(x, all_channels=True, summing=True).parts
    sums = x.new_empty(len(x), parts, 2, x.shape[1], dtype=torch.float32)
    _pixel_norm_backward(out, sums, readable(x), readable(grad), dense(weight), dense(shift), eps, activation)
    totals = zip((weight, shift), sums.sum(1).unbind(1))
    return [out, *(v if v is None else total.sum_to_size(v.shape).to(v.dtype) for v, total in totals)]


class _PixelNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor | None, shift: Tensor | None, settings: dict[str, Any]) -> Tensor:
        ctx.save_for_backward(x, weight, shift)
        ctx.settings = settings
        return pixel_norm_forward(x, weight=weight, shift=shift, **settings)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        x, weight, shift = ctx.saved_tensors
        return *pixel_norm_backward(x, grad=grad, weight=weight, shift=shift, **ctx.settings), None
