"""How a decoder that looks ahead is cut into chunks."""

from dataclasses import dataclass, replace

from ..._chunking import Causal, Chunk, Direction, Timing
from ..._errors import UsageError

TO_THE_END = 1 << 30
"""As `Chunk.flush_lookahead`: every layer reaches the clip's end."""


@dataclass(frozen=True)
class Lookahead(Causal):
    """Each of the decoder's convolutions needs the frame after its own, so its output lags `decoder_delay` frames
    behind.

    When the clip ends, the frames that are held back would make one long chunk. So the layers reach the end a few at a
    time, from the first on, in chunks that have no input.
    """

    decoder_delay: int = 0
    centred_encoder: bool = False
    """No published model has one. It takes a clip as one chunk."""
    last_flush: int = TO_THE_END
    """The last chunk's `flush_lookahead`. A multiple of `factor` below the delay gives that many of the late frames."""
    span = 4  # The weights of the widest layers outweigh the activations of a single latent frame.

    def span_on_accelerators(self, direction: Direction) -> int:
        return 16  # The usual clip of 121 frames is then one chunk, which needs no lookahead.

    def chunks(self, direction: Direction, frames: int, first: bool, span: int, ends: bool) -> list[Chunk]:
        if direction == "encode" and self.centred_encoder:
            return [Chunk(0, frames, True, True, TO_THE_END)]
        chunks = super().chunks(direction, frames, first, span, ends)
        if not self.delay(direction):
            return chunks
        if ends and first and len(chunks) == 1:
            return [chunks[0]._replace(flush_lookahead=self.last_flush)]
        step = span * self.factor
        chunks = [chunk._replace(last=False, flush_lookahead=0) for chunk in chunks]
        flushes = range(step, min(self.decoder_delay, self.last_flush) + step, step) if ends else ()
        chunks += [Chunk(frames, 0, False, False, min(flush, self.last_flush)) for flush in flushes]
        chunks[0] = chunks[0]._replace(first=True)
        return [*chunks[:-1], chunks[-1]._replace(last=True)]

    def most_frames(self, direction: Direction, chunk: Chunk, first: bool) -> int:
        return super().most_frames(direction, chunk, first) if chunk.frames else self.span * self.factor

    def emitted(self, direction: Direction, frames: int, seen: int, ends: bool) -> int:
        if not (delay := self.delay(direction)):
            return super().emitted(direction, frames, seen, ends)
        held_back = max(0, delay - self.last_flush) if ends else delay
        before = self.total(direction, seen) - delay
        after = self.total(direction, seen + frames) - held_back
        return max(after, 0) - max(before, 0)

    def for_first_frames(self, latent_frames: int, wanted: int) -> tuple[int, Timing]:
        taken, _ = super().for_first_frames(latent_frames, wanted)
        missing = max(0, wanted + self.decoder_delay - self.total("decode", taken))
        flush = missing + -missing % self.factor
        return taken, replace(self, last_flush=flush) if flush < self.decoder_delay else self

    def usable(self, direction: Direction, frames: int, first: bool, ends: bool = False) -> int:
        if direction == "encode" and self.centred_encoder:
            raise UsageError("This model's config has an encoder that is not causal, so it has no steps. Use encode.")
        return super().usable(direction, frames, first, ends)

    def delay(self, direction: Direction) -> int:
        return self.decoder_delay if direction == "decode" else 0

    def settling(self, direction: Direction) -> int:
        return self.delay(direction) and self.decoder_delay // self.factor + 2
