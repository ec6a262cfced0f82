"""Convolution by oneDNN, which is behind torch's own operators on a CPU."""

from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import torch_private
from ..convolution import ConvBand, ConvSpec
from ..torch.convolution import DirectConv


class ChannelsLastConv(DirectConv):
    adds_bias_for_free = True

    def __init__(self, spec: ConvSpec, dtype: torch.dtype) -> None:
        super().__init__(spec, dtype, channels_last=True)

    def _avoids_conv3d(self) -> bool:
        # On thin bands torch's 3-D kernel unfolds its input 27-fold. Training keeps it, as it saves less for backward.
        return self.spec.groups == 1 and not self.spec.needs_grad


class PackedConv(ChannelsLastConv):
    """With the weights kept in oneDNN's own blocked layout, into which every other call first copies them.

    That layout depends on the input's shape, and converting between two of them is slow, so each shape has its own.
    """

    SHAPES = 3
    """Enough for the first, the middle and the last bands of a map."""

    @staticmethod
    def suits(spec: ConvSpec, dtype: torch.dtype) -> bool:
        packable = spec.device.type == "cpu" and dtype != torch.float64 and torch.backends.mkldnn.is_available()
        if dtype.itemsize < 4 and not torch_private.onednn_has_bfloat16():
            return False
        # Half precision multiplies so fast that a copy for each band shows, even within one call.
        worthwhile = spec.prepacked or (dtype == torch.bfloat16 and spec.banded and not spec.needs_grad)
        return packable and worthwhile and dtype != torch.float16 and (spec.groups == 1 or len(spec.weight_shape) == 4)

    def prepare(self, weight: Tensor) -> Any:
        plain = super().prepare(weight)
        shared = plain.untyped_storage() is weight.untyped_storage()  # It would keep the layer's old weight alive.
        return _Packs(plain.clone() if shared and self.spec.prepacked else plain, {})

    def _convolve_frames(self, x: Tensor, weight: Any, bias: Tensor | None, down: int, across: int) -> Tensor:
        geometry, key = ([down, across], self.spec.stride[-2:], [1, 1], self.spec.groups), (x.shape, down, across)
        if (packed := weight.by_shape.get(key)) is None:
            for oldest in (
                list(weight.by_shape)[: 1 - self.SHAPES or None] if self.spec.prepacked else list(weight.by_shape)
            ):
                weight.by_shape.pop(oldest, None)
            packed = weight.by_shape[key] = torch_private.onednn_packed(weight.plain, geometry, x.shape)
        return torch_private.onednn_convolution(x, packed, bias, geometry)

    def prepared_bytes(self) -> int:
        return super().prepared_bytes() + self.weight_bytes

    def _unfolds(self, band: ConvBand) -> bool:
        return False


class _Packs(NamedTuple):
    plain: Tensor
    by_shape: dict[Hashable, Tensor]

    @property
    def ndim(self) -> int:
        return self.plain.ndim
