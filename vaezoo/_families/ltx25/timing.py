"""LTX-2.5's lengths. Its noise is one draw for the whole clip, so its decoder takes a clip as one chunk."""

from dataclasses import dataclass

from ..._chunking import Direction
from ..ltx.timing import Lookahead


@dataclass(frozen=True)
class WholeClips(Lookahead):
    """The encoder streams as LTX-2's does. A stream of latents waits until it ends."""

    more_frames: int = 0
    """What a part of the decoder gives beyond 1 + factor · (latent frames − 1)."""

    def takes_whole_clips(self, direction: Direction) -> bool:
        return direction == "decode"

    def sizes(self, direction: Direction, frames: int, first: bool, span: int = 1) -> list[int]:
        return super().sizes(direction, frames, first, frames if direction == "decode" else span)

    def output(self, direction: Direction, frames: int, first: bool) -> int:
        return super().output(direction, frames, first) + (self.more_frames if direction == "decode" else 0)

    def usable(self, direction: Direction, frames: int, first: bool, ends: bool = False) -> int:
        if direction == "decode" and not ends:
            return 0
        return super().usable(direction, frames, first, ends)
