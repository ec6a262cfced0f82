"""Applies a group norm whose statistics are known, and gives its gradients."""

from collections.abc import Iterator
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..recompute import gradients_of
from ..tensors import empty_channels_last, is_eager, needs_grad
from ..torch import elementwise, norms
from .group_moments import group_affine, moments
from .launching import SIZES, Tiling, addressed, dense, operator, readable, strided
from .self_check import Examples, checked
from .tiles import activate, address_at, before_activation, locate, pixels_of, position, read, read_channels, write


@triton.jit
def _read_affine(affine, plane, sample, channel, channels):
    """The centre, the scale and the shift."""
    first = affine + sample * channels
    centre = read_channels(first, channel, channels)
    return centre, read_channels(first + plane, channel, channels), read_channels(first + 2 * plane, channel, channels)


@triton.jit(do_not_specialize=[*SIZES, "side"])
def scale_shift_kernel(
    out, x, affine, plane, scale_map, shift_map, side, channels, pixels, height, width, parts,
    PIXELS: tl.constexpr, CHANNELS: tl.constexpr, ACTIVATION: tl.constexpr,
):  # fmt: skip
    """Each pixel of the two maps covers `side` × `side` pixels of `x`."""
    sample, tile, channel = locate(channels, parts, CHANNELS)
    pixel = pixels_of(tile, PIXELS)
    inside = (pixel < pixels) & (channel < channels)
    centre, scale, shift = _read_affine(affine, plane, sample, channel, channels)
    values = (read(x, sample, pixel, channel, inside, height, width) - centre) * scale + shift
    if scale_map is not None:
        frame, row, column = position(pixel, height, width)
        row, column = row // side, column // side
        values *= tl.load(address_at(scale_map, sample, frame, row, column) + channel, inside, 0.0).to(tl.float32)
        values += tl.load(address_at(shift_map, sample, frame, row, column) + channel, inside, 0.0).to(tl.float32)
    write(out, activate(values, ACTIVATION), sample, pixel, channel, inside, height, width)


@triton.jit(do_not_specialize=[*SIZES, "tiles"])
def group_norm_sums_kernel(
    sums, x, grad, affine, plane, tiles, channels, pixels, height, width, parts,
    PIXELS: tl.constexpr, CHANNELS: tl.constexpr, ACTIVATION: tl.constexpr,
):  # fmt: skip
    """Into `sums`, (B, parts, 2, C): the gradient before the activation, summed alone and times the centred input."""
    sample, part, channel = locate(channels, parts, CHANNELS)
    centre, scale, shift = _read_affine(affine, plane, sample, channel, channels)
    alone = tl.zeros((PIXELS, CHANNELS), tl.float32)
    with_input = tl.zeros((PIXELS, CHANNELS), tl.float32)
    tile = part * tiles
    while (tile < (part + 1) * tiles) & (tile * PIXELS < pixels):
        pixel = pixels_of(tile, PIXELS)
        inside = (pixel < pixels) & (channel < channels)
        centred = read(x, sample, pixel, channel, inside, height, width) - centre
        slope = read(grad, sample, pixel, channel, inside, height, width)
        slope = before_activation(slope, centred * scale + shift, ACTIVATION)
        alone += slope
        with_input += slope * centred
        tile += 1
    place = sums + (sample * parts + part) * 2 * channels + channel
    tl.store(place, tl.sum(alone, 0)[None, :], channel < channels)
    tl.store(place + channels, tl.sum(with_input, 0)[None, :], channel < channels)


@triton.jit(do_not_specialize=SIZES)
def group_norm_backward_kernel(
    out, x, grad, affine, plane, corrections, channels, pixels, height, width, parts,
    PIXELS: tl.constexpr, CHANNELS: tl.constexpr, ACTIVATION: tl.constexpr,
):  # fmt: skip
    """`corrections`, (B, 2, C), are what reaches the input through the mean and through the variance."""
    sample, tile, channel = locate(channels, parts, CHANNELS)
    pixel = pixels_of(tile, PIXELS)
    inside = (pixel < pixels) & (channel < channels)
    centre, scale, shift = _read_affine(affine, plane, sample, channel, channels)
    centred = read(x, sample, pixel, channel, inside, height, width) - centre
    slope = read(grad, sample, pixel, channel, inside, height, width)
    slope = before_activation(slope, centred * scale + shift, ACTIVATION) * scale
    slope -= read_channels(corrections + sample * 2 * channels, channel, channels)
    slope -= centred * read_channels(corrections + (sample * 2 + 1) * channels, channel, channels)
    write(out, slope, sample, pixel, channel, inside, height, width)


