"""Layers as matrix products with their weights as they are stored. oneDNN's convolutions first copy the weights."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..convolution import ConvBand, ConvKernel, ConvSpec, Pad
from ..tensors import is_eager, needs_grad, without_autocast
from ..torch.padding import doubled, zero_padded
from ..torch_private import onednn_linear
from . import processor

FEW_PIXELS = 64
"""Up to here, MKL is two or three times as fast with the weights as the left factor."""


def product(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`F.linear`."""
    if _avoids_mkl(x, weight, bias):
        if x.ndim > 2 or x.stride(1) == 1:
            return onednn_linear(x, weight, bias)
        # oneDNN would copy a transposed left factor, but takes a transposed right one as it is.
        y = onednn_linear(weight, x, None).T.contiguous()
        return y if bias is None else y.add_(bias)
    if x.shape[:-1].numel() > FEW_PIXELS:
        return F.linear(x, weight, bias)
    columns = x.flatten(0, -2).contiguous().T
    y = weight @ columns if bias is None else torch.addmm(bias[:, None], weight, columns)
    return y.T.contiguous().view(*x.shape[:-1], len(weight))


def _avoids_mkl(x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    """True if oneDNN's product is faster and can be used. It has no gradient."""
    slow = processor.this_processor().slow_products and x.dtype == torch.float32 and x.is_cpu
    return slow and is_eager(x) and is_eager(weight) and not needs_grad(x, weight, bias)


def product_scratch(dtype: torch.dtype, inputs: int) -> int:
    """The bytes in which oneDNN's threads each rearrange a block of up to 64 × 1,024 weights."""
    uses_onednn = processor.this_processor().slow_products and dtype == torch.float32
    return uses_onednn * torch.get_num_threads() * (4 * 64 * min(inputs + 16, 1024) + 2048)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    dtype = processor.working_dtype(x.dtype)
    with without_autocast(x.device):
        y = product(x.movedim(1, -1).to(dtype), weight.to(dtype), None if bias is None else bias.to(dtype))
    return y.to(x.dtype).movedim(-1, 1)


def linear_workspace(dtype: torch.dtype, *, pixels: int, channels: int, **_: Any) -> float:
    """An input with gaps is copied, and for few pixels the result is too."""
    scratch = product_scratch(processor.working_dtype(dtype), channels) / (pixels * channels * dtype.itemsize)
    copies = scratch + (1 if pixels <= FEW_PIXELS or scratch else 0.5)
    return copies if dtype.itemsize >= 4 else 4 + copies


class MatmulConv(ConvKernel):
    """An ungrouped convolution. The input is unfolded to suit the weights, a strip of rows at a time."""

    adds_bias_for_free = True

    def __init__(self, spec: ConvSpec, dtype: torch.dtype) -> None:
        super().__init__(spec, dtype)
        if spec.weight_shape[-1] > 1:  # Each band would read all the weights again.
            self.tile_rows = spec.output_shape[-2]

    def prepare(self, weight: Tensor) -> Tensor:
        return weight.flatten(1).contiguous()

    def convolve(
        self, pieces: Sequence[Tensor], prepared: Tensor, bias: Tensor | None, pad: Pad, tables: Any
    ) -> Tensor:
        x, kernel = zero_padded(pieces[0], pad), self.spec.weight_shape[2:]
        if self._is_pointwise:
            return product(x.movedim(1, -1).contiguous(), prepared, bias).movedim(-1, 1)
        x = (doubled(x)[..., 1:-1, 1:-1] if self.spec.upsample else x).contiguous()
        axes = x.ndim - 1
        for axis, (size, stride) in enumerate(zip(kernel, self.spec.stride), x.ndim - len(kernel)):
            x = x.unfold(axis, size, stride)
        x = x.movedim(1, axes)
        rows = self._strip_rows(x.shape[:axes].numel() // x.shape[axes - 2])
        results = [_multiply(strip, axes, prepared, bias) for strip in x.split(rows, axes - 2)]
        return (results[0] if len(results) == 1 else torch.cat(results, -3)).movedim(-1, 1)

    @property
    def _is_pointwise(self) -> bool:
        return math.prod(self.spec.weight_shape[2:]) == math.prod(self.spec.stride) == 1

    def _strip_rows(self, row_pixels: int) -> int:
        """An unfolded strip is at most half the size of the weights, if a single row allows."""
        return max(1, self.spec.weight_shape[0] // (2 * row_pixels))

    def prepared_bytes(self) -> int:
        return self.weight_bytes * (self.weight_is_converted or self.spec.sliced)

    def convolve_workspace(self, band: ConvBand, read: int, written: int) -> float:
        rows, shape = band.output_shape[-2], self.spec.weight_shape
        row_pixels = math.prod(band.output_shape) // shape[0] // rows
        sums = 2 * written * (self.dtype.itemsize < 4)  # Half precision is summed in float32.
        sums += product_scratch(self.dtype, math.prod(shape[1:]))
        if self._is_pointwise:
            copied = not band.dense and self.dtype == self.spec.dtype
            return sums + read * copied + written * (rows * row_pixels <= FEW_PIXELS)
        strip, planar = min(rows, self._strip_rows(row_pixels)), (4 if self.spec.upsample else 1) * read
        turned = strip * row_pixels <= FEW_PIXELS or processor.this_processor().slow_products
        unfolded = written * math.prod(shape[1:]) / shape[0] + written * turned
        return sums + planar + max(planar - written, unfolded * strip / rows, written * (strip < rows))


def _multiply(patches: Tensor, axes: int, weight: Tensor, bias: Tensor | None) -> Tensor:
    """The first `axes` of `patches` count the pixels, and the rest run over each one's patch."""
    pixels = patches.shape[:axes]
    if pixels.numel() <= FEW_PIXELS:
        rows = patches.reshape(pixels.numel(), -1)
    else:  # Copied along lines of pixels, which are longer than a kernel's.
        rows = patches.permute(*range(axes, patches.ndim), *range(axes)).reshape(-1, pixels.numel()).T
    return product(rows, weight, bias).view(*pixels, -1)
