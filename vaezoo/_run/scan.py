"""The one loop over samples and chunks. Every call reads from it, and it alone crops, buffers and reports progress."""

import contextlib
import functools
import warnings
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from .. import _progress
from .._cache import Cache
from .._errors import PrecisionError, UsageError
from .._kernels import devices
from .._kernels.select import select
from .._kernels.tensors import is_eager, is_traced, may_overwrite, to_bytes, write_at
from .._shapes import Shape
from . import attempts, execute, plan, ranks
from .backward import Sweep, Unchanged
from .execute import Mode
from .layers import layers_of
from .model import HALVES, Call
from .request import Request, Route

Result = tuple[Any, Cache | None]
"""The output, or None if it has no frames, and the next cache if the stream goes on."""
_NOT_COMPILED = "vaezoo does not compile calls with max_memory, wrap or group. Drop those or fullgraph=True."


def run(call: Call, x: Tensor, cache: Cache | None = None) -> Result:
    """The pass over `x`. With a `cache` it continues a stream."""
    options = call.request.options
    if call.layers is None and not (options.max_memory is None and options.wrap is None and options.group is None):
        torch._dynamo.graph_break(msg=_NOT_COMPILED)  # With fullgraph=True, this is the error that the user reads.
        return torch.compiler.disable(_untraced)(call, x, cache)
    route = plan.choose(call)
    if call.layers is None:  # A tracer only records the pass.
        return next(scan(call, route, x, cache))
    return attempts.run(call, route, lambda call, route: next(scan(call, route, x, cache)))


def stream(call: Call, x: Tensor) -> Iterator[Tensor]:
    """Each chunk's output as soon as it is done, in the mode of this call. Errors in the options are raised at once."""

    def pieces(call: Call, route: Route) -> Iterator[Tensor]:
        return (y for y, _ in scan(call, route, x, None) if y is not None and y.numel())

    return Mode.current(call.request.device).kept_for(attempts.stream(call, plan.choose(call), pieces))


def scan(call: Call, route: Route, x: Tensor, cache: Cache | None, sweep: Sweep | None = None) -> Iterator[Result]:
    """One result for the call, or for a stream one for each chunk. A stream that comes in steps brings its `sweep`."""
    request, given, chunks = call.request, cache, call.request.chunks(route.span)
    if cache is None and x.ndim == 5 and call.layers is not None and route.bands is None and not request.streams:
        chunks = ranks.in_lockstep(call, chunks)
    if cache is None and (len(chunks) > 1 or (route.compiled and x.ndim == 5 and request.shape[2] > 1)):
        given = {}
    if route.sweeps and request.options.group is not None and cache is not None:
        raise UsageError("A step that is split over a group records no gradient. Call it under torch.no_grad().")
    own_sweep = Sweep(call, route, cache) if route.sweeps and sweep is None else None
    sweep = sweep or own_sweep
    prepared: dict[Any, Any] = {}
    starts = [0] if route.samples is None else list(range(0, request.shape[0], route.samples))
    output = Output(request, request.output_frames, joins=len(starts) * len(chunks) > 1 and not request.streams)
    try:
        for group, first in enumerate(starts):
            some, rows = call, x
            if route.samples is not None:
                some, rows = call.of_samples(first, route.samples), x[first : first + route.samples]
            cache = given
            output.begin(first)
            for i, chunk in enumerate(chunks):
                if request.streams and i and call.layers is not None:  # The caller may have changed the model since.
                    some = some._replace(layers=layers_of(call.layers.roots))
                if (report := _progress.part(group * len(chunks) + i, len(starts) * len(chunks))) is not None:
                    report(0)
                is_snapshot = sweep is not None and sweep.before(some, chunk, rows, cache)
                trainables = None if sweep is None else sweep.trainables
                with (
                    contextlib.nullcontext()
                    if call.layers is None
                    else execute.running(some, route, prepared, trainables)
                ):
                    owns_cache = i > 0 and not is_snapshot
                    y, cache = execute.run_chunk(
                        some, route, chunk, some.request.take(rows, chunk), cache, owns_cache, output.place, report
                    )
                    output.add(y)
                    del y
                if report is not None:
                    report(1)
                if request.streams:
                    y = output.result(call, x)
                    output = Output(
                        request, output.frames - (y.shape[2] if y is not None and y.ndim == 5 else 0), joins=False
                    )
                    yield (y if sweep is None else sweep.attach(call, x, {}, y, {})[0]), cache
                    del y
        if request.streams:
            return
        prepared.clear()
        kept: Any = cache if request.returns_cache else None
        for key in kept or ():  # One at a time, so that the cache is never there twice.
            kept[key] = kept[key].contiguous()
        y = output.result(call, x)
        if sweep is not None:
            y, attached = sweep.attach(call, x, given or {}, y, kept or {})
            kept = kept and attached
        elif route.checkpoints_blocks and not request.checkpointing and y is not None and y.requires_grad:
            y.register_hook(Unchanged(call))
        del output, cache
        yield y, kept
    finally:
        if own_sweep is not None:
            own_sweep.close()


