"""H3's lengths: one frame has one latent frame, and 17n + 5 frames have 5n + 2."""

from dataclasses import dataclass

from ..._arch import require
from ..._chunking import Chunk, Direction, Timing

CLIP, CLIP_LATENTS = 17, 5
"""The encoder takes each clip by itself. Its first frame is one latent frame, and so is each later run of four."""
TAIL, TAIL_LATENTS = 5, 2
"""What follows the last whole clip. The decoder's windows overlap by as much."""
WINDOW = CLIP_LATENTS + TAIL_LATENTS


def require_usual_clips(clip_length: int | None, token_drop: int | None, factor: int) -> None:
    usual = (clip_length, token_drop, factor) == (CLIP, CLIP_LATENTS - TAIL_LATENTS, 4)
    require(usual, "only a clip_length of 17 with a token_drop of 3 and 4 frames for a latent frame is supported")


def frames_of(latents: int) -> int:
    return 4 * latents - 3 * -(-latents // CLIP_LATENTS)


@dataclass(frozen=True)
class Clips(Timing):
    """For the encoder. A decoder's chunks are left to a subclass."""

    def sizes(self, direction: Direction, frames: int, first: bool, span: int = 1) -> list[int]:
        return [min(CLIP, frames - start) for start in range(0, frames, CLIP)]

    def output(self, direction: Direction, frames: int, first: bool) -> int:
        return frames_of(frames) if direction == "decode" else (frames + 3) // 4

    def later(self, direction: Direction) -> int:
        return CLIP if direction == "encode" else CLIP_LATENTS

    def usable(self, direction: Direction, frames: int, first: bool, ends: bool = False) -> int:
        if not ends:  # A frame always waits, because the end may have to repeat it.
            return max(0, frames - 1) // CLIP * CLIP
        return frames if frames <= first else frames + (TAIL - frames) % CLIP

    def is_safe(self, frames: int) -> bool:
        return frames == 1 or frames % CLIP == TAIL

    is_valid = is_safe

    def frames_of_latents(self, frames: int) -> list[int]:
        return [4 if j % CLIP_LATENTS else 1 for j in range(self.total("encode", frames))]

    def as_in_the_reference(self, frames: int) -> int:
        """The length that gives the authors' latents for a clip of any length, by dropping frames or repeating one."""
        return 1 if frames == 1 else (frames - 1) // CLIP * CLIP + TAIL


@dataclass(frozen=True)
class Windows(Clips):
    """The decoder takes windows of 7 latent frames that begin 5 apart, and blends the 5 frames that two share."""

    def sizes(self, direction: Direction, frames: int, first: bool, span: int = 1) -> list[int]:
        if direction == "encode":
            return super().sizes(direction, frames, first, span)
        head = min(frames, WINDOW if first else CLIP_LATENTS)
        return [head, *(min(CLIP_LATENTS, frames - start) for start in range(head, frames, CLIP_LATENTS))]

    def settling(self, direction: Direction) -> int:
        return WINDOW - 1 if direction == "decode" else 0

    def chunks(self, direction: Direction, frames: int, first: bool, span: int, ends: bool) -> list[Chunk]:
        *chunks, last = super().chunks(direction, frames, first, span, ends)
        return [*chunks, last._replace(flush_lookahead=0) if ends and direction == "decode" else last]

    def output(self, direction: Direction, frames: int, first: bool) -> int:
        """For a decoder, if the chunk is the last. Any other gives one clip."""
        if direction == "encode" or first:
            return super().output(direction, frames, first)
        return frames_of(WINDOW + frames) - CLIP

    def total(self, direction: Direction, frames: int, first: bool = True) -> int:
        return (
            self.output(direction, frames, first) if direction == "decode" else super().total(direction, frames, first)
        )

    def emitted(self, direction: Direction, frames: int, seen: int, ends: bool) -> int:
        if direction == "encode":
            return super().emitted(direction, frames, seen, ends)
        return self.total(direction, frames, not seen) if ends else frames // CLIP_LATENTS * CLIP

    def usable(self, direction: Direction, frames: int, first: bool, ends: bool = False) -> int:
        if direction == "encode":
            return super().usable(direction, frames, first, ends)
        if ends or (first and frames < WINDOW):
            return frames if ends else 0
        return frames - (frames - TAIL_LATENTS * first) % CLIP_LATENTS
