"""What was asked, and the plan of how it is to run, as plain data. Equal requests get equal plans."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from .._arch import Arch
from .._chunking import Chunk, Direction, Timing
from .._kernels.select import Selection
from .._ops.narrowing import Box
from .._shapes import Shape
from .options import Options

GradientNeed = Literal["none", "possible", "needed"]
""""possible" if no known tensor needs a gradient, but other people's code might bring one in."""
GradientMode = Literal["none", "recorded", "swept"]
"""Autograd records a "recorded" pass. It does not see a "swept" one, whose backward pass runs the chunks again."""
Checkpoints = Literal["none", "blocks", "chunks"]
"""What a recorded pass recomputes in its backward pass. "chunks" recomputes each chunk, and each block within that."""


@dataclass(frozen=True)
class Request:
    arch: Arch
    direction: Direction
    timing: Timing
    given_shape: Shape
    shape: Shape
    """The shape of the input after padding, which repeats its last frame, row and column."""
    emitted_frames: int
    """The frames that the chunks give, before cropping."""
    output_channels: int
    size: Shape
    """What the last axes of the output are cropped to. Empty to keep all."""
    clamp: bool
    dtype: torch.dtype
    device: torch.device
    selection: Selection
    options: Options
    gradients: GradientNeed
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
    settings: Hashable = None
    """The family's own settings, which its steps are given."""
    overwrites_cache: bool = False
    """True if the caller gives its cache up, so that the step may write over it. The step then gets no retry."""
    may_park: bool = False
    """True if the pass may keep maps and its cache in the host's memory."""
    parked_entries: tuple[str, ...] = ()
    """The keys of those entries in `cache` that lie on the host, and not on the device."""
    origin: Shape = ()
    """With a region: where on each axis of `size` it begins in what the network gives."""
    crops: tuple[tuple[str, Box], ...] = ()
    """With a region: by path, what some modules get of their input."""
    noise_bytes: int = 0
    """Of a diffusion decoder's noise. It is drawn for all samples at once, and held until the call ends."""

    @property
    def batch(self) -> int:
        return self.shape[0]

    @property
    def is_clip(self) -> bool:
        return len(self.shape) == 5

    @property
    def output_dtype(self) -> torch.dtype:
        return self.options.output_dtype or self.dtype

    @property
    def output_frames(self) -> int:
        return self.size[0] if len(self.size) == 3 else self.emitted_frames

    @property
    def returns_cache(self) -> bool:
        return self.cache is not None and not self.ends

    @property
    def parked_cache_bytes(self) -> int:
        """Of the given entries that lie on the host."""
        return self._bytes_of([shape for key, shape in self.cache or () if key in self.parked_entries])

    @property
    def device_cache_bytes(self) -> int:
        """Of the given entries that lie on the device."""
        return self._bytes_of([shape for key, shape in self.cache or () if key not in self.parked_entries])

    @property
    def latent_sides(self) -> tuple[int, int]:
        scale = self.arch.spatial_factor if self.direction == "encode" else 1
        return self.shape[-2] // scale, self.shape[-1] // scale

    def output_shape(self, frames: int) -> Shape:
        """The shape of that many output frames of all samples, before cropping."""
        scale = self.arch.spatial_factor if self.direction == "decode" else 1
        time = [frames] if self.is_clip else []
        return self.shape[0], self.output_channels, *time, *(side * scale for side in self.latent_sides)

    def result_shape(self, frames: int) -> Shape:
        """As `output_shape`, but with a region only its sides."""
        shape = self.output_shape(frames)
        return (*shape[:-2], *self.size[-2:]) if self.origin else shape

    def chunks(self, span: int) -> list[Chunk]:
        frames = self.shape[2] if self.is_clip else 1
        return self.timing.chunks(self.direction, frames, self.starts, span, self.ends)

    def most_frames(self, chunks: Sequence[Chunk]) -> int:
        """The frames of the longest feature map in those chunks."""
        return max(self.timing.most_frames(self.direction, chunk, self.starts) for chunk in chunks)

    def widest(self, chunks: Sequence[Chunk], history: int = 0) -> int:
        """About the elements of one sample's largest activation, with `history` more frames."""
        least_frames, *sides = self.arch.computed_latents(self.direction, (1, *self.latent_sides))
        frames = max(self.most_frames(chunks), 1 + (least_frames - 1) * self.timing.factor)
        pixels = math.prod(sides) * self.arch.spatial_factor**2 * (history + frames)
        return math.ceil(pixels * self.arch.values_per_pixel(self.direction))

    def chunk_shape(self, chunk: Chunk) -> Shape:
        time = [chunk.frames] if self.is_clip else []
        return *self.shape[:2], *time, *self.shape[-2:]

    def owns_cache_before(self, chunk: Chunk) -> bool:
        """True if the pass may write over that cache. The first chunk's is the caller's, unless it was given up."""
        return not chunk.first or self.overwrites_cache

    def pads(self, chunk: Chunk) -> bool:
        too_short = self.is_clip and chunk.start + chunk.frames > self.given_shape[2]
        return too_short or self.shape[-2:] != self.given_shape[-2:]

    def take(self, x: Tensor, chunk: Chunk) -> Tensor:
        """The chunk's part of the padded input."""
        sizes = self.chunk_shape(chunk)
        if x.ndim == 5:
            start = min(chunk.start, x.shape[2] - 1) if chunk.frames else chunk.start
            x = x[:, :, start : chunk.start + chunk.frames]
        for axis in range(2, x.ndim):
            if x.shape[axis] != sizes[axis]:
                lines = torch.arange(sizes[axis], device=x.device).clamp_max(x.shape[axis] - 1)
                x = x.index_select(axis, lines)
        return x

    def of_samples(self, count: int) -> "Request":
        return replace(self, shape=(count, *self.shape[1:]), given_shape=(count, *self.given_shape[1:]))

    def without_group(self) -> "Request":
        return replace(self, options=self.options._replace(group=None))

    def at_the_corner(self) -> "Request":
        """The request for a region of the same size that begins at the first frame, row and column."""
        crops = tuple((path, box._replace(start=(0, 0))) for path, box in self.crops)
        return replace(self, origin=(0,) * len(self.origin), crops=crops)

    def with_budget(self, max_memory: int | None) -> "Request":
        return replace(self, options=self.options._replace(max_memory=max_memory))

    def _bytes_of(self, shapes: Sequence[Shape]) -> int:
        return sum(map(math.prod, shapes)) * self.dtype.itemsize