@operator("out")
def _scale_shift(
    out: Tensor, x: Tensor, affine: Tensor, scale_map: Tensor | None, shift_map: Tensor | None, activation: str | None
) -> None:
    side = 1 if scale_map is None else x.shape[-1] // scale_map.shape[-1]
    arguments = addressed(out), addressed(x), affine, affine.stride(0), strided(scale_map), strided(shift_map), side
    Tiling.of(x).launch(scale_shift_kernel, x.device, *arguments, ACTIVATION=activation)


@operator("sums")
def _group_norm_sums(sums: Tensor, x: Tensor, grad: Tensor, affine: Tensor, activation: str | None) -> None:
    tiling = Tiling.of(x, summing=True)
    arguments = sums, addressed(x), addressed(grad), affine, affine.stride(0), tiling.tiles_per_part
    tiling.launch(group_norm_sums_kernel, x.device, *arguments, ACTIVATION=activation)


@operator("out")
def _group_norm_backward(
    out: Tensor, x: Tensor, grad: Tensor, affine: Tensor, corrections: Tensor, activation: str | None
) -> None:
    arguments = addressed(out), addressed(x), addressed(grad), affine, affine.stride(0), corrections
    Tiling.of(x).launch(group_norm_backward_kernel, x.device, *arguments, ACTIVATION=activation)


def _examples(make: Examples) -> Iterator[tuple[Tensor, dict[str, Any]]]:
    maps = {name: make.map(height=3, width=5) for name in ("scale_map", "shift_map")}
    yield make.map(), maps | {"affine": make.values(4, 2, 96).float(), "activation": "silu", "out": make.place()}