class Output:
    """Puts the pieces of a result together: cropped to `frames` and the caller's size, in the caller's dtype and place.

    If it `joins` several, it writes them into one buffer, unless autograd or a tracer has to follow them.
    """

    def __init__(self, request: Request, frames: int, joins: bool) -> None:
        self._request, self.frames, self._joins = request, frames, joins
        self._buffer: Any = None
        self._parts: list[list[Tensor]] = [[]]
        self._extremes: list[Tensor] = []
        self._sample = self._frame = 0

    def begin(self, sample: int) -> None:
        """The chunks of the samples from this one on follow."""
        self._sample, self._frame = sample, 0
        if self._parts[-1]:
            self._parts.append([])

    def place(self, shape: Shape, dtype: torch.dtype) -> execute.Write:
        """For the bands of the next chunk. The buffer comes before the work, so one too large fails at once."""
        request, options, frame = self._request, self._request.options, self._frame
        if self._buffer is None:
            frames = [self.frames if self._joins else min(self.frames, shape[2])] if len(shape) == 5 else []
            sizes = (request.shape[0], shape[1], *frames, *(request.size or shape)[-2:])
            self._buffer = torch.empty(
                sizes, dtype=options.output_dtype or dtype, device=options.output_device or request.device
            )
        self._frame += shape[2] if len(shape) == 5 else 0
        return functools.partial(self._write, self._sample, frame)

    def add(self, y: Tensor | None) -> None:
        """The next chunk's whole output."""
        if y is not None and self._joins and may_overwrite(y):
            self.place(y.shape, y.dtype)(y, 0)
        elif y is not None:
            self._parts[-1].append(self._converted(y).to(self._request.options.output_device or y.device))

    def result(self, call: Call, x: Tensor) -> Tensor | None:
        y, size = self._buffer, self._request.size
        if y is None and self._parts[0]:
            groups = [parts[0] if len(parts) == 1 else torch.cat(parts, 2) for parts in self._parts]
            y = groups[0] if len(groups) == 1 else torch.cat(groups)
            y = y[:, :, : self.frames] if y.ndim == 5 and y.shape[2] > self.frames else y
            y = (y[..., : size[-2], : size[-1]] if size else y).contiguous()
        if y is not None and (y.dtype == torch.float16 or self._extremes):
            _check_finite(call, x, torch.stack(self._extremes) if self._extremes else y)
        return y

    def _write(self, sample: int, frame: int, band: Tensor, row: int) -> None:
        write_at(self._buffer, self._converted(band), row, sample, frame)

    def _converted(self, y: Tensor) -> Tensor:
        if (dtype := self._request.options.output_dtype) is None:
            return y
        if y.dtype == torch.float16 and y.numel():  # An overflow would no longer show in bytes.
            self._extremes += torch.aminmax(y.detach())
        return to_bytes(y) if dtype == torch.uint8 else y.to(dtype)


def _untraced(call: Call, x: Tensor, cache: Cache | None) -> Result:
    if torch.jit.is_tracing():
        raise UsageError("A call with max_memory, wrap or group cannot be traced or exported.")
    request, model = call.request, call.model
    layers = layers_of(
        {name: part for name in HALVES[request.direction] if (part := getattr(model, name, None)) is not None}
    )
    return run(
        Call(model, replace(request, selection=select(request.device, request.dtype)), call.conditions, layers),
        x,
        cache,
    )


def _check_finite(call: Call, x: Tensor, y: Tensor) -> None:
    """float16 ends at 65504, which trained models exceed. The result would be a black picture."""
    if is_traced() or y.is_meta or not y.numel() or not is_eager(y) or devices.is_capturing(call.request.device):
        return
    if _is_finite(y) or (x.numel() and not _is_finite(x)):
        return
    message = f"The activations overflowed float16 in {call.request.direction}. Run the model in bfloat16 or float32."
    if not (call.request.gradients == "needed" and next(iter(call.layers.roots.values())).training):
        raise PrecisionError(message)
    warnings.warn(message, RuntimeWarning, stacklevel=2)  # In training a gradient scaler skips the step.


def _is_finite(x: Tensor) -> bool:
    return bool(torch.stack(torch.aminmax(x.detach())).isfinite().all())
