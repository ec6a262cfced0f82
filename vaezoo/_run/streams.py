"""One step of a stream whose cache the caller holds."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from .._cache import Cache, add_prefix, strip_prefix
from .._chunking import Direction
from .._errors import ShapeError, UsageError
from . import passes, windowed
from .network import HALVES, Network
from .request import Options, Request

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


def step(
    model: Network, direction: Direction, x: Tensor, cache: Cache, options: Options, last: bool, **how: Any
) -> tuple[Tensor, Cache]:
    """The caller's cache is keyed from the model, as `decoder.conv_in`. After the `last` step it is empty."""
    half, timing = HALVES[direction][0], model._timing()
    _check(model, direction, x, cache, options)
    own = strip_prefix(cache, half) or {}
    if options.window is not None or WINDOW in own:
        output, following = _window_step(model, direction, x, own, options, last, **how)
        return output, add_prefix(following, half)
    fixed = {key: own.pop(key) for key in list(own) if key.startswith(FIXED)}
    _, seen, entries = own.pop(POSITION).shape if POSITION in own else (0, int(bool(own.keys() - {WAITING})), None)
    if WAITING in own:
        x = torch.cat([own.pop(WAITING).to(x), x], 2)
    usable = timing.usable(direction, x.shape[2], not seen, last)
    shape = (*x.shape[:2], usable, *x.shape[3:])
    request = model._request(direction, shape, options, x, seen=seen, ends=last, fixed=fixed, **how)
    y, new = None, own
    if usable or request.output_frames:
        request = replace(request, given_shape=(*shape[:2], min(usable, x.shape[2]), *shape[3:]))
        y, kept = passes.run(request, x[:, :, :usable], own)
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
    fixed = {name: value for name, value in request.conditions.items() if name.startswith(FIXED) and new}
    return y, add_prefix(new | fixed, half)


def _window_step(
    model: Network, direction: Direction, x: Tensor, own: Cache, options: Options, last: bool, **how: Any
) -> tuple[Tensor, Cache]:
    if own and (WINDOW not in own or tuple(options.window or ()) != own[WINDOW].shape[1:]):
        raise UsageError("Every step of a stream must be given the same window=.")
    x, tail = torch.cat([own[WAITING].to(x), x], 2) if own else x, own.get(TAIL)
    frames = model._timing().next_safe(x.shape[2]) if last and direction == "encode" and x.shape[2] else x.shape[2]
    request = model._request(direction, (*x.shape[:2], frames, *x.shape[3:]), options, x, **how)
    assert request.windows is not None
    spans, parts = request.windows.spans(frames, tail is None, last), []
    for y, tail in windowed.finished(request, x, spans, tail):  # noqa: B007, B020
        parts.append(y.to(options.output_device or y.device))
    y = torch.cat(parts, 2) if parts else _no_frames(request)
    if last or not frames:
        return y, {} if last else own
    waiting = x[:, :, len(spans) * request.windows.stride :].clone(memory_format=torch.contiguous_format)
    return y, {WAITING: waiting, WINDOW: x.new_empty(0, *options.window)} | ({} if tail is None else {TAIL: tail})


def _no_frames(request: Request) -> Tensor:
    shape = (request.shape[0], request.output_channels, 0, *request.output_sides)
    return torch.empty(shape, dtype=request.dtype, device=request.options.output_device or request.device)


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
