"""A pass as data, with nothing of the family in it but a step function."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._cache import Cache
from .._chunking import Direction, Timing

Step = Callable[..., tuple[Any, Cache | None]]
"""`y, cache = step(x, cache=cache)` on one chunk."""


class Options(NamedTuple):
    """What the caller may choose about any pass."""

    max_memory: int | str | None = None
    wrap: str | None = None
    group: Any = None
    output_device: torch.device | str | None = None


class Chunk(NamedTuple):
    """A run of input frames, and where its output goes."""

    start: int
    frames: int
    output_start: int
    output_frames: int
    last: bool


class Job(NamedTuple):
    step: Step
    compiled: Step | None
    modules: tuple[nn.Module, ...]
    direction: Direction
    timing: Timing
    shape: tuple[int, ...]
    """Of the input after padding, which repeats its last frame, row and column."""
    output_shape: tuple[int, ...]
    """After cropping."""
    factor: int
    """Pixels per latent pixel, on each axis."""
    widths: tuple[float, int]
    """The most activation values per pixel of the picture, and the most channels of any layer."""
    dtype: torch.dtype
    device: torch.device
    options: Options = Options()
    checkpointing: bool = False
    offload: bool = False

    @property
    def latent_sides(self) -> tuple[int, int]:
        scale = self.factor if self.direction == "encode" else 1
        return self.shape[-2] // scale, self.shape[-1] // scale

    def chunks(self, first: bool, span: int) -> list[Chunk]:
        frames = self.shape[2] if len(self.shape) == 5 else 1
        sizes = self.timing.sizes(self.direction, frames, first, span)
        chunks, start, output_start = [], 0, 0
        for i, size in enumerate(sizes):
            output = self.timing.output(self.direction, size, first and i == 0)
            chunks.append(Chunk(start, size, output_start, output, i == len(sizes) - 1))
            start, output_start = start + size, output_start + output
        return chunks

    def widest(self, chunks: Sequence[Chunk], history: int = 0) -> int:
        """About the elements of one sample's largest activation."""
        frames = history + max(max(chunk.frames, chunk.output_frames) for chunk in chunks)
        return math.ceil(math.prod(self.latent_sides) * self.factor**2 * frames * self.widths[0])

    def take(self, x: Tensor, chunk: Chunk) -> Tensor:
        """The chunk's part of the padded input."""
        sizes = list(self.shape)
        if x.ndim == 5:
            start = min(chunk.start, x.shape[2] - 1)
            x, sizes[2] = x[:, :, start : chunk.start + chunk.frames], chunk.frames
        for axis in range(2, x.ndim):
            if x.shape[axis] != sizes[axis]:
                x = x.index_select(axis, torch.arange(sizes[axis], device=x.device).clamp_max(x.shape[axis] - 1))
        return x


class Canvas:
    """One buffer that is filled piece by piece. What falls outside it is cropped."""

    def __init__(
        self, shape: Sequence[int], device: torch.device | str, *, tensor: Tensor | None = None, like: bool = False
    ) -> None:
        """`like` keeps the layout of the pieces; otherwise the buffer is contiguous."""
        self.shape, self.device, self.tensor, self._like = tuple(shape), device, tensor, like
        self._used = tensor is not None

    def reserve(self, dtype: torch.dtype) -> "Canvas":
        """Allocate now, so that an output too large for its device fails before the work is done."""
        self.tensor = torch.empty(self.shape, dtype=dtype, device=self.device)
        return self

    def write(self, piece: Tensor, sample: int = 0, frame: int = 0, row: int = 0) -> None:
        if self.tensor is None or (not self._used and self.tensor.dtype != piece.dtype):
            last = self._like and piece.ndim == 5 and piece.stride(1) == 1
            self.tensor = None
            layout = torch.channels_last_3d if last else torch.contiguous_format
            self.tensor = torch.empty(self.shape, dtype=piece.dtype, device=self.device, memory_format=layout)
        self._used = True
        origin = (sample, 0, *[frame] * (piece.ndim - 4), row, 0)
        target = self.tensor[tuple(slice(at, at + size) for at, size in zip(origin, piece.shape))]
        target.copy_(piece[tuple(slice(size) for size in target.shape)])

    def result(self) -> Tensor:
        assert self.tensor is not None
        return self.tensor
