"""Repeating pixels 2×2 and a 3×3 convolution, as one 2×2 convolution with four times the outputs.

oneDNN's transposed convolution does the same arithmetic, but allocates a copy of its input for every thread.
"""

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..convolution import ConvBand, ConvKernel, ConvSpec, Pad
from ..tensors import from_frames, to_frames

_LINE_SUMS = [[[1, 0, 0], [0, 1, 1]], [[1, 1, 0], [0, 0, 1]]]
"""Along one axis, for each of two phases and each of its two taps: which of the three given taps it is the sum of."""
_PHASE_SUMS = [
    [[a * b for a in down for b in across] for down in rows for across in columns]
    for rows in _LINE_SUMS
    for columns in _LINE_SUMS
]


class PhaseUpsampler(ConvKernel):
    """Each of the four places in a 2×2 cell of the output, its phase, has a 2×2 kernel of its own."""

    adds_bias_for_free = True
    tile_rows = 4  # Each band computes one more row of its input than it keeps.

    def __init__(
        self, spec: ConvSpec, dtype: torch.dtype, inner: Callable[[ConvSpec, torch.dtype], ConvKernel]
    ) -> None:
        super().__init__(spec, dtype)
        weight_shape = (4 * spec.weight_shape[0], *spec.weight_shape[1:-2], 2, 2)
        shapes: dict[str, Any] = {"weight_shape": weight_shape, "output_shape": _phases_shape(spec.output_shape)}
        self._inner = inner(spec._replace(upsample=False, dtype=dtype, **shapes), dtype)

    @property
    def form(self) -> Hashable:
        return super().form, self._inner.form

    def prepare(self, weight: Tensor) -> Any:
        outputs, inputs, *taps, _, _ = weight.shape
        given = weight.flatten(-2).movedim(1, -1).flatten(0, -3)  # (outputs · taps in time, 9, inputs)
        phases = weight.new_empty(4, len(given), 4, inputs)
        for phase, sums in zip(phases, _PHASE_SUMS):  # Matrix products are several times faster than strided additions.
            torch.matmul(weight.new_tensor(sums), given, out=phase)
        return self._inner.prepare(phases.view(4 * outputs, *taps, 2, 2, inputs).movedim(-1, 1))

    def convolve(self, pieces: Sequence[Tensor], prepared: Any, bias: Tensor | None, pad: Pad, tables: Any) -> Tensor:
        y = self._inner.convolve(pieces, prepared, None if bias is None else bias.repeat(4), pad, None)
        phases = to_frames(y).movedim(1, -1).contiguous()
        frames, rows, columns, channels = phases.shape
        by_frame, by_row, by_column, _ = phases.stride()
        # The later phase of a cell is found one pixel further on.
        strides = by_frame, by_row, by_row + channels // 2, by_column, by_column + channels // 4, 1
        cells = phases.as_strided((frames, rows - 1, 2, columns - 1, 2, channels // 4), strides)
        return from_frames(cells.contiguous().flatten(3, 4).flatten(1, 2).movedim(-1, 1), y)

    def prepared_bytes(self) -> int:
        return max(self._inner.weight_bytes, self._inner.prepared_bytes())

    def preparing_bytes(self) -> float:
        stacked = len(self.spec.weight_shape) == 5
        return (
            self.weight_bytes * (self.weight_is_converted + self.spec.sliced + stacked)
            + self._inner.weight_bytes * stacked
        )

    def convolve_workspace(self, band: ConvBand, read: int, written: int) -> float:
        shape = _phases_shape(band.output_shape)
        phases = math.prod(shape) * self.dtype.itemsize
        return phases + max(
            self._inner.convolve_workspace(band._replace(output_shape=shape), read, phases) - written, 0
        )


def _phases_shape(shape: tuple[int, ...]) -> tuple[int, ...]:
    return shape[0], 4 * shape[1], *shape[2:-2], shape[-2] // 2 + 1, shape[-1] // 2 + 1
