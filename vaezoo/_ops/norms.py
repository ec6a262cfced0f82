"""Norms, each fused with the activation that follows it."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from .._bands.graph import reduce
from .._kernels import frames
from .._kernels.tensors import channels_second, empty_channels_last, from_frames, per_channel, to_frames, wide_dtype
from .._kernels.torch.norms import modulated, pooled
from . import weights
from .activations import activate, fusable
from .calling import call
from .maps import FeatureMap, apply, backend_of, computed, graph_of, mapped
from .offloading import is_offloaded
from .ordinary import LayerError, is_ordinary
from .pending import Pass, Pending


class RMSNorm(nn.Module):
    """Divides each pixel's channels by their root mean square. If `affine`, it then scales and shifts them."""

    def __init__(self, channels: int, eps: float = 1e-5, affine: bool = True, bias: bool = True) -> None:
        super().__init__()
        self.eps = eps
        self.register_parameter("weight", nn.Parameter(torch.ones(channels)) if affine else None)
        self.register_parameter("bias", nn.Parameter(torch.zeros(channels)) if affine and bias else None)

    def forward(self, x: Tensor) -> Tensor:
        return _pixel_norm(x, self.weight, self.bias, self.eps, None)  # type: ignore[arg-type,return-value]


class PixelNorm(nn.Module):
    """Scales each pixel's channels to the length √c, and then by `gamma`."""

    def __init__(self, channels: int, axes: int = 3) -> None:
        super().__init__()
        self.gamma = nn.Parameter(torch.ones(channels, *(1,) * axes))

    def forward(self, x: Tensor) -> Tensor:
        return _pixel_norm(x, self.gamma, None, 0.0, None)  # type: ignore[return-value]


class FrameNorm(nn.GroupNorm):
    """A group norm of each frame of a clip by itself."""

    def forward(self, x: Tensor) -> Tensor:
        return from_frames(super().forward(to_frames(x).contiguous()), x)


def norm(
    layer: nn.Module, x: FeatureMap, activation: nn.Module | None = None, *, scale: Any = None, shift: Any = None
) -> FeatureMap:
    """activation(layer(x) · scale + shift).

    `scale` and `shift` come together or not at all. They are (B, C) tensors, or feature maps of which each pixel covers
    a square of `x`.
    """
    name, other = fusable(activation)
    by_map, by_sample = scale is not None and scale.ndim > 2, scale is not None and scale.ndim == 2
    if is_ordinary(layer, nn.GroupNorm) and not by_sample:
        y = _group_norm(layer, x, name, {"scale_map": scale, "shift_map": shift} if by_map else {})
    elif is_ordinary(layer, PixelNorm) and scale is None:
        y = _pixel_norm(x, *_parameters(layer, x, "gamma"), None, 0.0, name)  # type: ignore[call-arg]
    elif is_ordinary(layer, RMSNorm) and (scale is None or (by_sample and layer.weight is None)):
        weight, bias = (scale, shift) if by_sample else _parameters(layer, x, "weight", "bias")
        y = _pixel_norm(x, weight, bias, layer.eps, name)  # type: ignore[arg-type]
    elif is_ordinary(layer, nn.RMSNorm) and not by_map and layer.elementwise_affine and layer.eps:
        (weight,) = _parameters(layer, x, "weight")
        y = _pixel_norm(x, scale * weight.to(scale) if by_sample else weight, shift, layer.eps, name)  # type: ignore[arg-type]
    else:
        y = _other_norm(layer, x)
        if by_map:
            y = mapped(modulated, y, scale, shift, copies=1)
        elif by_sample:
            y = mapped(
                lambda band: (band * per_channel(scale, band) + per_channel(shift, band)).to(band.dtype), y, copies=4
            )
        return activate(activation, y)
    return activate(other, y)


def _parameters(layer: nn.Module, x: FeatureMap, *names: str) -> list[Any]:
    values = weights.read(layer, x, *names)
    if values[0] is not None and values[0].numel() != x.shape[1]:
        raise LayerError(layer, f"has {values[0].numel()} channels, but the layer before it gives {x.shape[1]}.")
    return values


def _other_norm(layer: nn.Module, x: FeatureMap) -> FeatureMap:
    fixed = isinstance(layer, nn.BatchNorm2d) and not layer.training and layer.running_mean is not None
    if is_ordinary(layer, nn.Identity):
        return x
    if fixed and is_ordinary(layer, nn.BatchNorm2d) and not is_offloaded(layer):
        values = weights.read(layer, x, "running_mean", "running_var", "weight", "bias")
        return mapped(lambda band: nn.functional.batch_norm(band, *values, eps=layer.eps), x)  # type: ignore[arg-type,misc]
    if isinstance(layer, nn.LayerNorm):
        return _layer_norm(layer, x)
    if isinstance(layer, nn.RMSNorm):
        return _with_channels_last(layer, x)
    return call(layer, x, local=fixed or isinstance(layer, PixelNorm | RMSNorm))