class Bands(NamedTuple):
    """How finely a chunk is cut into rows. Every choice gives the same values."""

    band_bytes: int
    weight_limit: float
    """The most bytes that one layer may spend on transformed weights."""
    splits_hooked_layers: bool = False
    """True if a hooked layer is called on each band, and not once on all rows."""
    cuts_hooked_layers_input: bool = False
    """True if the plan cuts the batch or the clip otherwise than a plain call does. Each hook may then only watch."""
    parks_above: float = math.inf
    """Cache entries of more bytes lie in the host's memory, and so do such maps while they wait for a reduction."""

    @property
    def parks(self) -> bool:
        return self.parks_above < math.inf

    def parks_entry(self, request: Request, size: int) -> bool:
        """Whether a new cache entry of that many bytes goes to the host. A cache for the caller goes there whole."""
        if request.returns_cache:
            return size > 0 and self.parks
        return size > self.parks_above


class Plan(NamedTuple):
    """How a request runs."""

    reason: str
    span: int
    """Latent frames per chunk, where the model leaves that free."""
    samples: int | None = None
    """The batch is taken this many samples at a time. None takes all."""
    bands: Bands | None = None
    """None runs each chunk on whole tensors."""
    tiles: int | None = None
    """In a model that is defined on tiles: how many tiles are one batch. None leaves that to the model."""
    compiled: bool = False
    keeps_weights: bool = False
    """True if each weight is laid out for its kernel once in the call, and not for every chunk."""
    gradients: GradientMode = "none"
    checkpoints: Checkpoints = "none"
    backward: "BackwardPlan | None" = None
    """The plan of a swept pass's backward pass. None if that is chosen only when a backward pass comes."""
    peak: int = 0
    """The bytes of both passes, if they were counted."""

    @property
    def uses_autograd(self) -> bool:
        return self.gradients == "recorded"

    @property
    def checkpoints_blocks(self) -> bool:
        return self.checkpoints != "none"

    @property
    def parks(self) -> bool:
        return self.bands is not None and self.bands.parks

    def with_bands(self, **changes: Any) -> "Plan":
        assert self.bands is not None
        return self._replace(bands=self.bands._replace(**changes))


class BackwardPlan(NamedTuple):
    """A sweep: a backward pass that goes from the last chunk to the first, and runs each one again."""

    advance: Plan
    """Runs chunks without gradients, to rebuild a cache from a snapshot."""
    step: Plan
    """Runs one chunk with gradients."""
    snapshots: int
    """The caches that are kept at a time, beside the one in use."""
    forward_keeps_snapshots: bool
    """True if the forward pass already keeps the first snapshots."""
    peak: int
    extra_work: float
    """What is computed again, in forward passes."""
