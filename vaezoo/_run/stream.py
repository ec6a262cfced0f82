"""Streams that come in steps: one step whose cache the caller holds, and the steps over an iterable of chunks."""

import sys
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from .. import _shapes
from .._cache import Cache, add_prefix, strip_prefix
from .._chunking import Direction
from .._errors import ShapeError, UsageError
from . import attempts, plan, scan, windows
from .backward import Sweep
from .model import HALVES, Call, Network
from .request import Options, Request, Route

WAITING = "waiting"
"""The cache entry of frames that do not fill a chunk yet."""
CLOSED = "closed"
"""An empty cache entry: the stream began with too few frames to go on."""
POSITION = "position"
"""An empty entry of a model that looks ahead. Its shape is (0, frames taken so far, other entries)."""
TAIL, WINDOW = "tail", "window"
"""In a stream by windows: the last one's end, and an empty entry whose shape is (0, length, stride)."""
FIXED = "fixed."
"""Begins the name of a condition that is drawn once, and that stays the same for the whole stream."""


def over_chunks(model: Network, chunks: Iterable[Tensor], size: Any, options: Options, **how: Any) -> Iterator[Tensor]:
    """Decodes the chunks of one clip as they come. All steps share one sweep, so that none keeps its cache."""
    sweeps, given = list[Sweep](), 0

    def run(call: Call, z: Tensor, cache: Cache) -> scan.Result:
        route = plan.choose(call)
        if route.sweeps and not sweeps:
            sweeps.append(Sweep(call, route, cache))
        if sweeps:  # The shared sweep has noted the chunks of a step that fails, so no step can be tried again.
            return joined(call, route, z, cache)
        return attempts.run(call, route, lambda call, route: joined(call, route, z, cache))

    def joined(call: Call, route: Route, z: Tensor, cache: Cache) -> scan.Result:
        pieces = list[Tensor]()
        for y, kept in scan.scan(call, route, z, cache, *sweeps):  # noqa: B007
            pieces += [] if y is None else [y]
        return (pieces[0] if len(pieces) == 1 else torch.cat(pieces, 2)) if pieces else None, kept

    def steps() -> Iterator[Tensor]:
        cache, z = Cache(), None
        for z in chunks:
            y, cache = step(model, "decode", z, cache, options, False, run, streams=True, **how)
            yield y
        if z is not None:
            yield step(model, "decode", z[:, :, :0], cache, options, True, run, streams=True, **how)[0]

    try:
        for y in steps():
            *frames, height, width = _shapes.checked_size(size, (0, 0, sys.maxsize, *y.shape[3:])) or y.shape[3:]
            y = y[:, :, : frames[0] - given if frames else None, :height, :width]
            given += y.shape[2]
            if y.shape[2]:
                yield y.contiguous()
    finally:
        for sweep in sweeps:
            sweep.close()


def step(
    model: Network,
    direction: Direction,
    x: Tensor,
    cache: Cache,
    options: Options,
    last: bool,
    run: Any = scan.run,
    **how: Any,
) -> tuple[Tensor, Cache]:
    """The caller's cache is keyed from the model, as `decoder.conv_in`. After the `last` step it is empty."""
    half, timing = HALVES[direction][0], model._timing()
    _check(model, direction, x, cache, options)
    own = strip_prefix(cache, half) or {}
    if own:  # The caller may have parked the cache on another device.
        device = model._placement(direction, x)[0]
        own = {key: entry.to(device) for key, entry in own.items()}
    if options.window is not None or WINDOW in own:
        output, following = _window_step(model, direction, x, own, options, last, **how)
        return output, add_prefix(following, half)
    fixed = {key: own.pop(key) for key in list(own) if key.startswith(FIXED)}
    _, seen, entries = own.pop(POSITION).shape if POSITION in own else (0, int(bool(own.keys() - {WAITING})), None)
    if WAITING in own:
        x = torch.cat([own.pop(WAITING).to(x), x], 2)
    usable = timing.usable(direction, x.shape[2], not seen, last)
    shape = (*x.shape[:2], usable, *x.shape[3:])
    call = model._call(direction, shape, options, x, cache=own, seen=seen, ends=last, fixed=fixed, **how)
    request, y, new = call.request, None, own
    if usable or request.output_frames:
        request = replace(request, given_shape=(*shape[:2], min(usable, x.shape[2]), *shape[3:]))
        y, kept = run(call._replace(request=request), x[:, :, :usable], own)
        new = dict(kept or {})
    y = _no_frames(request) if y is None else y
    if last:
        return y, {}
    if own and (new.keys() != own.keys() if entries is None else entries != len(own)):
        raise UsageError("The cache lacks entries or has foreign ones. Pass on what this model's last step gave.")
    if timing.delay(direction) and new:
        new[POSITION] = x.new_empty(0, seen + usable, len(new))
    if usable < x.shape[2]:
        new[WAITING] = x[:, :, usable:].clone(memory_format=torch.contiguous_format)
    if not seen and usable and not timing.can_continue(direction, usable):
        new[CLOSED] = x.new_empty(0)
    fixed = {name: value for name, value in call.conditions.items() if name.startswith(FIXED) and new}
    return y, add_prefix(new | fixed, half)


