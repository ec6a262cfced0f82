"""The norms in C: each in one pass, or as values that the convolution applies while it reads."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from ...convolution import Applied
from ...tensors import empty_channels_last, is_channels_last, to_channels_last
from .library import Library
from .structures import ACTIVATIONS, NormJob, NormValues, SumsJob, map_of

LEAST_PER_THREAD = 1 << 14
"""Elements. Waking a thread for fewer costs more than it saves."""


def readable(x: Tensor) -> Tensor:
    return x if is_channels_last(x) or x.shape[1] == 1 else to_channels_last(x)


def of_pixel_norm(*, weight: Tensor | None, shift: Tensor | None, eps: float, activation: str | None) -> NormValues:
    if weight is not None and shift is not None and weight.shape != shift.shape:
        weight, shift = torch.broadcast_tensors(weight, shift)
    scale, shift = (None if vector is None else vector.float().contiguous() for vector in (weight, shift))
    return NormValues(None, scale, shift, eps, activation)


def of_scale_shift(affine: Tensor, *, activation: str | None) -> NormValues:
    centre, scale, shift, _ = affine.float().contiguous()
    return NormValues(centre, scale, shift, None, activation)


def of_activation(*, activation: str | None) -> NormValues:
    return NormValues(activation=activation)


def as_values(applied: Applied) -> Callable[..., NormValues] | None:
    """What gives the values of a norm from those of its reductions. None if the C kernels lack it."""
    makers: dict[str, Callable[..., NormValues]] = {
        "pixel_norm": of_pixel_norm,
        "scale_shift": of_scale_shift,
        "finish": of_activation,
    }
    if applied.name not in makers or applied.settings["activation"] not in ACTIVATIONS:
        return None
    return lambda *reduced: makers[applied.name](*reduced, **applied.settings)


def normalised(kernels: Library, x: Tensor, norm: NormValues) -> Tensor:
    x = readable(x)
    y = empty_channels_last(x.shape, x.dtype, x.device)
    if x.is_meta:
        return y
    kernels.run("normalise", NormJob(input=map_of([x]), output=map_of([y]), norm=norm.structure(x)), _threads_for(x))
    return y


def moments(kernels: Library, x: Tensor) -> Tensor:
    x, threads = readable(x), _threads_for(x)
    parts = math.ceil(threads / len(x))
    sums = x.new_zeros(len(x), parts, 2, x.shape[1], dtype=torch.float64)
    if not x.is_meta:
        kernels.run("sum_values_and_squares", SumsJob(input=map_of([x]), sums=sums.data_ptr(), parts=parts), threads)
    count = math.prod(x.shape[2:])
    mean, mean_square = sums.sum(1).div_(count).unbind(1)
    result = x.new_full((3, len(x), 1, x.shape[1]), count, dtype=torch.float32)
    result[1, :, 0] = mean
    result[2, :, 0] = mean_square.addcmul_(mean, mean, value=-1).clamp_min_(0)
    return result


def _threads_for(x: Tensor) -> int:
    return max(1, min(torch.get_num_threads(), x.numel() // LEAST_PER_THREAD))
