"""The statistics of a group norm: each part's moments, taken while a convolution is finished, and then their pool."""

from collections.abc import Iterator
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..torch import norms
from .launching import (
    MIN_TILES_PER_PART,
    SIZES,
    TILE_ELEMENTS,
    Tiling,
    addressed,
    dense,
    launch,
    next_power_of_2,
    operator,
    readable,
)
from .self_check import Examples, checked
from .tiles import locate, pixels_of, read_channels, read_sum, write


@triton.jit(do_not_specialize=[*SIZES, "tiles"])
def moments_kernel(
    out, plane, total, x, bias, shortcut, tiles, channels, pixels, height, width, parts,
    PIXELS: tl.constexpr, CHANNELS: tl.constexpr,
):  # fmt: skip
    """Welford's update for each place in the tile, and at the end the pool of those. `plane` is the stride of `out`."""
    sample, part, channel = locate(channels, parts, CHANNELS)
    count = tl.zeros((PIXELS, 1), tl.float32)
    mean = tl.zeros((PIXELS, CHANNELS), tl.float32)
    deviations = tl.zeros((PIXELS, CHANNELS), tl.float32)
    tile = part * tiles
    while (tile < (part + 1) * tiles) & (tile * PIXELS < pixels):
        pixel = pixels_of(tile, PIXELS)
        inside = (pixel < pixels) & (channel < channels)
        values = read_sum(x, bias, shortcut, sample, pixel, channel, inside, channels, height, width)
        if total is not None:
            write(total, values, sample, pixel, channel, inside, height, width)
            values = values.to(total[0].dtype.element_ty).to(tl.float32)  # The norm will read the rounded sum.
        count += (pixel < pixels).to(tl.float32)
        step = tl.where(inside, values - mean, 0.0)
        mean += step * (1 / tl.maximum(count, 1.0))
        deviations += step * (values - mean)
        tile += 1
    all_counted = tl.sum(count, 0)[None, :]
    overall = tl.sum(mean * count, 0)[None, :] / all_counted
    variance = tl.sum(deviations + count * (mean - overall) * (mean - overall), 0)[None, :] / all_counted
    place = out + (sample * parts + part) * channels + channel
    tl.store(place, tl.broadcast_to(all_counted, (1, CHANNELS)), channel < channels)
    tl.store(place + plane, overall, channel < channels)
    tl.store(place + plane + plane, variance, channel < channels)


@triton.jit
def _read_parts(moments, plane, bias, first, parts, channel, in_group, channels, PARTS: tl.constexpr):
    part = first + tl.arange(0, PARTS)[:, None]
    place, inside = moments + part * channels + channel, (part < parts) & in_group
    mean = tl.load(place + plane, inside, 0.0)
    if bias is not None:
        mean += read_channels(bias, channel, channels)
    return tl.load(place, inside, 0.0), mean, tl.load(place + plane + plane, inside, 0.0)


