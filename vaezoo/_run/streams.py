"""One step of a stream whose cache the caller holds."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from .._cache import Cache, add_prefix, strip_prefix
from .._chunking import Direction
from .._errors import ShapeError, UsageError
from . import passes
from .network import HALVES, Network
from .request import Options

WAITING = "waiting"
"""The cache entry of frames that do not fill a chunk yet."""
CLOSED = "closed"
"""An empty cache entry: the stream began with too few frames to go on."""
POSITION = "position"
"""An empty entry of a model that looks ahead. Its shape is (0, frames taken so far, other entries)."""
FIXED = "fixed."
"""Begins the name of a condition that is drawn once, and that stays the same for the whole stream."""


def step(
    model: Network, direction: Direction, x: Tensor, cache: Cache, options: Options, last: bool, **how: Any
) -> tuple[Tensor, Cache]:
    """The caller's cache is keyed from the model, as `decoder.conv_in`. After the `last` step it is empty."""
    half, timing = HALVES[direction][0], model._timing()
    _check(model, direction, x, cache, options)
    own = strip_prefix(cache, half) or {}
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
    if y is None:
        y = x.new_empty(
            model._output_shape(request), dtype=request.dtype, device=options.output_device or request.device
        )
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
    name, scale = model._first_entry(direction)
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
