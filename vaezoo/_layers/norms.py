"""Norms, and the activations that follow them."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .._latents import widen
from .._rows.graph import Map, Rows, prefers_channels_last, rowwise, summarize, whole
from .leaves import is_plain, may_overwrite

ACTIVATIONS = ("silu", "swish", "mish", "gelu", "relu")


class PixelNorm(nn.Module):
    """Scales each pixel's channels to the length √c, and then by `gamma`."""

    def __init__(self, channels: int, axes: int = 3) -> None:
        super().__init__()
        self.gamma = nn.Parameter(torch.ones(channels, *(1,) * axes))

    def forward(self, x: Tensor) -> Tensor:
        wide = widen(x)
        y = wide * (x.shape[1] ** 0.5 / torch.linalg.vector_norm(wide, dim=1, keepdim=True).clamp_min(1e-12))
        gamma = _per_channel(self.gamma, y)
        return (y.mul_(gamma) if may_overwrite(y) else y * gamma).to(x.dtype)


class RMSNorm(nn.Module):
    """Divides each pixel's channels by their root mean square, then scales and shifts them."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(channels))
        self.bias = nn.Parameter(torch.zeros(channels))

    def forward(self, x: Tensor) -> Tensor:
        wide = widen(x)
        y = wide * (torch.linalg.vector_norm(wide, dim=1, keepdim=True).square() / x.shape[1] + 1e-5).rsqrt()
        weight, bias = _per_channel(self.weight, y), _per_channel(self.bias, y)
        return torch.addcmul(bias, y, weight, out=y if may_overwrite(y) else None).to(x.dtype)


def activate(x: Map, name: str | None) -> Map:
    """The activation `name`, one of `ACTIVATIONS`; None is the identity."""
    return x if name is None else rowwise(lambda band: _activate(band, name, False), x, shape=x.shape)


def gate(x: Map) -> Map:
    """The first half of the channels, times the SiLU of the second."""
    half = x.shape[1] // 2
    return rowwise(lambda band: band[:, :half] * F.silu(band[:, half:]), x, copies=0.5)


def dropout(x: Map, probability: float, training: bool) -> Map:
    if not (probability and training):
        return x
    return rowwise(lambda band: F.dropout(band, probability), x, shape=x.shape, copies=1)


def norm(layer: nn.Module, x: Map, activation: str | None = None) -> Map:
    """`layer(x)` and then the activation."""
    if isinstance(x, Rows) and is_plain(layer, nn.GroupNorm):
        return _group_norm_in_bands(layer, x, activation)
    ours = is_plain(layer, PixelNorm, RMSNorm, nn.GroupNorm, nn.BatchNorm2d)

    def apply(band: Tensor) -> Tensor:
        if isinstance(layer, nn.GroupNorm) and prefers_channels_last(band.device) and band.stride(1) == 1:
            band = _centred(band, layer.num_groups) if ours else band.contiguous()
        return _activate(layer(band), activation, ours)

    if not isinstance(x, Rows):
        return apply(x)
    if isinstance(layer, PixelNorm | RMSNorm) or (isinstance(layer, nn.BatchNorm2d) and not layer.training):
        return rowwise(apply, x, shape=x.shape, copies=_scratch(x, activation, 2 * ours) + 3 / x.shape[1] + (not ours))
    return whole(apply, x)


def modulated_norm(layer: nn.Module, x: Map, scale: Map, shift: Map, activation: str) -> Map:
    """`layer(x) · scale + shift` and then the activation. Each pixel of `scale` and `shift` covers a square of `x`."""
    if isinstance(x, Rows) and is_plain(layer, nn.GroupNorm):
        return _group_norm_in_bands(layer, x, activation, scale, shift)

    def apply(band: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
        return _activate(_modulate(band, scale.to(band.dtype), shift.to(band.dtype)), activation, True)

    return rowwise(apply, norm(layer, x), scale, shift, shape=x.shape, copies=1)


def _activate(x: Tensor, name: str | None, fresh: bool) -> Tensor:
    if name is None:
        return x
    if name.lower() == "gelu":
        return F.gelu(x)
    function = {"silu": F.silu, "swish": F.silu, "mish": F.mish, "relu": F.relu}[name.lower()]
    return function(x, inplace=fresh and may_overwrite(x))


def _centred(x: Tensor, groups: int) -> Tensor:
    """Each group less its mean, which a group norm cannot tell. torch's channels-last kernel sums raw squares."""
    if x.itemsize < 4:  # Their own rounding is the larger error.
        return x
    means = x.detach().mean(list(range(2, x.ndim)), keepdim=True).unflatten(1, (groups, -1))
    return x - means.mean(2, keepdim=True).expand_as(means).flatten(1, 2)


