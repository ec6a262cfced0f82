"""Winograd's convolution in C, as one of the CPU's kernels."""

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from ...convolution import Applied, ConvBand, ConvKernel, ConvSpec, Pad
from . import norms, operators
from .library import Library
from .structures import DTYPES, NormValues
from .winograd import TILE, Layer, shares_of


class NativeWinograd(ConvKernel):
    """It reads and writes float32 and bfloat16 as they are, and computes in float32."""

    tile_rows = TILE
    adds_bias_for_free = True

    def __init__(self, spec: ConvSpec, kernels: Library) -> None:
        super().__init__(spec, torch.float32)
        self._layer = Layer.of(spec.weight_shape, spec.upsample, kernels)
        self._map_dtype = spec.dtype if spec.dtype in DTYPES else torch.float32
        self.takes_pieces = spec.banded and spec.dtype in DTYPES
        self.takes_shortcut = spec.dtype in DTYPES

    @property
    def form(self) -> Hashable:
        return "native winograd", self._layer, self.spec.sliced

    def prepare(self, weight: Tensor) -> Tensor:
        return operators.transformed(weight, self.spec.upsample)

    def norm_before(self, applied: Applied) -> Callable[..., NormValues] | None:
        return norms.as_values(applied)

    def __call__(
        self,
        pieces: Sequence[Tensor],
        prepared: Any,
        bias: Tensor | None,
        pad: Pad,
        tables: Any = None,
        *,
        norm: NormValues | None = None,
        shortcut: Sequence[Tensor] = (),
    ) -> Tensor:
        pieces = [piece.to(self._map_dtype) for piece in pieces]
        y = operators.convolved(pieces, prepared, bias, shortcut, self._layer, pad, *(norm or NormValues()))
        return y.to(self.spec.dtype)

    def prepared_bytes(self) -> int:
        return 4 * self._layer.floats

    def preparing_bytes(self) -> float:
        return self.weight_bytes * self.weight_is_converted

    def workspace(self, band: ConvBand) -> float:
        shares = shares_of(self._layer, band.output_shape, torch.get_num_threads())
        scratch = 4 * shares.threads * shares.floats_per_thread
        if self._map_dtype == self.spec.dtype:
            return scratch
        return scratch + 4 * (math.prod(band.input_shape) + math.prod(band.output_shape))
