"""Runs a request by the route that `choose_route` gives."""

import contextlib
import functools
import itertools
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from .._cache import Cache
from .._errors import PrecisionError, UsageError
from .._kernels.devices import is_capturing
from .._kernels.select import select
from .._kernels.tensors import is_eager, is_traced, needs_grad
from .._ops.calling import NeedsGradients, suspended_autograd
from .._ops.ordinary import LayerError
from . import banded, whole
from .deferred import with_deferred_gradient
from .mode import Mode
from .output import OutputBuffer
from .request import Request
from .route import Route, choose_route

Result = tuple[Any, Cache | None]
"""The output, or None if a step gives no frames, and the next cache if the stream goes on."""


def run(request: Request, x: Tensor, cache: Cache | None = None) -> Result:
    """The pass over `x`. With a `cache` it continues a stream."""
    if is_traced():
        options = request.options
        if options.max_memory is None and options.wrap is None and options.group is None:
            return whole.run(request, x, cache)
        torch._dynamo.graph_break(msg=_NOT_COMPILED)  # With fullgraph=True, this is the error that the user reads.
        return torch.compiler.disable(_untraced)(request, x, cache)
    recording = needs_autograd(request, x, *(cache or {}).values())
    with _naming_layers(request):
        try:
            with _autograd(recording):
                y, new = _follow(request, choose_route(request, cache, eager=is_eager(x)), x, cache)
        except NeedsGradients:
            if request.options.max_memory is not None or request.options.group is not None:
                raise _no_gradient_for_hooks() from None
            y, new = _follow(request, choose_route(request, cache, eager=is_eager(x)), x, cache)
    _check_finite(request, x, y)
    return y, new


def stream(request: Request, x: Tensor) -> Iterator[Tensor]:
    """The pass over `x`, chunk by chunk, in the mode of this call. Errors in the options are raised at once."""
    mode, recording = Mode.current(request.device), needs_autograd(request, x)
    lean = request.options.max_memory is not None or request.options.group is not None
    # A stream cannot start again, so it records wherever a hook might ask for that.
    recording |= torch.is_grad_enabled() and not lean and bool(request.survey.slow_layers)
    with _naming_layers(request), torch.set_grad_enabled(recording):
        route = choose_route(request, None, eager=is_eager(x), streaming=True)
        pieces = _pieces(request, route, x)

    def checked() -> Iterator[Tensor]:
        while True:
            with _naming_layers(request), _autograd(recording):
                try:
                    y = next(pieces, None)
                except NeedsGradients:
                    raise _no_gradient_for_hooks() from None
            if y is None:
                return
            _check_finite(request, x, y)
            yield from [y] if y.numel() else ()

    return mode.kept_for(checked())


def needs_autograd(request: Request, *inputs: Tensor) -> bool:
    if not torch.is_grad_enabled():
        return False
    weights = (p for module in request.modules.values() for p in module.parameters())
    return needs_grad(*inputs, *request.conditions.values()) or any(p.requires_grad for p in weights)


def _follow(request: Request, route: Route, x: Tensor, cache: Cache | None) -> Result:
    if route.defers_gradients:
        return _deferred(request, route, x, cache)
    if route.bands is None:
        return _by_samples(request, route.samples, x) if route.samples else whole.run(request, x, cache)
    if torch.is_grad_enabled():
        return whole.run(_with_banded_step(request, route), x, cache)
    return banded.run(request, route.bands, x, cache)


def _by_samples(request: Request, count: int, x: Tensor) -> Result:
    starts = range(0, len(x), count)
    results = (whole.run(request.of_samples(i, i + count), x[i : i + count], None)[0] for i in starts)
    if torch.is_grad_enabled():
        return torch.cat(list(results)), None
    buffer: Any = None
    for start, y in zip(starts, results):
        buffer = buffer or OutputBuffer(y.new_empty(len(x), *y.shape[1:]))
        buffer.write(y, sample=start)
        del y
    return buffer.tensor, None


def _with_banded_step(request: Request, route: Route) -> Request:
    """For autograd, the whole route's loop runs around banded chunks, since it can checkpoint each of them."""
    mode, bands = Mode.current(request.device), route.bands
    assert bands is not None

    def step(x: Tensor, cache: Cache | None, drained: int | None = None, **_: Any) -> Result:
        with mode._replace(grad=torch.is_grad_enabled()).entered():
            return banded.run_chunk(request, bands, x, cache, drained)

    return replace(request, step=step, compiled_step=None)


def _unbounded(request: Request) -> Request:
    return replace(request, options=request.options._replace(max_memory=None, group=None))