def _with_channels_last(layer: nn.Module, x: FeatureMap) -> FeatureMap:
    """Calls one of torch's norms over the last axis."""
    return call(layer, x, around=lambda invoke, rows: channels_second(invoke(rows.movedim(1, -1))), local=True)


def _layer_norm(layer: nn.LayerNorm, x: FeatureMap) -> FeatureMap:
    """Over the channels of each pixel."""
    if not is_ordinary(layer, nn.LayerNorm) or is_offloaded(layer):
        return _with_channels_last(layer, x)
    weight, bias = (v if v is None else v.to(x.dtype) for v in _parameters(layer, x, "weight", "bias"))

    def normed(band: Tensor) -> Tensor:
        y = nn.functional.layer_norm(band.movedim(1, -1), layer.normalized_shape, weight, bias, layer.eps)
        return channels_second(y).to(band.dtype)

    return mapped(normed, x, copies=2)


def _vector(values: Tensor | None, x: FeatureMap) -> Tensor | None:
    """A norm's weight as (C,) or (B, C), and in a dtype that can be computed in."""
    if values is None:
        return None
    values = values.flatten() if values.ndim > 2 else values
    return values.to(x.dtype) if values.itemsize == 1 else values


def _pixel_norm(
    x: FeatureMap, weight: Tensor | None, shift: Tensor | None, eps: float, activation: str | None
) -> FeatureMap:
    kernel = backend_of(x).pixel_norm
    settings = {"weight": _vector(weight, x), "shift": _vector(shift, x), "eps": eps, "activation": activation}
    if isinstance(x, Pending) and x.shortcut is not None:
        last = _while_summing(x, lambda **given: kernel.run(**given, **settings))
        return Pending(x.backend, last)
    return apply(kernel, x, settings, takes_residual=True)


def _while_summing(x: Pending, kernel: Callable[..., Tensor]) -> Pass:
    """A pass of `kernel` over the sum `x`. The next block needs that sum too, so the kernel also writes it."""
    if graph_of(x) is not None:  # A node has one result, so there the sum is a node of its own.
        return Pass(kernel, {"x": x.computed()}, x.shape, x.dtype, copies=2 * (not graph_of(x).banded))  # type: ignore[union-attr]
    bias = x.bias

    def summing(**given: Any) -> Tensor:
        total = empty_channels_last(x.shape, x.dtype, x.device)
        result = kernel(**given, bias=bias, total=total)
        x.settle(total)
        return result

    return Pass(summing, {"x": x.term, "shortcut": x.shortcut}, x.shape, x.dtype)  # type: ignore[dict-item]


def _group_norm(layer: Any, x: FeatureMap, activation: str | None, maps: dict[str, Any]) -> FeatureMap:
    backend, graph, samples = backend_of(x), graph_of(x), x.shape[0]
    moments, whole, scale_shift = backend.moments.run, backend.group_norm, backend.scale_shift
    if isinstance(layer, FrameNorm) and x.ndim == 5:
        moments, samples = functools.partial(frames.moments, moments), samples * x.shape[2]
        whole, scale_shift = (frames.by_frame(kernel, backend.channels_last) for kernel in (whole, scale_shift))
    weight, shift = (_vector(values, x) for values in _parameters(layer, x, "weight", "bias"))
    settings = {"groups": layer.num_groups, "weight": weight, "shift": shift, "eps": layer.eps}
    if not isinstance(x, Pending) and not (graph and graph.banded):
        return apply(whole, x, settings | {"activation": activation}, maps=maps)
    if isinstance(x, Pending) and x.shortcut is not None and graph is None:
        summing = _while_summing(x, moments)
        affine: Any = backend.group_affine.run(summing.kernel(**summing.maps), **settings)
        source = computed(x)
    else:
        # The statistics are taken without the pending bias, which then only moves each channel's centre.
        source, bias = x.less_bias() if isinstance(x, Pending) else (x, None)
        workspace = backend.moments.workspace(x.dtype, channels=x.shape[1]) + (
            samples > x.shape[0] and not backend.fuses
        )
        affine = reduce(
            source,
            moments,
            pooled,
            lambda merged: backend.group_affine.run(merged, **settings, bias=bias),
            part_bytes=4 * samples * x.shape[1] * wide_dtype(x.dtype).itemsize,
            copies=workspace,
            part_share=workspace / 3 if backend.fuses else 0,
        )
    share = (maps["scale_map"].shape[-1] / x.shape[-1]) ** 2 if maps else 0
    source = Pending(backend, source) if isinstance(x, Pending) else source
    how: dict[str, Any] = {
        "maps": maps,
        "reductions": {"affine": affine},
        "sizes": {"map_share": share, "samples": samples},
    }
    return apply(scale_shift, source, {"activation": activation}, **how)
