"""One call of an encoder or a decoder, as data."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._cache import Cache
from .._chunking import Chunk, Direction, Timing
from .._kernels.select import Selection
from .survey import Survey, survey
from .windows import Windows

Step = Callable[..., tuple[Any, Cache | None]]
"""`y, cache = step(x, cache=cache)` on one chunk."""


class Options(NamedTuple):
    """What the caller may choose about any pass."""

    max_memory: int | None = None
    wrap: str | None = None
    group: Any = None
    output_device: torch.device | str | None = None
    window: Any = None


@dataclass(frozen=True)
class Request:
    step: Step
    compiled_step: Step | None
    modules: Mapping[str, nn.Module]
    """What the step runs, by path."""
    direction: Direction
    timing: Timing
    given_shape: tuple[int, ...]
    shape: tuple[int, ...]
    """Of the input after padding, which repeats its last frame, row and column."""
    output_frames: int
    output_channels: int
    size: tuple[int, ...]
    """What the last axes of the output are cropped to. Empty to keep all."""
    factor: int
    """Pixels per latent pixel, on each axis."""
    values_per_pixel: float
    """About the most that any activation has for each pixel of the picture."""
    most_channels: int
    dtype: torch.dtype
    device: torch.device
    selection: Selection
    stock_model: Callable[["Request"], "Request"]
    """Turns a request into that of a model with this one's config and none of its user's changes."""
    options: Options = field(default_factory=Options)
    conditions: Mapping[str, Tensor] = field(default_factory=dict)
    """More inputs of the step, such as a timestep. Their first axis is the batch, or has the length 1."""
    windows: Windows | None = None
    starts: bool = True
    """False for a step that continues a stream."""
    ends: bool = True
    """False for a step of a stream that will go on."""
    checkpointing: bool = False
    offload: bool = False

    @functools.cached_property
    def survey(self) -> Survey:
        return survey(self.modules)

    @property
    def latent_sides(self) -> tuple[int, int]:
        scale = self.factor if self.direction == "encode" else 1
        return self.shape[-2] // scale, self.shape[-1] // scale

    @property
    def output_sides(self) -> tuple[int, int]:
        (height, width), scale = self.latent_sides, self.factor if self.direction == "decode" else 1
        return height * scale, width * scale

    @property
    def largest_weight(self) -> int:
        """About the elements of the largest weight."""
        return 9 * self.most_channels**2

    def chunks(self, span: int) -> list[Chunk]:
        frames = self.shape[2] if len(self.shape) == 5 else 1
        return self.timing.chunks(self.direction, frames, self.starts, span, self.ends)

    def widest(self, chunks: Sequence[Chunk], history: int = 0) -> int:
        """About the elements of one sample's largest activation."""
        frames = history + max(self.timing.most_frames(self.direction, chunk, self.starts) for chunk in chunks)
        return math.ceil(math.prod(self.latent_sides) * self.factor**2 * frames * self.values_per_pixel)

    def chunk_shape(self, chunk: Chunk, samples: int) -> tuple[int, ...]:
        return samples, self.shape[1], *[chunk.frames] * (len(self.shape) == 5), *self.shape[-2:]

    def pads(self, chunk: Chunk) -> bool:
        too_short = len(self.shape) == 5 and chunk.start + chunk.frames > self.given_shape[2]
        return too_short or self.shape[-2:] != self.given_shape[-2:]

    def take(self, x: Tensor, chunk: Chunk) -> Tensor:
        """The chunk's part of the padded input."""
        sizes = self.chunk_shape(chunk, x.shape[0])
        if x.ndim == 5:
            start = min(chunk.start, x.shape[2] - 1) if chunk.frames else chunk.start
            x = x[:, :, start : chunk.start + chunk.frames]
        for axis in range(2, x.ndim):
            if x.shape[axis] != sizes[axis]:
                x = x.index_select(axis, torch.arange(sizes[axis], device=x.device).clamp_max(x.shape[axis] - 1))
        return x

    def keywords(self, chunk: Chunk, dry: bool = False) -> dict[str, Any]:
        """The step's keywords for `chunk`, beside the cache."""
        conditions = {"conditions": dict(self.conditions)} if self.conditions and not dry else {}
        return conditions | ({} if chunk.drained is None else {"drained": chunk.drained})  # type: ignore[dict-item]

    def of_samples(self, start: int, stop: int) -> "Request":
        count = min(stop, self.shape[0]) - start
        if count == self.shape[0]:
            return self
        conditions = {name: v if len(v) == 1 else v[start:stop] for name, v in self.conditions.items()}
        shapes: dict[str, Any] = {"shape": (count, *self.shape[1:]), "given_shape": (count, *self.given_shape[1:])}
        return replace(self, conditions=conditions, **shapes)
