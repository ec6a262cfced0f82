"""How the tiny video models cut a clip."""

from dataclasses import dataclass

from ..._chunking import Causal, Direction
from ..._errors import ShapeError
from ..h3.timing import CLIP_LATENTS, Clips


@dataclass(frozen=True)
class Grouped(Causal):
    """The encoder takes whole groups of frames from the first on, and fills the last group by repeating its end."""

    def sizes(self, direction: Direction, frames: int, first: bool, span: int = 1) -> list[int]:
        if direction == "decode":
            return super().sizes(direction, frames, first, span)
        return super().sizes(direction, frames + -frames % self.factor, False, span)

    def output(self, direction: Direction, frames: int, first: bool) -> int:
        return super().output(direction, frames, first) if direction == "decode" else -(-frames // self.factor)

    def usable(self, direction: Direction, frames: int, first: bool, ends: bool = False) -> int:
        return super().usable(direction, frames, False, ends)

    def keeps_last_frame(self, direction: Direction) -> bool:
        return direction == "encode"


@dataclass(frozen=True)
class Paired(Grouped):
    """As in CogVideoX, an even count of latent frames keeps its first frames. The first chunk has that parity."""

    def sizes(self, direction: Direction, frames: int, first: bool, span: int = 1) -> list[int]:
        if direction == "encode":
            return super().sizes(direction, frames, first, span)
        span += span % 2
        head = min(frames, span - frames % 2)
        return [head, *super().sizes(direction, frames - head, False, span)] if frames else []

    def output(self, direction: Direction, frames: int, first: bool) -> int:
        return super().output(direction, frames, first and frames % 2 == 1)

    def counts_frames(self, direction: Direction) -> bool:
        return direction == "encode"  # Whether a length is valid depends on the parity of its latent frames.

    def later(self, direction: Direction) -> int:
        return super().later(direction) if direction == "encode" else 2

    def usable(self, direction: Direction, frames: int, first: bool, ends: bool = False) -> int:
        if direction == "decode" and not first and frames % 2:
            raise ShapeError(
                "This model's first frames depend on whether the clip has an even number of latent frames. After the "
                f"first, each step must decode a multiple of 2, not {frames}. Give the remainder to the first step."
            )
        return super().usable(direction, frames, first, ends)


@dataclass(frozen=True)
class ClipsInOnePass(Clips):
    """MiniMax H3's lengths. The decoder has no windows, and takes a clip's five latent frames at a time."""

    def sizes(self, direction: Direction, frames: int, first: bool, span: int = 1) -> list[int]:
        if direction == "encode":
            return super().sizes(direction, frames, first, span)
        return [min(CLIP_LATENTS, frames - start) for start in range(0, frames, CLIP_LATENTS)]

    def usable(self, direction: Direction, frames: int, first: bool, ends: bool = False) -> int:
        if direction == "encode":
            return super().usable(direction, frames, first, ends)
        return frames if ends else frames - frames % CLIP_LATENTS
