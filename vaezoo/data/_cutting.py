"""Which frames of a clip become items."""

import collections
import itertools
from collections.abc import Iterable, Iterator
from typing import NamedTuple, TypeVar

from .._chunking import Timing
from ._options import Options
from ._pixels import Clip

T = TypeVar("T")


class Cut(NamedTuple):
    start: int
    frames: int | None
    """At most. None is all."""


def cuts_of(clip: Clip, options: Options, timing: Timing) -> list[Cut]:
    """Empty if the clip is too short. The frames are counted first only if the options need their number."""
    longest = max(options.frames, default=None)
    if not (options.stride or options.min_frames or options.trim or len(options.frames) > 1):
        return [Cut(0, longest)]
    total, cuts = clip.count(None if options.stride else longest), []
    for start in range(0, total, options.stride or total):
        if (left := total - start) < (options.min_frames or 1):
            break
        frames = max((n for n in options.frames if (options.min_frames or 1) <= n <= left), default=left)
        cuts.append(Cut(start, timing.previous_safe(frames) if options.trim else frames))
        if start + frames >= total:  # A later window would lie wholly inside this one.
            break
    return cuts


def frames_needed(cuts: list[Cut]) -> int | None:
    """How many of the clip's frames must be read. None is all."""
    return max((cut.start + cut.frames for cut in cuts if cut.frames), default=None)


def windows(frames: Iterable[T], cuts: list[Cut]) -> Iterator[Iterator[T]]:
    """The frames of each cut, which must be read to their end in turn. Only those that the next cut shares are held."""
    numbered, shared = enumerate(frames), collections.deque[tuple[int, T]]()

    def window(cut: Cut, following: Cut | None) -> Iterator[T]:
        earlier = [shared.popleft() for _ in range(len(shared))]
        own = (pair for pair in itertools.chain(earlier, numbered) if pair[0] >= cut.start)
        for number, frame in itertools.islice(own, cut.frames):
            if following is not None and number >= following.start:
                shared.append((number, frame))
            yield frame
        shared.extend(earlier[cut.frames :] if cut.frames else ())

    return itertools.starmap(window, itertools.zip_longest(cuts, cuts[1:]))
