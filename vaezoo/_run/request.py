"""What was asked, and how it is to run, as plain data. Equal requests get equal routes."""

import math
import numbers
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from .._arch import Arch
from .._chunking import Chunk, Direction, Timing
from .._errors import UsageError
from .._kernels.select import Selection
from .._shapes import Shape

_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "t": 10**12, "ki": 2**10, "mi": 2**20, "gi": 2**30, "ti": 2**40}
_UNLIMITED = 1 << 62
"""Any larger budget means the same, and would not convert to a float."""


def parse_bytes(value: object, name: str = "max_memory") -> int:
    pattern = r"\s*(\d{1,1000}\.?\d{0,100}|\.\d{1,100})\s*([kmgt]i?)?b?\s*"
    if isinstance(value, str) and (match := re.fullmatch(pattern, value.lower())):
        return min(int(Fraction(match[1]) * _UNITS[match[2] or ""]), _UNLIMITED)
    if isinstance(value, int | float | numbers.Real) and not isinstance(value, bool) and 0 <= value < math.inf:  # type: ignore[operator]
        return min(int(value), _UNLIMITED)  # type: ignore[arg-type]
    raise UsageError(f"{name} must be a number of bytes or text such as '512MiB' or '2GB', not {value!r:.80}.")


class Options(NamedTuple):
    """What the caller may choose about any pass."""

    max_memory: int | None = None
    wrap: str | None = None
    group: Any = None
    output_device: torch.device | str | None = None
    window: Any = None
    output_dtype: torch.dtype | None = None


@dataclass(frozen=True)
class Request:
    arch: Arch
    direction: Direction
    timing: Timing
    given_shape: Shape
    shape: Shape
    """Of the input after padding, which repeats its last frame, row and column."""
    emitted_frames: int
    """What the chunks give, before cropping."""
    output_channels: int
    size: Shape
    """What the last axes of the output are cropped to. Empty to keep all."""
    clamp: bool
    dtype: torch.dtype
    device: torch.device
    selection: Selection
    options: Options
    gradients: Literal["none", "possible", "needed"]
    """"possible" if nothing needs them but a hook, which might bring in a trainable tensor."""
    compiled: bool
    checkpointing: bool
    offload: bool
    cache: tuple[tuple[str, Shape], ...] | None = None
    """The shapes of the entries that a step is given. None for a call on a whole clip."""
    starts: bool = True
    """False for a step that continues a stream."""
    ends: bool = True
    """False for a step of a stream that will go on."""
    streams: bool = False
    """True if each chunk's frames are handed out as soon as they are done."""
    settings: Any = None
    """The family's own, which its steps are given."""
    most_held: float = math.inf
    """The bytes that it may keep for its backward pass, while other passes within the same budget run."""

    @property
    def output_frames(self) -> int:
        return self.size[0] if len(self.size) == 3 else self.emitted_frames

    @property
    def returns_cache(self) -> bool:
        return self.cache is not None and not self.ends

    @property
    def latent_sides(self) -> tuple[int, int]:
        scale = self.arch.spatial_factor if self.direction == "encode" else 1
        return self.shape[-2] // scale, self.shape[-1] // scale

    def output_shape(self, frames: int) -> Shape:
        """For all samples, before cropping."""
        scale = self.arch.spatial_factor if self.direction == "decode" else 1
        time = [frames] if len(self.shape) == 5 else []
        return self.shape[0], self.output_channels, *time, *(side * scale for side in self.latent_sides)

    def chunks(self, span: int) -> list[Chunk]:
        frames = self.shape[2] if len(self.shape) == 5 else 1
        return self.timing.chunks(self.direction, frames, self.starts, span, self.ends)

    def most_frames(self, chunks: Sequence[Chunk]) -> int:
        return max(self.timing.most_frames(self.direction, chunk, self.starts) for chunk in chunks)

    def widest(self, chunks: Sequence[Chunk], history: int = 0) -> int:
        """About the elements of one sample's largest activation."""
        pixels = math.prod(self.latent_sides) * self.arch.spatial_factor**2 * (history + self.most_frames(chunks))
        return math.ceil(pixels * self.arch.values_per_pixel(self.direction))

    def chunk_shape(self, chunk: Chunk, samples: int) -> Shape:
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

    def of_samples(self, count: int) -> "Request":
        return replace(self, shape=(count, *self.shape[1:]), given_shape=(count, *self.given_shape[1:]))


class Bands(NamedTuple):
    """How finely a chunk is cut into rows. Every choice gives the same values."""

    band_bytes: int
    weight_limit: float
    """The most bytes that one layer may spend on transformed weights."""
    splits_hooked_layers: bool = False
    splits_hooked_batch: bool = False


class Route(NamedTuple):
    """How a request runs."""

    reason: str
    span: int
    """Latent frames per chunk, where the model leaves that free."""
    samples: int | None = None
    """The batch is taken this many at a time. None is all."""
    bands: Bands | None = None
    """None runs each chunk on whole tensors."""
    tiles: int | None = None
    """In a model that is defined on tiles: how many are a batch. None leaves that to the model."""
    compiled: bool = False
    keeps_weights: bool = False
    """Each weight is laid out for its kernel once in the call, and not for every chunk."""
    records: bool = False
    """Autograd records the pass."""
    checkpoints_blocks: bool = False
    checkpoints_chunks: bool = False
    sweeps: bool = False
    """Autograd does not record the pass, and a backward pass runs its chunks again."""
    reverse: "Reverse | None" = None
    """How it does so. None if that is chosen when a backward pass comes."""
    peak: int = 0
    """Of both passes, if they were counted."""


class Reverse(NamedTuple):
    """A backward pass that goes from the last chunk to the first."""

    advance: Route
    """Runs chunks without gradients, to rebuild a cache from a snapshot."""
    step: Route
    """Runs one chunk with gradients."""
    snapshots: int
    """The caches that are kept at a time, beside the one in use."""
    keeps_snapshots: bool
    """Whether the forward pass keeps the first ones."""
    peak: int
    extra_work: float
    """What is computed again, in forward passes."""
