"""Layers as matrix products with their weights as they lie. For the CPU, whose convolutions first copy the weights."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from .direct import Pad, doubled, padded

FEW_PIXELS = 64
"""Up to here, MKL is two or three times as fast with the weights as the left factor."""


def product(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`F.linear`."""
    if x.shape[:-1].numel() > FEW_PIXELS:
        return F.linear(x, weight, bias)
    columns = x.flatten(0, -2).contiguous().T
    y = weight @ columns if bias is None else torch.addmm(bias[:, None], weight, columns)
    return y.T.contiguous().view(*x.shape[:-1], len(weight))


def strip_rows(outputs: int, row_pixels: int) -> int:
    """The rows that `AsStored` unfolds at once: at most half the size of the weights, if a single row allows."""
    return max(1, outputs // (2 * row_pixels))


class AsStored:
    """As `Direct`, for ungrouped layers. The input is unfolded to suit the weights."""

    def __init__(self, weight: Tensor, bias: Tensor | None, stride: tuple[int, ...], upsample: bool) -> None:
        self.weight, self.bias, self.upsample = weight.flatten(1), bias, upsample
        self.kernel, self.stride = weight.shape[2:], stride[2 - weight.ndim :]

    def __call__(self, x: Tensor, pad: Pad) -> Tensor:
        if self.kernel.numel() == math.prod(self.stride) == 1:
            return product(padded(x, pad).movedim(1, -1).contiguous(), self.weight, self.bias).movedim(-1, 1)
        x = (doubled(padded(x, pad))[..., 1:-1, 1:-1] if self.upsample else padded(x, pad)).contiguous()
        axes = x.ndim - 1
        for axis, (size, stride) in enumerate(zip(self.kernel, self.stride), x.ndim - len(self.kernel)):
            x = x.unfold(axis, size, stride)
        x = x.movedim(1, axes)
        rows = strip_rows(len(self.weight), x.shape[:axes].numel() // x.shape[axes - 2])
        results = [self._strip(strip, axes) for strip in x.split(rows, axes - 2)]
        return (results[0] if len(results) == 1 else torch.cat(results, -3)).movedim(-1, 1)

    def _strip(self, patches: Tensor, axes: int) -> Tensor:
        """The first `axes` count the pixels, and the rest run over each one's patch."""
        pixels = patches.shape[:axes]
        if pixels.numel() <= FEW_PIXELS:
            rows = patches.reshape(pixels.numel(), -1)
        else:  # Copied along lines of pixels, which are longer than a kernel's.
            rows = patches.permute(*range(axes, patches.ndim), *range(axes)).reshape(-1, pixels.numel()).T
        return product(rows, self.weight, self.bias).view(*pixels, -1)