def _scratch(x: Rows, activation: str | None, wide_copies: int) -> float:
    """In copies of a band: half precision is widened, and GELU has no in-place form."""
    widened = 2 * wide_copies if x.graph.dtype.itemsize < 4 else 0
    return max(widened, (activation or "").lower() == "gelu")


def _per_channel(values: Tensor, like: Tensor) -> Tensor:
    return values.to(like.device, like.dtype).reshape(-1, *(1,) * (like.ndim - 2))


def _modulate(x: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    """`x · scale + shift`, with the coarser `scale` and `shift` repeated by broadcasting instead of by copying."""
    height, width = scale.shape[-2:]
    cells = x.movedim(1, -1).unflatten(-2, (width, -1)).unflatten(-4, (height, -1))
    scale, shift = (v.movedim(1, -1)[..., None, :, None, :] for v in (scale, shift))
    return torch.addcmul(shift, cells, scale).flatten(-3, -2).flatten(-4, -3).movedim(-1, 1)


def _group_norm_in_bands(layer: nn.Module, x: Rows, activation: str | None, *modulation: Map) -> Map:
    """The statistics of all rows are gathered first. Each band is then one multiply-add."""
    assert isinstance(layer, nn.GroupNorm)
    batch, channels = x.shape[:2]

    def affine(moments: Tensor) -> Tensor:
        _, mean, variance = _pool(moments.unflatten(2, (layer.num_groups, -1)), 3)[..., None]
        weight, bias = (v.to(mean).view(layer.num_groups, -1) for v in (layer.weight, layer.bias))
        scale = weight * (variance + layer.eps).rsqrt()
        return torch.stack([scale, bias - mean * scale]).view(2, batch, channels, *(1,) * (x.ndim - 2))

    def apply(band: Tensor, *rest: Tensor) -> Tensor:
        scale, shift = rest[-1]
        if modulation:
            y = _modulate(widen(band), scale * rest[0], torch.addcmul(rest[1], shift, rest[0]))
        else:
            y = torch.addcmul(shift, widen(band), scale)
        return _activate(y, activation, True).to(band.dtype)

    ratio = x.graph.wide_itemsize / x.graph.dtype.itemsize
    size = 3 * batch * channels * x.graph.wide_itemsize
    summary = summarize(x, _moments, _merge, affine, size=size, copies=ratio if ratio == 1 else 2 * ratio)
    coarse = 2 * ratio * (modulation[0].shape[-1] / x.shape[-1]) ** 2 if modulation else 0
    copies = _scratch(x, activation, 2) + coarse
    return rowwise(apply, x, *modulation, summaries=[summary], shape=x.shape, copies=copies)


def _moments(x: Tensor) -> Tensor:
    """The count, mean and variance of each sample's channels, as (3, b, c)."""
    wide, axes = widen(x), list(range(2, x.ndim))
    mean = wide.mean(axes, keepdim=True)
    centred = wide - mean
    variance = (centred.mul_(centred) if may_overwrite(centred) else centred.square()).mean(axes)
    return torch.stack([torch.full_like(variance, x.shape[2:].numel()), mean.flatten(1), variance])


def _merge(parts: Sequence[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else _pool(torch.stack(list(parts), 1), 1)


def _pool(moments: Tensor, axis: int) -> Tensor:
    """Combine the (count, mean, variance) of sets along `axis`, without the cancellation of a sum of squares."""
    count, mean, variance = moments
    total = count.sum(axis - 1, keepdim=True)
    share = count / total
    pooled = (mean * share).sum(axis - 1, keepdim=True)
    spread = ((variance + (mean - pooled).square()) * share).sum(axis - 1, keepdim=True)
    return torch.stack([total, pooled, spread]).squeeze(axis)
