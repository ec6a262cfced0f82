"""Chooses how a GPU convolves. The products themselves belong to cuDNN and cuBLAS, or to their ROCm equivalents."""

import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ..convolution import LIGHT_WEIGHT, ConvBand, ConvKernel, ConvSpec, Pad
from ..tensors import to_channels_last
from ..torch.convolution import DirectConv, linear
from ..torch.padding import zero_padded


def choose(spec: ConvSpec) -> ConvKernel:
    # In float32 a convolution may use TF32 by default, and a matrix product may not.
    if math.prod(spec.weight_shape[2:]) == math.prod(spec.stride) == spec.groups == 1 and spec.dtype.itemsize < 4:
        return PointwiseConv(spec)
    maps = math.prod(spec.input_shape) + math.prod(spec.output_shape)
    is_heavy = math.prod(spec.weight_shape) > max(4 * maps, LIGHT_WEIGHT)
    is_rearranged_anyway = spec.prepacked or spec.upsample or spec.sliced
    if is_heavy and not is_rearranged_anyway:
        return HeavyWeightConv(spec)
    return DirectConv(spec, channels_last=True)


class HeavyWeightConv(DirectConv):
    """For a small map. Copying that into the weight's layout and back takes less memory than copying the weight."""

    def convolve(
        self, pieces: Sequence[Tensor], prepared: Tensor, bias: Tensor | None, pad: Pad, tables: Any
    ) -> Tensor:
        return to_channels_last(super().convolve([pieces[0].contiguous()], prepared, bias, pad, tables))

    def convolve_workspace(self, band: ConvBand, read: int, written: int) -> float:
        return super().convolve_workspace(band, read, written) + read + written


class PointwiseConv(ConvKernel):
    """A matrix product, which adds the bias as it writes its result."""

    adds_bias_for_free = takes_input_bias = True

    def convolve(
        self, pieces: Sequence[Tensor], prepared: Tensor, bias: Tensor | None, pad: Pad, tables: Any
    ) -> Tensor:
        return linear(to_channels_last(zero_padded(pieces[0], pad)), prepared.flatten(1), bias)

    def convolve_workspace(self, band: ConvBand, read: int, written: int) -> float:
        return read * (not band.dense or any(band.pad))