@triton.jit(do_not_specialize=["parts"])
def group_affine_kernel(
    out, out_plane, moments, plane, bias, weight, shift, eps, channels, groups, parts,
    PARTS: tl.constexpr, GROUP: tl.constexpr,
):  # fmt: skip
    """One program for each sample and group. It reads only the parts: first for the mean, then for the deviations."""
    sample, size = (tl.program_id(0) // groups).to(tl.int64), channels // groups
    in_group = tl.arange(0, GROUP)[None, :] < size
    channel = tl.program_id(0) % groups * size + tl.arange(0, GROUP)[None, :]
    moments += sample * parts * channels
    counts = tl.zeros((PARTS, GROUP), tl.float32)
    sums = tl.zeros((PARTS, GROUP), tl.float32)
    first = parts * 0
    while first < parts:
        count, mean, variance = _read_parts(moments, plane, bias, first, parts, channel, in_group, channels, PARTS)
        counts += count
        sums += count * mean
        first += PARTS
    overall = tl.sum(sums) / tl.sum(counts)
    deviations = tl.zeros((PARTS, GROUP), tl.float32)
    first = parts * 0
    while first < parts:
        count, mean, variance = _read_parts(moments, plane, bias, first, parts, channel, in_group, channels, PARTS)
        deviations += count * (variance + (mean - overall) * (mean - overall))
        first += PARTS
    zeros = tl.zeros((1, GROUP), tl.float32)
    centre, inverse, offset = zeros + overall, zeros + tl.rsqrt(tl.sum(deviations) / tl.sum(counts) + eps), zeros
    scale = inverse
    if bias is not None:
        centre -= read_channels(bias, channel, channels)
    if weight is not None:
        scale = inverse * read_channels(weight, channel, channels)
    if shift is not None:
        offset = read_channels(shift, channel, channels)
    place = out + sample * channels + channel
    tl.store(place, centre, in_group)
    tl.store(place + out_plane, scale, in_group)
    tl.store(place + 2 * out_plane, offset, in_group)
    tl.store(place + 3 * out_plane, inverse, in_group)


@operator("out", "total")
def _moments(out: Tensor, total: Tensor | None, x: Tensor, bias: Tensor | None, shortcut: Tensor | None) -> None:
    tiling = Tiling.of(x, summing=True)
    maps = addressed(total), addressed(x), bias, addressed(shortcut)
    tiling.launch(moments_kernel, x.device, out, out.stride(0), *maps, tiling.tiles_per_part)


@operator("out")
def _group_affine(
    out: Tensor,
    moments: Tensor,
    bias: Tensor | None,
    weight: Tensor | None,
    shift: Tensor | None,
    eps: float,
    groups: int,
) -> None:
    _, batch, parts, channels = moments.shape
    group = next_power_of_2(channels // groups)
    arguments = out, out.stride(0), moments, moments.stride(0), bias, weight, shift, eps, channels, groups, parts
    launch(group_affine_kernel, batch * groups, out.device, *arguments, PARTS=max(1, 2048 // group), GROUP=group)


def _moments_examples(make: Examples) -> Iterator[tuple[Tensor, dict[str, Any]]]:
    yield make.map(height=20), {"bias": make.values(96), "shortcut": make.map(height=20), "total": make.map(height=20)}


@checked(norms.moments, _moments_examples, comparable=lambda parts: norms.pooled([parts]).unbind())
def moments(
    x: Tensor, *, bias: Tensor | None = None, shortcut: Tensor | None = None, total: Tensor | None = None
) -> Tensor:
    out = x.new_empty(3, len(x), Tiling.of(x, summing=True).parts, x.shape[1], dtype=torch.float32)
    _moments(out, total, readable(x), dense(bias), readable(shortcut))
    return out


def moments_workspace(dtype: torch.dtype, *, channels: int, **_: Any) -> float:
    """Three values for each part, and twice that while they are pooled."""
    part_pixels = MIN_TILES_PER_PART * max(1, TILE_ELEMENTS // 2 // min(next_power_of_2(channels), 128))
    return 3 * 3 * torch.float32.itemsize / dtype.itemsize / part_pixels


def _affine_examples(make: Examples) -> Iterator[tuple[Tensor, dict[str, Any]]]:
    vectors = {name: make.values(96) for name in ("weight", "shift", "bias")}
    yield make.values(3, 2, 5, 96).abs(), vectors | {"groups": 32, "eps": 1e-6}


@checked(norms.group_affine, _affine_examples, comparable=torch.unbind)
def group_affine(
    moments: Tensor, *, groups: int, weight: Tensor | None, shift: Tensor | None, eps: float, bias: Tensor | None = None
) -> Tensor:
    out = moments.new_empty(4, moments.shape[1], moments.shape[3])
    _group_affine(out, dense(moments), dense(bias), dense(weight), dense(shift), eps, groups)
    return out
