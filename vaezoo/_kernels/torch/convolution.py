"""Convolution by torch's own operators, with as little arithmetic as they allow."""

import math
from collections.abc import Hashable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import counting
from ..convolution import ConvBand, ConvKernel, ConvSpec, Pad
from ..devices import avoids_conv3d, unfolds_convolutions
from ..tensors import at_least_fp32, channels_second, from_frames, is_traced, join, to_channels_last, to_frames
from .padding import zero_padded


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """A linear layer on the channels of each pixel."""
    return channels_second(F.linear(x.movedim(1, -1), weight, bias))


def linear_workspace(dtype: torch.dtype, **_: Any) -> float:
    return 1  # An input with gaps is copied.


def merge_upsampling(weight: Tensor) -> Tensor:
    """The 4×4 kernel that equals repeating pixels 2×2 and then the 3×3 `weight`: each tap is the sum of 2×2 of those.

    An output pixel meets only four of the 16 taps, which is 4/9 of the work.
    """
    planes = weight.flatten(1, -3)
    if is_traced():  # Exporters lack `divisor_override`.
        merged = F.avg_pool2d(at_least_fp32(planes), 2, 1, 1).mul(4).to(weight.dtype)
    else:
        merged = F.avg_pool2d(to_channels_last(planes) if planes.is_cpu else planes, 2, 1, 1, divisor_override=1)
    return merged.unflatten(1, weight.shape[1:-2])