def _window_step(
    model: Network, direction: Direction, x: Tensor, own: Cache, options: Options, last: bool, **how: Any
) -> tuple[Tensor, Cache]:
    if own and (WINDOW not in own or tuple(options.window or ()) != own[WINDOW].shape[1:]):
        raise UsageError("Every step of a stream must be given the same window=.")
    x, tail = torch.cat([own[WAITING].to(x), x], 2) if own else x, own.get(TAIL)
    frames = model._timing().next_safe(x.shape[2]) if last and direction == "encode" and x.shape[2] else x.shape[2]
    call = model._call(direction, (*x.shape[:2], frames, *x.shape[3:]), options, x, **how)
    cuts, output = model._windows(direction, options.window), scan.Output(call.request, sys.maxsize, joins=False)
    spans = cuts.spans(frames, tail is None, last)
    for y, tail in windows.finished(call, cuts, x, spans, tail):  # noqa: B007, B020
        output.add(y)
    y = output.result(call, x) if spans else _no_frames(call.request)  # type: ignore[assignment]
    if last or not frames:
        return y, {} if last else own
    waiting = x[:, :, len(spans) * cuts.stride :].clone(memory_format=torch.contiguous_format)
    return y, {WAITING: waiting, WINDOW: x.new_empty(0, *options.window)} | ({} if tail is None else {TAIL: tail})


def _no_frames(request: Request) -> Tensor:
    dtype, device = request.options.output_dtype or request.dtype, request.options.output_device or request.device
    return torch.empty(request.output_shape(0), dtype=dtype, device=device)


def _check(model: Network, direction: Direction, x: Tensor, cache: Cache, options: Options) -> None:
    half = HALVES[direction][0]
    if not isinstance(cache, dict):
        raise UsageError(f"The cache must be a dict, not {type(cache).__name__}. Start a stream with {{}}.")
    if not cache:
        return
    if f"{half}.{CLOSED}" in cache:
        if not x.shape[2]:
            return
        raise ShapeError(
            "This model's result depends on its chunks, and this stream began with too few frames to go on. "
            f"Give the first step at least {model._timing().later(direction)}, usually one more."
        )
    name, scale = (WAITING, 1) if model.arch.usual_window else model._first_entry(direction)
    entry = cache.get(f"{half}.{name}")
    entry, scale = (cache.get(f"{half}.{WAITING}"), 1) if entry is None else (entry, scale)
    if entry is None or not all(key.startswith(f"{half}.") for key in cache):
        raise UsageError(f"This cache does not come from {direction}_step. Start a stream with {{}}.")
    rows = x.shape[3] if options.group is not None else entry.shape[3] * scale
    if (entry.shape[0], rows, entry.shape[4] * scale) != (x.shape[0], x.shape[3], x.shape[4]):
        raise ShapeError(
            f"The cache is of a stream with batch {entry.shape[0]} and size {rows}x{entry.shape[4] * scale}, "
            f"but this chunk has the shape {tuple(x.shape)}."
        )
