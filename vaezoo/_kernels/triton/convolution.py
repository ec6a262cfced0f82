"""Chooses how a GPU convolves. The products themselves belong to cuDNN and cuBLAS, or to their ROCm equivalents."""

import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ..convolution import ConvBand, ConvKernel, ConvSpec, Pad
from ..tensors import to_channels_last
from ..torch.convolution import DirectConv, linear
from ..torch.padding import zero_padded


def choose(spec: ConvSpec) -> ConvKernel:
    # In float32 a convolution may use TF32 by default, and a matrix product may not.
    if math.prod(spec.weight_shape[2:]) == math.prod(spec.stride) == spec.groups == 1 and spec.dtype.itemsize < 4:
        return PointwiseConv(spec)
    return DirectConv(spec, channels_last=True)


class PointwiseConv(ConvKernel):
    """A matrix product, which adds the bias as it writes its result."""

    adds_bias_for_free = takes_input_bias = True

    def convolve(
        self, pieces: Sequence[Tensor], prepared: Tensor, bias: Tensor | None, pad: Pad, tables: Any
    ) -> Tensor:
        return linear(to_channels_last(zero_padded(pieces[0], pad)), prepared.flatten(1), bias)

    def convolve_workspace(self, band: ConvBand, read: int, written: int) -> float:
        return read * (not band.dense or any(band.pad))
