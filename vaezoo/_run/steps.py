"""One step of a stream. The caller holds its cache, which has the layers' entries and says where the stream is."""

import sys
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from .._cache import Cache, add_prefix, strip_prefix
from .._chunking import Direction, Timing
from .._errors import ShapeError, UsageError
from . import passes, temporal_tiles
from .call import Call
from .execute import Result
from .model import HALVES, Network, StreamPosition, may_park
from .options import Extras, Options
from .output import Output, without_frames

WAITING = "waiting"
"""The cache entry of frames that do not fill a chunk yet."""
LAST_FRAME = "last_frame"
"""The cache entry of the last frame that was taken, if the end of the stream may have to repeat it."""
CLOSED = "closed"
"""An empty cache entry: the stream began with too few frames to go on."""
POSITION = "position"
"""An empty entry, if the timing `counts_frames`. Its shape is (0, frames taken, count of the layers' entries)."""
TAIL = "tail"
"""In a stream by windows: the last window's end."""
WINDOW = "window"
"""In a stream by windows: an empty entry whose shape is (0, length, stride)."""
FIXED = "fixed."
"""Begins the name of a condition that is drawn once, and that stays the same for the whole stream."""


class Steps(NamedTuple):
    """What all steps of one stream have in common."""

    model: Network
    direction: Direction
    options: Options
    extras: Extras = Extras()
    streams: bool = False
    """As in `Request`."""
    run: Callable[[Call, Tensor, Cache], Result] = passes.run
    overwrites_cache: bool = False
    """As in `Request`."""


class _Unpacked(NamedTuple):
    """A caller's cache, taken apart."""

    layer_entries: Cache
    fixed_conditions: Cache
    waiting: Tensor | None
    last_frame: Tensor | None
    frames_seen: int
    """Unless the timing `counts_frames`, this tells only whether the stream has begun."""
    entry_count: int | None
    """How many `layer_entries` there should be, if the cache tells."""


def step(steps: Steps, x: Tensor, cache: Cache, last: bool) -> tuple[Tensor, Cache]:
    """The caller's cache is keyed from the model, as `decoder.conv_in`. After the `last` step it is empty."""
    half = HALVES[steps.direction][0]
    _check_cache(steps, x, cache)
    own = strip_prefix(cache, half) or {}
    if own:
        own = _placed(steps, x, own)
    if steps.options.window is not None or WINDOW in own:
        y, next_cache = _step_by_windows(steps, x, own, last)
    else:
        y, next_cache = _step_by_chunks(steps, x, _unpacked(own, steps.model._timing()), last)
    return y, add_prefix(next_cache, half)


def _placed(steps: Steps, x: Tensor, cache: Cache) -> Cache:
    """The cache on the model's device. The layers' entries that lie on the host stay there, for the plan to fetch."""
    device = steps.model._placement(steps.direction, x)[0]
    host_may_keep = may_park(device, steps.options)

    def stays(key: str, entry: Tensor) -> bool:
        return host_may_keep and entry.is_cpu and _is_of_a_layer(key) and entry.numel() > 0

    return {key: entry if stays(key, entry) else entry.to(device) for key, entry in cache.items()}


def _is_of_a_layer(key: str) -> bool:
    return key not in (WAITING, LAST_FRAME, POSITION, TAIL, WINDOW) and not key.startswith(FIXED)


def _unpacked(cache: Cache, timing: Timing) -> _Unpacked:
    fixed = {key: entry for key, entry in cache.items() if key.startswith(FIXED)}
    entries = {key: entry for key, entry in cache.items() if _is_of_a_layer(key)}
    frames_seen = timing.factor if entries else 0
    entry_count = None
    if POSITION in cache:
        _, frames_seen, entry_count = cache[POSITION].shape
    return _Unpacked(
        layer_entries=entries,
        fixed_conditions=fixed,
        waiting=cache.get(WAITING),
        last_frame=cache.get(LAST_FRAME),
        frames_seen=frames_seen,
        entry_count=entry_count,
    )


def _step_by_chunks(steps: Steps, x: Tensor, cache: _Unpacked, last: bool) -> tuple[Tensor, Cache]:
    timing = steps.model._timing()
    if cache.waiting is not None:
        x = torch.cat([cache.waiting.to(x), x], 2)
    if last and timing.keeps_last_frame(steps.direction):
        x = _padded_to_valid_length(x, cache, timing)
    usable = timing.usable(steps.direction, x.shape[2], not cache.frames_seen, last)
    position = StreamPosition(cache.layer_entries, cache.frames_seen, last, cache.fixed_conditions)
    shape = _with_frames(x, usable)
    call = steps.model._call(
        steps.direction, shape, steps.options, x, extras=steps.extras, position=position, streams=steps.streams
    )
    y, entries = None, cache.layer_entries
    if usable or call.request.output_frames:
        taken = x[:, :, :usable]
        call = call.with_request(given_shape=tuple(taken.shape), overwrites_cache=steps.overwrites_cache)
        y, next_entries = steps.run(call, taken, dict(cache.layer_entries))
        entries = dict(next_entries or {})
    if y is None:
        y = without_frames(call.request)
    if last:
        return y, {}
    _check_entries(cache, entries)
    return y, entries | _bookkeeping(call, x, cache, entry_count=len(entries))