class DirectConv(ConvKernel):
    """`F.conv2d`, `F.conv3d`, or for an upsampler their transposed forms."""

    def __init__(self, spec: ConvSpec, dtype: torch.dtype | None = None, channels_last: bool = False) -> None:
        super().__init__(spec, dtype)
        self.channels_last = channels_last
        spans_frames = len(spec.weight_shape) == 5
        self.stacks_frames = spans_frames and (
            self._has_faulty_gradient() or (not is_traced() and self._avoids_conv3d())
        )
        """True if the frames under the kernel become the channels of a 2-D convolution."""

    def _has_faulty_gradient(self) -> bool:
        """oneDNN's half-precision `conv_transpose3d` reads uninitialised memory for the weight's gradient, if its
        result has fewer frames than its kernel.
        """
        spec = self.spec
        if not (spec.upsample and spec.needs_grad and self.dtype.itemsize == 2):
            return False
        device = spec.device if is_traced() else counting.device() or spec.device
        return device.type == "cpu" and spec.output_shape[2] < spec.weight_shape[2]

    def _avoids_conv3d(self) -> bool:
        return self.spec.groups == 1 and avoids_conv3d(self.spec.device, self.dtype, self.spec.needs_grad)

    @property
    def form(self) -> Hashable:
        return super().form, self.channels_last, self.stacks_frames

    def prepare(self, weight: Tensor) -> Tensor:
        if self.stacks_frames:
            weight = weight.permute(0, 3, 4, 2, 1).flatten(3).movedim(-1, 1)
        if self.spec.upsample:
            weight = merge_upsampling(weight.transpose(0, 1).flip(list(range(2, weight.ndim))))
        return to_channels_last(weight) if self.channels_last else weight

    def convolve(
        self, pieces: Sequence[Tensor], prepared: Tensor, bias: Tensor | None, pad: Pad, tables: Any
    ) -> Tensor:
        spec, (left, right, top, bottom) = self.spec, pad
        across, down = min(left, right), min(top, bottom)
        x = zero_padded(pieces[0], (left - across, right - across, top - down, bottom - down))
        if self.stacks_frames:
            taps = spec.weight_shape[2]
            x = join([x[:, :, k : k + x.shape[2] - taps + 1 : spec.stride[0]] for k in range(taps)], 1)
        x = to_channels_last(x) if self.channels_last else x
        if prepared.ndim == 4:
            return from_frames(self._convolve_frames(to_frames(x), prepared, bias, down, across), x)
        if spec.upsample:
            cropped = (prepared.shape[2] - 1, 3 - 2 * down, 3 - 2 * across)
            return F.conv_transpose3d(x, prepared, bias, (1, 2, 2), cropped)
        return F.conv3d(x, prepared, bias, spec.stride, (0, down, across), groups=spec.groups)

    def _convolve_frames(self, x: Tensor, weight: Tensor, bias: Tensor | None, down: int, across: int) -> Tensor:
        if self.spec.upsample:
            return F.conv_transpose2d(x, weight, bias, 2, (3 - 2 * down, 3 - 2 * across))
        return F.conv2d(x, weight, bias, self.spec.stride[-2:], (down, across), groups=self.spec.groups)

    def prepared_bytes(self) -> int:
        if self.spec.upsample:
            return self.weight_bytes * 16 // 9
        shape = self.spec.weight_shape
        rearranged = (self.channels_last and shape[1] > 1 and math.prod(shape[2:]) > 1) or self.stacks_frames
        return self.weight_bytes * (rearranged or self.weight_is_converted)

    def preparing_bytes(self) -> float:
        copies: float = self.weight_is_converted
        if self.spec.upsample:  # The flipped weight in two layouts, and the merged one before it is laid out.
            copies += self.stacks_frames + 2 + 16 / 9
        return copies * self.weight_bytes

    def convolve_workspace(self, band: ConvBand, read: int, written: int) -> float:
        lopsided = band.pad[0] != band.pad[1] or band.pad[2] != band.pad[3]
        copies = read * lopsided
        if self.stacks_frames:
            read = read // band.input_shape[2] * band.output_shape[2] * self.spec.weight_shape[2]
        reordered = not self.channels_last and len(band.input_shape) == 5
        copies += read * (self.stacks_frames or not (band.dense or lopsided)) + read * reordered
        return copies + self.library_workspace(band, read, written)

    def library_workspace(self, band: ConvBand, read: int, written: int) -> float:
        """What torch's operator allocates. On a GPU this is an allowance, as cuDNN chooses its algorithm itself."""
        if self.spec.device.type == "cpu":
            return self._cpu_workspace(band, read, written) + self.weight_bytes * (
                self.spec.sliced and not self.channels_last
            )
        if unfolds_convolutions(self.spec.device):
            return self._unfolding_workspace(band, read, written)
        return read + written * (not self.channels_last) + self.weight_bytes

    def _unfolding_workspace(self, band: ConvBand, read: int, written: int) -> float:
        """Without cuDNN, torch unfolds one item of the batch at a time, and takes only its default layout."""
        is_3d = len(self.spec.weight_shape) == 5 and not self.stacks_frames
        items = band.output_shape[0] * (1 if is_3d else math.prod(band.output_shape[2:-2]))
        unfolded = self._unfolded_bytes(read, written) / items
        # The bias is added as a product with a map of ones, and the frames of several clips are joined into a batch.
        return unfolded * (1 + 1 / self.spec.weight_shape[1]) + read + written + 2 * self.weight_bytes

    def _unfolded_bytes(self, read: int, written: int) -> float:
        """Of the matrix that has a row for each tap and channel, and a column for each pixel."""
        shape = self.spec.weight_shape
        if self.spec.upsample:
            return 16 * read * shape[0] / shape[1] * (1 if self.stacks_frames else math.prod(shape[2:-2]))
        # Each group is copied, and the results are joined.
        return written * math.prod(shape[1:]) / shape[0] + (read + written) * (self.spec.groups > 1)

    def _cpu_workspace(self, band: ConvBand, read: int, written: int) -> float:
        """torch calls oneDNN, except for small inputs and in float64, where it unfolds the input for a product."""
        spec, shape = self.spec, self.spec.weight_shape
        # oneDNN copies the weights, and inputs that are not channels-last, into blocks of 16 channels.
        outputs, inputs = (-(-n // 16) * 16 / n for n in shape[:2])
        inputs = inputs if shape[1] > 4 else 1
        in_blocks = self.weight_bytes * outputs * inputs * (16 / 9 if spec.upsample else 1)
        if not self.channels_last:
            in_blocks += read * inputs + written * outputs
        if self.dtype.itemsize < 4:  # Sums are float32, and the input may be copied with its padding.
            in_blocks += 2 * written * outputs + read + _HALF_PRECISION_BUFFERS * torch.get_num_threads()
        unfolded = self._unfolded_bytes(read, written)
        for_each_thread = _THREAD_BUFFER + 2 * read * spec.upsample  # The transposed kernel copies its input for each.
        buffers = _CHANNEL_BUFFER * math.prod(shape[1:-2]) + for_each_thread * torch.get_num_threads()
        by_onednn = in_blocks + buffers + written * spec.upsample
        unfolds = self._unfolds(band)
        return max(unfolded, by_onednn) if unfolds is None else unfolded if unfolds else by_onednn

    def _unfolds(self, band: ConvBand) -> bool | None:
        """torch's own rule, as measured. None where it depends on more than is known here."""
        spec, shape, (left, right, top, bottom) = self.spec, self.spec.weight_shape, band.pad
        if self.dtype == torch.float64:
            return True
        if self.dtype.itemsize < 4 or (len(shape) == 5 and not self.stacks_frames):
            return None
        if shape[-1] == 1 and torch.get_num_threads() == 1:
            return None
        rows, columns = band.input_shape[-2] - 2 * min(top, bottom), band.input_shape[-1] - 2 * min(left, right)
        frames = band.output_shape[0] * math.prod(band.output_shape[2:-2])
        small = math.prod(shape[1:-2]) * rows * columns <= _UNFOLDED_ELEMENTS
        return small and frames == 1 and spec.groups == 1 and (shape[-1] <= 3 or None) and (not spec.upsample or None)


_UNFOLDED_ELEMENTS = 20480
_CHANNEL_BUFFER, _THREAD_BUFFER, _HALF_PRECISION_BUFFERS = 1 << 10, 8 << 10, 256 << 10
"""Allowances in bytes for oneDNN's scratch: the first for each input channel, the others for each thread."""