def _deferred(request: Request, route: Route, x: Tensor, cache: Cache | None) -> Result:
    if request.options.group is not None and cache is not None:
        raise UsageError("A step that is split over a group records no gradient. Call it under torch.no_grad().")
    old, names, new, silent = list(cache or ()), list(request.conditions), list[str](), False

    def flat(follow: Any, request: Request, x: Tensor, *rest: Tensor) -> Sequence[Tensor]:
        nonlocal silent
        request = replace(request, conditions=dict(zip(names, rest)))
        y, kept = follow(request, x=x, cache=None if cache is None else dict(zip(old, rest[len(names) :])))
        new[:], silent = new or list(kept or ()), y is None
        return [x.new_empty(0) if y is None else y, *(kept[key] for key in new)]

    lean = functools.partial(flat, functools.partial(_follow, route=route._replace(defers_gradients=False)), request)
    inputs = [x, *request.conditions.values(), *(cache or {}).values()]
    y, *entries = with_deferred_gradient(request, lean, functools.partial(flat, run, _unbounded(request)), inputs)
    return None if silent else y, None if cache is None or request.ends else dict(zip(new, entries))


def _pieces(request: Request, route: Route, x: Tensor) -> Iterator[Tensor]:
    if route.defers_gradients:
        return _deferred_pieces(request, route, x)
    if route.bands is not None and not torch.is_grad_enabled():
        return banded.stream(request, route.bands, x)
    return whole.stream(request if route.bands is None else _with_banded_step(request, route), x)


def _deferred_pieces(request: Request, route: Route, x: Tensor) -> Iterator[Tensor]:
    """The backward pass of a piece runs the stream again up to that piece."""
    assert route.bands is not None
    pieces, names = banded.stream(request, route.bands, x), list(request.conditions)

    def rerun(index: int, x: Tensor, *conditions: Tensor) -> Sequence[Tensor]:
        again = replace(_unbounded(request), conditions=dict(zip(names, conditions)))
        return [next(itertools.islice(_pieces(again, choose_route(again, None, streaming=True), x), index, None))]

    for index in itertools.count():
        with torch.no_grad():
            piece = next(pieces, None)
        if piece is None:
            return
        inputs = [x, *request.conditions.values()]
        yield with_deferred_gradient(request, lambda *_, y=piece: [y], functools.partial(rerun, index), inputs)[0]


_NOT_COMPILED = "vaezoo does not compile calls with max_memory, wrap or group. Drop those or fullgraph=True."


def _untraced(request: Request, x: Tensor, cache: Cache | None) -> Result:
    if torch.jit.is_tracing():
        raise UsageError("A call with max_memory, wrap or group cannot be traced or exported.")
    return run(replace(request, selection=select(request.device, request.dtype)), x, cache)


@contextlib.contextmanager
def _autograd(recording: bool) -> Iterator[None]:
    """With nothing to record, autograd is switched off, which allows bands and work in place."""
    token = suspended_autograd.set(torch.is_grad_enabled() and not recording)
    try:
        with torch.set_grad_enabled(recording):
            yield
    finally:
        suspended_autograd.reset(token)


@contextlib.contextmanager
def _naming_layers(request: Request) -> Iterator[None]:
    try:
        yield
    except LayerError as error:
        paths = (path for path, module in request.survey.modules.items() if module is error.layer)
        raise UsageError(f"{next(paths, type(error.layer).__name__)} {error.problem}") from error.__cause__


def _no_gradient_for_hooks() -> UsageError:
    return UsageError(
        "A hook or a layer uses a tensor that needs gradients, and a call with max_memory or group cannot give it any. "
        "Call it under torch.no_grad(), or without those options."
    )


def _check_finite(request: Request, x: Tensor, y: Tensor | None) -> None:
    """float16 ends at 65504, which trained models exceed. The result would be a black picture."""
    if y is None or y.dtype != torch.float16 or y.is_meta or not y.numel() or not is_eager(y):
        return
    if is_capturing(request.device) or _is_finite(y) or (x.numel() and not _is_finite(x)):
        return
    message = f"The activations overflowed float16 in {request.direction}. Run the model in bfloat16 or float32."
    if not (y.requires_grad and next(iter(request.modules.values())).training):
        raise PrecisionError(message)
    warnings.warn(message, RuntimeWarning, stacklevel=2)  # In training a gradient scaler skips the step.


def _is_finite(x: Tensor) -> bool:
    return bool(torch.stack(torch.aminmax(x.detach())).isfinite().all())
