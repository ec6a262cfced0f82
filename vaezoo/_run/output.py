"""Puts a result together from its chunks and bands: it crops, converts, buffers, and checks that values are finite."""

import functools
import warnings
from collections.abc import Callable

import torch
from torch import Tensor

from .._errors import PrecisionError
from .._kernels import devices
from .._kernels.tensors import is_eager, is_traced, may_overwrite, overlap, to_bytes
from .._shapes import Shape
from .call import Call
from .request import Request

Write = Callable[[Tensor, int], None]
"""Takes a band of a chunk's output, and the number of its first row."""


class Output:
    """One result, cropped to `frames` and the caller's size or region, in the caller's dtype and on their device.

    If the result `has_several_parts`, they are written into one buffer, unless autograd or a tracer has to follow them.
    """

    def __init__(self, call: Call, frames: int, has_several_parts: bool) -> None:
        self._call = call
        self._request = call.request
        self._frames = frames
        self._has_several_parts = has_several_parts
        self._buffer: Tensor | None = None
        self._parts: list[list[Tensor]] = [[]]
        """Where there is no buffer: the chunks of each group of samples."""
        self._extremes: list[Tensor] = []
        """The least and the largest value of each part, if converting it would hide an overflow or a NaN."""
        self._next_sample = 0
        self._next_frame = 0

    def begin_samples(self, first: int) -> None:
        """The chunks of the samples from `first` on follow."""
        self._next_sample = first
        self._next_frame = 0
        if self._parts[-1]:
            self._parts.append([])

    def place(self, shape: Shape, dtype: torch.dtype) -> Write:
        """Where the bands of the next chunk go. The buffer comes before the work, so one too large fails at once."""
        if self._buffer is None:
            self._buffer = self._new_buffer(shape, dtype)
        write = functools.partial(self._write, self._buffer, self._next_sample, self._next_frame)
        if len(shape) == 5:
            self._next_frame += shape[2]
        return write

    def add(self, y: Tensor) -> None:
        """Takes the next chunk's whole output."""
        if self._has_several_parts and may_overwrite(y):
            self.place(y.shape, y.dtype)(y, 0)
            return
        if self._request.origin:
            y = self._within_region(y)
        self._parts[-1].append(self._converted(y).to(self._request.options.output_device or y.device))

    def result(self, x: Tensor) -> Tensor | None:
        """The result, or None if no chunk gave frames. The input `x` is only looked at to explain a NaN."""
        y = self._buffer
        if y is None and self._parts[0]:
            y = self._cropped(self._joined_parts())
        if y is not None and self._extremes:
            self._check_finite(x, torch.stack(self._extremes))
        elif y is not None and y.dtype == torch.float16:
            self._check_finite(x, y)
        return y

    def _new_buffer(self, chunk_shape: Shape, dtype: torch.dtype) -> Tensor:
        request = self._request
        time = []
        if len(chunk_shape) == 5:
            time = [self._frames if self._has_several_parts else min(self._frames, chunk_shape[2])]
        sides = (request.size or chunk_shape)[-2:]
        return torch.empty(
            (request.batch, chunk_shape[1], *time, *sides),
            dtype=request.options.output_dtype or dtype,
            device=request.options.output_device or request.device,
        )

    def _write(self, buffer: Tensor, sample: int, frame: int, band: Tensor, row: int) -> None:
        position = position_in_result(self._request, sample=sample, frame=frame, row=row)
        in_band, in_buffer = overlap(band.shape, buffer.shape, position)
        place = buffer[in_buffer]
        place.copy_(self._converted(band if band.shape == place.shape else band[in_band]))

    def _within_region(self, y: Tensor) -> Tensor:
        position = position_in_result(self._request, frame=self._next_frame)
        self._next_frame += frame_count(y)
        return y[overlap(y.shape, (*y.shape[:2], *self._request.size), position)[0]]

    def _converted(self, y: Tensor) -> Tensor:
        dtype = self._request.options.output_dtype
        if dtype is None:
            return y
        if y.numel() and (dtype == torch.uint8 or y.dtype == torch.float16):
            self._extremes += torch.aminmax(y.detach())
        return to_bytes(y) if dtype == torch.uint8 else y.to(dtype)

    def _joined_parts(self) -> Tensor:
        groups = [parts[0] if len(parts) == 1 else torch.cat(parts, 2) for parts in self._parts]
        return groups[0] if len(groups) == 1 else torch.cat(groups)

    def _cropped(self, y: Tensor) -> Tensor:
        if y.ndim == 5 and y.shape[2] > self._frames:
            y = y[:, :, : self._frames]
        if size := self._request.size:
            y = y[..., : size[-2], : size[-1]]
        return y.contiguous()

    def _check_finite(self, x: Tensor, values: Tensor) -> None:
        """float16 ends at 65504, which trained models exceed, and bytes have no NaN. Both would give black pictures."""
        request = self._request
        if not _can_read(values, request.device) or _is_finite(values):
            return
        gives_bytes = request.options.output_dtype == torch.uint8
        if x.numel() and not _is_finite(x):
            if gives_bytes:
                raise PrecisionError(
                    "The latents hold NaN or infinity, and so do their pixels. Bytes cannot show that."
                )
            return
        if gives_bytes and request.dtype != torch.float16:
            raise PrecisionError("The pixels hold NaN or infinity, which bytes cannot show. Check the model's weights.")
        message = f"The activations overflowed float16 in {request.direction}. Run the model in bfloat16 or float32."
        if not self._is_training():
            raise PrecisionError(message)
        warnings.warn(message, RuntimeWarning, stacklevel=2)  # In training a gradient scaler skips the step.

    def _is_training(self) -> bool:
        half = next(iter(self._call.layers.roots.values()))
        return self._request.gradients == "needed" and half.training


def position_in_result(request: Request, *, sample: int = 0, frame: int = 0, row: int = 0) -> Shape:
    """For a piece that begins there in what the network gives: where it begins on each axis of the result."""
    position = [frame, row, 0] if request.is_clip else [row, 0]
    if request.origin:
        position = [at - origin for at, origin in zip(position, request.origin)]
    return sample, 0, *position


def without_frames(request: Request) -> Tensor:
    """The result of a step whose frames all wait."""
    device = request.options.output_device or request.device
    return torch.empty(request.output_shape(0), dtype=request.output_dtype, device=device)


def frame_count(y: Tensor | None) -> int:
    """A picture counts as one frame."""
    if y is None:
        return 0
    return y.shape[2] if y.ndim == 5 else 1


def _can_read(values: Tensor, device: torch.device) -> bool:
    if is_traced() or values.is_meta or not values.numel():
        return False
    return is_eager(values) and not devices.is_capturing(device)


def _is_finite(x: Tensor) -> bool:
    return bool(torch.stack(torch.aminmax(x.detach())).isfinite().all())
