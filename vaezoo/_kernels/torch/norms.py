"""Norms, each with the activation that follows it."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..tensors import (
    at_least_fp32,
    is_traced,
    may_overwrite,
    per_channel,
    split_axis,
    wide_dtype,
    without_autocast,
    written,
)
from ..torch_private import is_transformed
from .elementwise import activated, summed

MIN_LENGTH = 1e-12
"""The floor on the length of a pixel's channels, in a norm that has no epsilon."""


def pixel_norm(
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
    """activation(u / rms(u) · weight + shift) + residual, over each pixel's channels, with u = x + bias + shortcut.

    `weight` and `shift` are (C,), or (B, C) if they differ between samples. If `total` is given, u is written there.
    """
    u = written(summed(x, bias, shortcut), total)
    length = torch.linalg.vector_norm(u, dim=1, keepdim=True, dtype=wide_dtype(x.dtype))
    channels = int(x.shape[1])  # A tracer's sizes are tensors, and would make the root a float64.
    root = channels**0.5
    if weight is None and eps and may_overwrite(u):  # One pass, with no copy in float32.
        inverse = torch.add(eps, length.square(), alpha=1 / channels).rsqrt()  # type: ignore[call-overload]
        y = activated(torch.mul(u, inverse, out=torch.empty_like(u, dtype=x.dtype)), activation, True)
        return written(y if residual is None else y + residual, out)
    y = u * ((length.square() + eps * channels).rsqrt() if eps else length.clamp_min(MIN_LENGTH).reciprocal())
    in_place = y if may_overwrite(y) else None
    if weight is not None and shift is not None:
        y = torch.addcmul(per_channel(shift, y), y, per_channel(weight, y), value=root, out=in_place)
    else:
        y = torch.mul(y, root if weight is None else per_channel(at_least_fp32(weight) * root, y), out=in_place)
    y = activated(y.to(x.dtype), activation, True)
    return written(y if residual is None else y + residual, out)


def pixel_norm_workspace(dtype: torch.dtype, *, activation: str | None, channels: int, **_: Any) -> float:
    return _widened_copies(dtype, activation) + 3 * wide_dtype(dtype).itemsize / dtype.itemsize / channels


def _widened_copies(dtype: torch.dtype, activation: str | None) -> float:
    """Half precision has an input and a result in float32, and GELU has no in-place form."""
    return 4 if dtype.itemsize < 4 else activation == "gelu"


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
    """activation(group norm(x) · scale_map + shift_map). Each pixel of the two maps covers a square of `x`."""
    weight, shift = (v if v is None else v.to(x.dtype) for v in (weight, shift))
    with without_autocast(x.device):
        # torch's forward derivative of a group norm takes no channels-last input.
        y = F.group_norm(x.contiguous() if not is_traced() and is_transformed() else x, groups, weight, shift, eps)
    return activated(y if scale_map is None else modulated(y, scale_map, shift_map), activation, True)


def group_norm_workspace(dtype: torch.dtype, **_: Any) -> float:
    return 1  # A copy in another layout, or the result before it is modulated.


def modulated(x: Tensor, scale: Tensor, shift: Any) -> Tensor:
    """`x · scale + shift`, with the coarser `scale` and `shift` repeated by broadcasting instead of by copying."""
    height, width = scale.shape[-2:]
    squares = split_axis(split_axis(x, -1, (width, -1)), -3, (height, -1))
    scale, shift = (v.to(x.dtype)[..., None, :, None] for v in (scale, shift))
    # The first operand decides the layout of the result.
    y = squares * scale
    return (y.add_(shift) if may_overwrite(y) else y + shift).flatten(-2).flatten(-3, -2)


def moments(
    x: Tensor, *, bias: Tensor | None = None, shortcut: Tensor | None = None, total: Tensor | None = None
) -> Tensor:
    """The count, mean and variance of each channel of x + bias + shortcut, as (3, B, parts, C). Here parts is 1.

    With `group_affine` and `scale_shift`, this is a group norm in steps that each need only a band of rows.
    If `total` is given, the sum is written there.
    """
    wide, axes = at_least_fp32(written(summed(x, bias, shortcut), total)), list(range(2, x.ndim))
    mean = wide.mean(axes, keepdim=True)
    centred = wide - mean
    variance = (centred.mul_(centred) if may_overwrite(centred) else centred.square()).mean(axes)
    return torch.stack([torch.full_like(variance, x.shape[2:].numel()), mean.flatten(1), variance]).unsqueeze(2)


def moments_workspace(dtype: torch.dtype, **_: Any) -> float:
    return 4 if dtype.itemsize < 4 else 1


def pooled(parts: Sequence[Tensor]) -> Tensor:
    """The `moments` of several bands, as those of all together."""
    joined = parts[0] if len(parts) == 1 else torch.cat(list(parts), 2)
    return joined if joined.shape[2] == 1 else _pool(joined, [1])


def _pool(moments: Tensor, axes: list[int]) -> Tensor:
    """Combine (count, mean, variance) along `axes`, without the cancellation of a sum of squares."""
    count, mean, variance = moments
    total = count.sum(axes, keepdim=True)
    share = count / total
    overall = (mean * share).sum(axes, keepdim=True)
    return torch.stack([total, overall, ((variance + (mean - overall).square()) * share).sum(axes, keepdim=True)])


def group_affine(
    moments: Tensor, *, groups: int, weight: Tensor | None, shift: Tensor | None, eps: float, bias: Tensor | None = None
) -> Tensor:
    """From the `moments` of x, the group norm of x + bias as (x − centre) · scale + shift.

    The result is (4, B, C): centre, scale, shift, and the scale without `weight`, which a backward pass needs.
    """
    if bias is not None:
        moments = torch.stack([moments[0], moments[1] + bias, moments[2]])
    grouped = moments.unflatten(3, (groups, -1))
    _, mean, variance = _pool(grouped, [1, 3]).squeeze(2).expand(-1, -1, -1, grouped.shape[4]).flatten(2)
    inverse = (variance + eps).rsqrt()
    centre, scale = mean if bias is None else mean - bias, inverse if weight is None else inverse * weight
    return torch.stack([centre, scale, torch.zeros_like(mean) if shift is None else shift.expand_as(mean), inverse])


def scale_shift(
    x: Tensor,
    *,
    affine: Tensor,
    activation: str | None,
    scale_map: Tensor | None = None,
    shift_map: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """The last step of a group norm: apply the result of `group_affine`, then the maps, then the activation."""
    scale, shift = per_channel(affine[1], x), per_channel(torch.addcmul(affine[2], affine[0], affine[1], value=-1), x)
    if scale_map is None or shift_map is None:
        y = torch.addcmul(shift, at_least_fp32(x), scale)
    else:
        y = modulated(at_least_fp32(x), scale_map * scale, torch.addcmul(shift_map, scale_map, shift))
    return written(activated(y, activation, True).to(x.dtype), out)


def scale_shift_workspace(dtype: torch.dtype, *, activation: str | None, map_share: float = 0, **_: Any) -> float:
    """`map_share` is the size of `scale_map` over that of the input."""
    return _widened_copies(dtype, activation) + 2 * map_share * wide_dtype(dtype).itemsize / dtype.itemsize