def _padded_to_valid_length(x: Tensor, cache: _Unpacked, timing: Timing) -> Tensor:
    """The last step's frames, with the padding that `encode(pad=True)` would give the whole clip."""
    total = cache.frames_seen + x.shape[2]
    last_frame = x[:, :, -1:] if x.shape[2] else cache.last_frame
    if last_frame is None or timing.is_valid(total):
        return x
    return torch.cat([x, last_frame.to(x).expand(-1, -1, timing.next_safe(total) - total, -1, -1)], 2)


def _bookkeeping(call: Call, x: Tensor, cache: _Unpacked, entry_count: int) -> Cache:
    """The entries of the next cache that belong to no layer."""
    timing, direction = call.request.timing, call.request.direction
    taken = call.request.shape[2]
    entries: Cache = {}
    if timing.counts_frames(direction) and entry_count:
        entries[POSITION] = x.new_empty(0, cache.frames_seen + taken, entry_count)
    if timing.keeps_last_frame(direction) and taken:
        entries[LAST_FRAME] = x[:, :, taken - 1 : taken].clone(memory_format=torch.contiguous_format)
    elif cache.last_frame is not None:
        entries[LAST_FRAME] = cache.last_frame
    if taken < x.shape[2]:
        entries[WAITING] = x[:, :, taken:].clone(memory_format=torch.contiguous_format)
    if not cache.frames_seen and taken and not timing.can_continue(direction, taken):
        entries[CLOSED] = x.new_empty(0)
    if entries or entry_count:
        entries |= {name: value for name, value in call.conditions.items() if name.startswith(FIXED)}
    return entries


def _step_by_windows(steps: Steps, x: Tensor, cache: Cache, last: bool) -> tuple[Tensor, Cache]:
    window = steps.options.window or ()
    if cache:
        if WINDOW not in cache or tuple(window) != cache[WINDOW].shape[1:]:
            raise UsageError("Every step of a stream must be given the same window=.")
        x = torch.cat([cache[WAITING].to(x), x], 2)
    frames = x.shape[2]
    if last and frames and steps.direction == "encode":
        frames = steps.model._timing().next_safe(frames)
    call = steps.model._call(
        steps.direction, _with_frames(x, frames), steps.options, x, extras=steps.extras, streams=steps.streams
    )
    tiles = temporal_tiles.TemporalTiles.of(call)
    windows = tiles.windows(frames, starts=TAIL not in cache, ends=last)
    y, tail = _run_windows(call, x, windows, cache.get(TAIL))
    if last:
        return y, {}
    if not frames:
        return y, cache
    waiting = x[:, :, len(windows) * tiles.stride :].clone(memory_format=torch.contiguous_format)
    next_cache = {WAITING: waiting, WINDOW: x.new_empty((0, *window))}
    if tail is not None:
        next_cache[TAIL] = tail
    return y, next_cache


def _run_windows(
    call: Call, x: Tensor, windows: list[temporal_tiles.Window], tail: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    """The final frames of all `windows`, and the last one's tail."""
    output = Output(call, sys.maxsize, has_several_parts=False)
    for finished in temporal_tiles.run_windows(call, x, windows, tail):
        output.add(finished.final_frames)
        tail = finished.tail
    y = output.result(x)
    return without_frames(call.request) if y is None else y, tail


def _with_frames(x: Tensor, frames: int) -> tuple[int, ...]:
    return *x.shape[:2], frames, *x.shape[3:]


def _check_entries(given: _Unpacked, next_entries: Cache) -> None:
    """A step keeps the keys of its cache, except while the lookahead of a model fills."""
    if not given.layer_entries:
        return
    if given.entry_count is None:
        is_whole = next_entries.keys() == given.layer_entries.keys()
    else:
        is_whole = given.entry_count == len(given.layer_entries)
    if not is_whole:
        raise UsageError("The cache lacks entries or has foreign ones. Pass on what this model's last step gave.")


def _check_cache(steps: Steps, x: Tensor, cache: Cache) -> None:
    if not isinstance(cache, dict):
        raise UsageError(f"The cache must be a dict, not {type(cache).__name__}. Start a stream with {{}}.")
    is_closed = f"{HALVES[steps.direction][0]}.{CLOSED}" in cache
    if is_closed and x.shape[2]:
        raise ShapeError(
            "This model's result depends on its chunks, and this stream began with too few frames to go on. "
            f"Give the first step at least {steps.model._timing().later(steps.direction)}, usually one more."
        )
    if not cache or is_closed:
        return
    entry, scale = _first_entry(steps, cache)
    batch, height, width = entry.shape[0], entry.shape[3] * scale, entry.shape[4] * scale
    if steps.options.group is not None:  # Each rank's cache has only its own rows.
        height = x.shape[3]
    if (batch, height, width) != (x.shape[0], x.shape[3], x.shape[4]):
        raise ShapeError(
            f"The cache is of a stream with batch {batch} and size {height}x{width}, "
            f"but this chunk has the shape {tuple(x.shape)}."
        )


def _first_entry(steps: Steps, cache: Cache) -> tuple[Tensor, int]:
    """An entry that tells the size of the stream's input, and the input's side over that entry's side."""
    half = HALVES[steps.direction][0]
    candidates = [(WAITING, 1)]
    if steps.model.arch.usual_window is None:
        candidates.insert(0, steps.model._first_entry(steps.direction))
    if all(key.startswith(f"{half}.") for key in cache):
        for name, scale in candidates:
            if f"{half}.{name}" in cache:
                return cache[f"{half}.{name}"], scale
    raise UsageError(f"This cache does not come from {steps.direction}_step. Start a stream with {{}}.")
