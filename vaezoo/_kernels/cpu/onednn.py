"""Convolution by oneDNN, which is behind torch's own operators on a CPU."""

import math
from typing import Any

import torch
from torch import Tensor

from ..convolution import ConvSpec
from ..torch.convolution import DirectConv


class ChannelsLastConv(DirectConv):
    adds_bias_for_free = True

    def __init__(self, spec: ConvSpec, dtype: torch.dtype) -> None:
        super().__init__(spec, dtype, channels_last=True)

    def _avoids_conv3d(self) -> bool:
        # On thin bands torch's 3-D kernel unfolds its input 27-fold. Training keeps it, as it saves less for backward.
        return self.spec.groups == 1 and not self.spec.needs_grad


class PackedConv(ChannelsLastConv):
    """With the weights kept in oneDNN's own blocked layout, into which every other call first copies them."""

    @staticmethod
    def suits(spec: ConvSpec, dtype: torch.dtype) -> bool:
        packable = spec.device.type == "cpu" and dtype != torch.float64 and torch.backends.mkldnn.is_available()
        return spec.prepacked and packable and (spec.groups == 1 or len(spec.weight_shape) == 4)

    def prepare(self, weight: Tensor) -> Any:
        spec, weight = self.spec, super().prepare(weight)
        frames = spec.output_shape[0] * math.prod(spec.output_shape[2:-2])
        shape = [frames, weight.shape[1] * spec.groups, *spec.input_shape[-2:]]
        padding = [weight.shape[-1] // 2] * 2
        return torch.ops.mkldnn._reorder_convolution_weight(
            weight, padding, spec.stride[-2:], [1, 1], spec.groups, shape
        )

    def _convolve_frames(self, x: Tensor, weight: Tensor, bias: Tensor | None, down: int, across: int) -> Tensor:
        # The operator that Inductor emits for frozen weights. `F.conv2d` would copy them again.
        stride, groups = self.spec.stride[-2:], self.spec.groups
        return torch.ops.mkldnn._convolution_pointwise(
            x, weight, bias, [down, across], stride, [1, 1], groups, "none", [], ""
        )