@checked(norms.scale_shift, _examples)
def scale_shift(
    x: Tensor,
    *,
    affine: Tensor,
    activation: str | None,
    scale_map: Tensor | None = None,
    shift_map: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    out = empty_channels_last(x.shape, x.dtype, x.device) if out is None else out
    _scale_shift(out, readable(x), dense(affine), readable(scale_map), readable(shift_map), activation)
    return out


def group_norm(
    x: Tensor,
    *,
    groups: int,
    weight: Tensor | None,
    shift: Tensor | None,
    eps: float,
    activation: str | None,
    scale_map: Tensor | None = None,
    shift_map: Tensor | None = None,
) -> Tensor:
    if needs_grad(x, weight, shift, scale_map, shift_map) and is_eager(x):
        return _GroupNorm.apply(x, weight, shift, scale_map, shift_map, groups, eps, activation)
    affine = group_affine(moments(x), groups=groups, weight=weight, shift=shift, eps=eps)
    return scale_shift(x, affine=affine, activation=activation, scale_map=scale_map, shift_map=shift_map)


def _gradients_by_formula(
    x: Tensor, *, grad: Tensor, affine: Tensor, weight: Any, shift: Any, out: Tensor | None = None, **settings: Any
) -> list[Tensor | None]:
    def formula(x: Tensor, weight: Tensor | None, shift: Tensor | None) -> Tensor:
        return norms.group_norm(x.float().contiguous(), weight=weight, shift=shift, **settings).to(x.dtype)

    return gradients_of(formula, [x, weight, shift], grad)


def _backward_examples(make: Examples) -> Iterator[tuple[Tensor, dict[str, Any]]]:
    x, layer = make.map(), {"groups": 32, "weight": make.values(96), "shift": make.values(96), "eps": 1e-6}
    affine = norms.group_affine(norms.moments(x), **layer)  # type: ignore[arg-type]
    yield x, layer | {"grad": make.map(), "affine": affine, "activation": "silu"}


@checked(_gradients_by_formula, _backward_examples)
def group_norm_backward(
    x: Tensor,
    *,
    grad: Tensor,
    affine: Tensor,
    groups: int,
    weight: Tensor | None,
    shift: Tensor | None,
    eps: float,
    activation: str | None,
    out: Tensor | None = None,
) -> list[Tensor | None]:
    """The gradients of `x`, `weight` and `shift`. The first may be written to `out`, which may be `grad`."""
    x, grad, (batch, channels) = readable(x), readable(grad), x.shape[:2]
    parts = x.new_empty(batch, Tiling.of(x, summing=True).parts, 2, channels, dtype=torch.float32)
    _group_norm_sums(parts, x, grad, affine, activation)
    sums, (_, scale, _, inverse) = parts.sum(1), affine
    by_group = (sums * scale[:, None]).unflatten(2, (groups, -1))
    corrections = (by_group.mean(3, keepdim=True) / x.shape[2:].numel()).expand_as(by_group).flatten(2).contiguous()
    corrections[:, 1] *= inverse.square()
    out = empty_channels_last(x.shape, x.dtype, x.device) if out is None else out
    _group_norm_backward(out, x, grad, affine, corrections, activation)
    totals = (weight, sums[:, 1] * inverse), (shift, sums[:, 0])
    return [out, *(v if v is None else total.sum(0).to(v.dtype) for v, total in totals)]


class _GroupNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Any, shift: Any, scale_map: Any, shift_map: Any, *settings: Any) -> Tensor:
        groups, eps, activation = settings
        affine = group_affine(moments(x), groups=groups, weight=weight, shift=shift, eps=eps)
        ctx.save_for_backward(x, weight, shift, scale_map, shift_map, affine)
        ctx.settings = {"groups": groups, "eps": eps, "activation": activation}
        return scale_shift(x, affine=affine, activation=activation, scale_map=scale_map, shift_map=shift_map)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        x, weight, shift, scale_map, shift_map, affine = ctx.saved_tensors
        settings, map_grads = dict(ctx.settings), [None, None]

        def formula(x: Tensor, weight: Any, shift: Any, scale_map: Any, shift_map: Any) -> Tensor:
            return norms.group_norm(x, weight=weight, shift=shift, scale_map=scale_map, shift_map=shift_map, **settings)

        if scale_map is not None and torch.is_grad_enabled():
            return *gradients_of(formula, [x, weight, shift, scale_map, shift_map], grad), None, None, None
        if scale_map is not None:
            grad, *map_grads = _through_maps(x, grad, affine, scale_map, shift_map, settings["activation"])
            settings |= {"activation": None, "out": grad}
        found = group_norm_backward(x, grad=grad, affine=affine, weight=weight, shift=shift, **settings)
        return *found, *map_grads, None, None, None


def _through_maps(
    x: Tensor, grad: Tensor, affine: Tensor, scale_map: Tensor, shift_map: Tensor, activation: str | None
) -> tuple[Any, ...]:
    """The gradients of the plain norm's result and of the two maps. It works in place, as these tensors are huge."""
    height, width = scale_map.shape[-2:]

    def squares(values: Tensor) -> Tensor:
        return values.unflatten(-1, (width, -1)).unflatten(-3, (height, -1))

    inner = scale_shift(x, affine=affine, activation=None, scale_map=scale_map, shift_map=shift_map)
    if activation == "silu":
        torch.ops.aten.silu_backward(grad, inner, grad_input=inner)
    else:
        inner.copy_(gradients_of(lambda u: elementwise.activated(u, activation, False), [inner], grad)[0])
    halves = zip(*(values.chunk(2 if x.ndim == 5 else 1, 2) for values in (x, inner)))
    sums = [squares(scale_shift(part, affine=affine, activation=None).mul_(g)).sum((-3, -1)) for part, g in halves]
    scale_grad = torch.cat(sums, 2)
    shift_grad = squares(inner).sum((-3, -1))
    squares(inner).mul_(scale_map[..., None, :, None])
    return inner, scale_grad.to(scale_map.dtype), shift_grad.to(shift_map.dtype)
