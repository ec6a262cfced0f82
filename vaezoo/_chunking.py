"""How a clip is cut into chunks in time, and how many frames each chunk gives."""

from dataclasses import dataclass
from typing import Literal

from ._errors import ShapeError

Direction = Literal["encode", "decode"]


class Timing:
    """Images: one frame in, one frame out."""

    factor = 1
    free = False
    """Whether the result is the same however the clip is cut."""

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

    def usable(self, direction: Direction, frames: int, first: bool) -> int:
        """How many of a step's frames can be used now. The rest wait for the next step."""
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

    factor: int
    free = True

    def sizes(self, direction: Direction, frames: int, first: bool, span: int = 1) -> list[int]:
        unit = self.later(direction)
        sizes, size = [], (span - 1) * unit + 1 if first else span * unit
        while frames > 0:
            sizes.append(min(size, frames))
            frames, size = frames - size, span * unit
        return sizes

    def output(self, direction: Direction, frames: int, first: bool) -> int:
        later = frames - first
        return first + (later // self.factor if direction == "encode" else later * self.factor)

    def total(self, direction: Direction, frames: int, first: bool = True) -> int:
        return self.output(direction, frames, first) if frames else 0

    def usable(self, direction: Direction, frames: int, first: bool) -> int:
        return frames - (frames - first) % self.factor if direction == "encode" and frames else frames


@dataclass(frozen=True)
class Scheduled(Timing):
    """Chunks of a fixed length, the first taking the remainder. The cuts are part of the model's definition."""

    factor: int
    encode_length: int = 8
    decode_length: int = 2

    def later(self, direction: Direction) -> int:
        return self.encode_length if direction == "encode" else self.decode_length

    def sizes(self, direction: Direction, frames: int, first: bool, span: int = 1) -> list[int]:
        length = self.later(direction)
        return [frames] if frames < 2 * length else [length + frames % length] + [length] * (frames // length - 1)

    def output(self, direction: Direction, frames: int, first: bool) -> int:
        if direction == "encode":
            return -(-frames // self.factor)
        return (frames - frames % 2) * self.factor + frames % 2

    def usable(self, direction: Direction, frames: int, first: bool) -> int:
        length = self.later(direction)
        if not first and frames % length:
            raise ShapeError(
                f"This model's result depends on its chunks: after the first, each step must {direction} a multiple "
                f"of {length} frames, not {frames}. Give the remainder to the first step."
            )
        return frames

    def can_continue(self, direction: Direction, frames: int) -> bool:
        return frames >= self.later(direction)
