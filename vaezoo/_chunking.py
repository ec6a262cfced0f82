"""How a clip is cut into chunks in time, and how many frames each chunk gives."""

import itertools
from dataclasses import dataclass, field
from typing import ClassVar, Literal, NamedTuple

Direction = Literal["encode", "decode"]


class Chunk(NamedTuple):
    """A run of input frames. `first` and `last` are within one call."""

    start: int
    frames: int
    first: bool
    last: bool
    flush_lookahead: int | None = None
    """For a model that looks ahead: the layers whose delay, summed from the first, is at most this reach the clip's
    end.
    """


@dataclass(frozen=True)
class Timing:
    """Images: one frame in, one frame out."""

    factor: int = 1
    """Frames for each latent frame after the first."""
    free = False
    """True if the result is the same however the clip is cut."""
    growing_entries: ClassVar[tuple[str, ...]] = ()
    """How the keys end of those entries of the cache that get longer with every chunk."""
    span = 1
    """The fewest latent frames for which a chunk is worth its cost."""

    @property
    def grows(self) -> bool:
        return bool(self.growing_entries)

    def takes_whole_clips(self, direction: Direction) -> bool:
        """True if every span gives one chunk."""
        return False

    def span_on_accelerators(self, direction: Direction) -> int:
        """As `span`, where memory allows. Each border between chunks costs launches, and two copies of the cache."""
        return self.span

    def chunks(self, direction: Direction, frames: int, first: bool, span: int, ends: bool) -> list[Chunk]:
        """`ends` says that no frames follow. The other arguments are those of `sizes`."""
        sizes = self.sizes(direction, frames, first, span)
        chunks, start = [], 0
        for i, size in enumerate(sizes):
            chunks.append(Chunk(start, size, i == 0, i == len(sizes) - 1))
            start = start + size
        return chunks

    def most_frames(self, direction: Direction, chunk: Chunk, first: bool) -> int:
        """Of any feature map in that chunk. `first` says that the call starts the clip."""
        return max(chunk.frames, self.output(direction, chunk.frames, chunk.first and first))

    def emitted(self, direction: Direction, frames: int, seen: int, ends: bool) -> int:
        """The frames that a call gives for `frames` more, after `seen`."""
        return self.total(direction, frames, not seen) if frames else 0

    def for_first_frames(self, latent_frames: int, wanted: int) -> tuple[int, "Timing"]:
        """To decode only the first `wanted` frames of a clip: how many of its latent frames to take, and the timing."""
        for taken in itertools.accumulate(self.sizes("decode", latent_frames, first=True)):
            if self.emitted("decode", taken, seen=0, ends=False) >= wanted:
                return taken, self
        return latent_frames, self

    def delay(self, direction: Direction) -> int:
        """The frames that a stream holds back until it ends."""
        return 0

    def counts_frames(self, direction: Direction) -> bool:
        """Whether a stream's cache must tell how many frames it has taken, and not only that it has begun."""
        return self.delay(direction) > 0

    def keeps_last_frame(self, direction: Direction) -> bool:
        """Whether the padding at a stream's end may have to repeat a frame that an earlier step has taken."""
        return False

    def settling(self, direction: Direction) -> int:
        """The input frames after which each chunk does the same to the cache."""
        return 0

    def sizes(self, direction: Direction, frames: int, first: bool, span: int = 1) -> list[int]:
        """The chunks' lengths. `first` says that they start the clip; `span` asks for that many latent frames each."""
        return [frames]

    def output(self, direction: Direction, frames: int, first: bool) -> int:
        """The frames that one chunk gives."""
        return frames

    def later(self, direction: Direction) -> int:
        """The length of the shortest chunk that can follow the first."""
        return self.factor if direction == "encode" else 1

    def total(self, direction: Direction, frames: int, first: bool = True) -> int:
        """The frames that all chunks give."""
        sizes = self.sizes(direction, frames, first)
        return sum(self.output(direction, size, first and i == 0) for i, size in enumerate(sizes))

    def usable(self, direction: Direction, frames: int, first: bool, ends: bool = False) -> int:
        """How many of a step's frames can be used now: the rest wait.

        At the end it may be more, by repeating the last.
        """
        return frames

    def can_continue(self, direction: Direction, frames: int) -> bool:
        """Whether a stream that starts with this many frames can go on."""
        return True

    def is_valid(self, frames: int) -> bool:
        """Whether a clip's length survives the round trip."""
        return frames > 0 and self.total("decode", self.total("encode", frames)) == frames

    def is_safe(self, frames: int) -> bool:
        """Whether the length is valid and the first frame has a latent frame to itself, as in training."""
        return (frames - 1) % self.factor == 0 and self.is_valid(frames)

    def frames_of_latents(self, frames: int) -> list[int]:
        """For each latent frame of a clip of a safe length, how many of its frames it stands for."""
        return [1] + [self.factor] * ((frames - 1) // self.factor)

    def next_safe(self, frames: int) -> int:
        while not self.is_safe(frames):
            frames += 1
        return frames

    def previous_safe(self, frames: int) -> int:
        while not self.is_safe(frames):
            frames -= 1
        return frames


@dataclass(frozen=True)
class Causal(Timing):
    """Strictly causal: the first frame is one latent frame, and so is each later run of `factor`."""

    free = True
    decoding_span: int = field(default=3, kw_only=True)
    """Latent frames per chunk on an accelerator."""

    def span_on_accelerators(self, direction: Direction) -> int:
        return self.decoding_span if direction == "decode" else 1

    def sizes(self, direction: Direction, frames: int, first: bool, span: int = 1) -> list[int]:
        unit = self.later(direction)
        sizes, size = [], (span - 1) * unit + 1 if first else span * unit
        while frames > 0:
            sizes.append(min(size, frames))
            frames, size = frames - size, span * unit
        return sizes

    def output(self, direction: Direction, frames: int, first: bool) -> int:
        alone = int(first)  # While tracing, `frames` is a tensor, which cannot subtract a boolean.
        later = frames - alone
        return alone + (later // self.factor if direction == "encode" else later * self.factor)

    def total(self, direction: Direction, frames: int, first: bool = True) -> int:
        return self.output(direction, frames, first) if frames else 0

    def usable(self, direction: Direction, frames: int, first: bool, ends: bool = False) -> int:
        if direction == "decode" or not frames:
            return frames
        return frames + (first - frames) % self.factor if ends else frames - (frames - first) % self.factor
