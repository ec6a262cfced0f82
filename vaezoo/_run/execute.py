"""One chunk: on whole tensors, in bands, compiled, or replayed from a tape; and one chunk's backward pass."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._bands.borders import Borders
from .._bands.graph import Graph, LazyMap, Tap, gather, rowwise
from .._bands.progress import Output
from .._bands.schedule import Schedule
from .._cache import Cache
from .._chunking import Chunk
from .._errors import UsageError
from .._kernels import select
from .._kernels.tensors import (
    autocast_dtype,
    empty_channels_last,
    is_eager,
    to_channels_last,
    without_autocast,
    write_at,
)
from .._ops import scope
from .._ops.blocks import recompute
from .._ops.carry import Reusable
from .._ops.ordinary import LayerError
from .._progress import Report
from .._shapes import Shape
from .model import Call
from .ranks import borders_of
from .request import Bands, Route

Write = Callable[[Tensor, int], None]
"""Takes a band of a chunk's output, and the number of its first row."""


class Mode(NamedTuple):
    """The thread's settings when a call was made, for its later work: the rest of a stream, or a backward pass."""

    device: torch.device
    inference: bool
    grad: bool
    autocast: torch.dtype | None
    backend: str | None

    @classmethod
    def current(cls, device: torch.device) -> "Mode":
        inference, grad = torch.is_inference_mode_enabled(), torch.is_grad_enabled()
        return cls(device, inference, grad, autocast_dtype(device), select.current_name())

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        with (
            torch.inference_mode(self.inference),
            torch.set_grad_enabled(self.grad),
            select.named(self.backend),
            self.casting(),
        ):
            yield

    def casting(self) -> Any:
        if autocast_dtype(self.device) == self.autocast:
            return contextlib.nullcontext()
        return torch.autocast(self.device.type, self.autocast, enabled=self.autocast is not None)

    def kept_for(self, pieces: Iterator[Tensor]) -> Iterator[Tensor]:
        """`pieces`, each computed in this mode, whatever the mode of whoever asks for it."""
        while True:
            with self.entered():
                piece = next(pieces, None)
            if piece is None:
                return
            yield piece
            del piece


@contextlib.contextmanager
def running(call: Call, route: Route, prepared: Any = None, trainables: Any = None) -> Iterator[None]:
    """The settings in which chunks run. The last two arguments are those of a `Scope`."""
    request = call.request
    with (
        torch.set_grad_enabled(route.records),
        select.pinned(request.device, request.selection),
        scope.entered(scope.Scope(route.checkpoints_blocks, prepared if route.keeps_weights else None, trainables)),
    ):
        try:
            yield
        except LayerError as error:
            paths = (path for path, module in call.layers.modules() if module is error.layer)
            raise UsageError(f"{next(paths, type(error.layer).__name__)} {error.problem}") from error.__cause__


def run_chunk(
    call: Call,
    route: Route,
    chunk: Chunk,
    x: Tensor,
    cache: Cache | None,
    owns_cache: bool,
    place: Callable[[Shape, torch.dtype], Write] | None = None,
    report: Report | None = None,
) -> tuple[Tensor | None, Cache | None]:
    """The chunk's output and the next cache. With `owns_cache`, the old entries may be freed and written over.

    Bands are written to `place(shape, dtype)` as they are done, and the output is then None.
    """
    request, keeps = call.request, call.request.returns_cache or not chunk.last
    if route.bands is not None and not route.records:
        recording = Recording(
            call, route.bands, chunk, x, cache if owns_cache and cache else dict(cache or {}), owns_cache
        )
        y = recording.result
        return None, recording.run(place(y.shape, y.dtype) if y and place else None, report)
    x, step = x.to(request.device, request.dtype), functools.partial(_step, call, route, chunk)
    # The last chunk's backward pass comes first, so dropping its activations would save nothing.
    if route.checkpoints_chunks and keeps:
        return recompute(step, x, cache=cache, offload=request.offload)
    if route.records or route.compiled or call.layers is None or not is_eager(x) or call.layers.survey.opaque:
        return step(x, cache)
    names, given = cache and tuple(cache), [x, *call.conditions.values(), *(cache or {}).values()]
    if owns_cache and cache:  # Writing each entry over its predecessor halves the cache's memory.
        cache.update({key: Reusable(entry, keeps) for key, entry in cache.items()})
    backend = request.selection.backend
    if not call.layers.survey.is_plain or backend.band_bytes is not None:
        return step(x, cache)
    autocast = autocast_dtype(request.device)
    layouts = tuple([(t.shape, t.stride(), t.dtype, t.device) for t in given])
    how = (
        backend,
        select.environment(request.device),
        request.settings,
        route.tiles,
        request.clamp,
        chunk.flush_lookahead,
        owns_cache,
        keeps,
        route.keeps_weights,
        *call.conditions,
    )
    key = how, cache is None, names or (), layouts
    try:
        return call.layers.survey.tapes.run(key, given + call.layers.tensors, lambda: step(x, cache))
    finally:
        if autocast is not None:  # A tape that raises may stop between switching autocast off and on again.
            torch.set_autocast_enabled(request.device.type, True)


def _step(call: Call, route: Route, chunk: Chunk, x: Tensor, cache: Cache | None) -> tuple[Any, Cache | None]:
    if route.compiled:  # A slice keeps the clip's strides, so a new clip length would recompile.
        x = x.clone(memory_format=torch.contiguous_format)
        for key, tensor in {"": x, **(cache or {})}.items():
            if key.endswith(call.request.timing.growing_entries):
                torch._dynamo.maybe_mark_dynamic(tensor, 2)
            else:
                torch._dynamo.mark_static(tensor, list(range(1, tensor.ndim - 2)))
    if route.bands is None:
        return call.step(x, cache, chunk, route.compiled, route.tiles)
    recording = Recording(call, route.bands, chunk._replace(last=cache is None), x, dict(cache or {}), False)
    y: Any = recording.result and torch.empty(recording.result.shape, dtype=recording.result.dtype, device=x.device)
    kept = recording.run(None if y is None else functools.partial(write_at, y))
    return y, None if cache is None else kept


def differentiate(
    call: Call,
    route: Route,
    chunk: Chunk,
    x: Tensor,
    cache: Cache | None,
    cache_grads: Cache,
    output_grad: Callable[[Tensor], Tensor | None],
    leaves: Sequence[Tensor],
    forward_mode: Any = contextlib.nullcontext,
) -> tuple[Sequence[Tensor | None], Cache]:
    """Run a chunk again with autograd, and go backward through it. Returns the gradients of `leaves` and `cache`.

    It empties `cache` and the next cache's `cache_grads`, so that each entry is freed as soon as its block is done.
    """
    anchor, found = torch.empty(0, requires_grad=True, device="cpu"), Cache()
    with running(call, route), forward_mode():
        entries = cache and {key: _Entry.apply(anchor, [cache.pop(key)], found, key) for key in list(cache)}
        y, following = run_chunk(call, route, chunk, call.request.take(x, chunk), entries, False)
        seeds = [(following[key], cache_grads.pop(key)) for key in list(cache_grads) if following and key in following]
        seeds += [] if y is None else [(y, output_grad(y.detach()))]
        roots = [_Seed.apply(tensor, [grad]) for tensor, grad in seeds if grad is not None and tensor.requires_grad]
    del entries, y, following, seeds
    if not roots:
        return [None] * len(leaves), found
    # A hook may use a tensor with a graph of its own, which every chunk goes through.
    shares_graph = bool(call.layers.survey.slow_layers)
    empties = [torch.empty_like(root) for root in roots]
    with without_autocast(call.request.device):
        return torch.autograd.grad(roots, [anchor, *leaves], empties, shares_graph, allow_unused=True)[1:], found


class _Entry(torch.autograd.Function):
    """Stands for a leaf, which autograd would keep alive to the end. Its gradient goes into `grads`."""

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, boxed: list[Tensor], grads: Cache, key: str) -> Tensor:
        ctx.grads, ctx.key = grads, key
        return boxed.pop().detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, ...]:  # type: ignore[override]
        # A slice would keep the gradient of the whole padded clip alive.
        ctx.grads[ctx.key] = grad.clone() if grad.nbytes < grad.untyped_storage().nbytes() else grad
        return None, None, None, None


class _Seed(torch.autograd.Function):
    """Hands a result its gradient, and keeps neither of the two."""

    @staticmethod
    def forward(ctx: Any, result: Tensor, boxed: list[Tensor]) -> Tensor:
        ctx.boxed = boxed
        return result.new_empty(0)

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor, None]:  # type: ignore[override]
        return ctx.boxed.pop(), None


class Recording:
    """The graph of one chunk, which can be run or counted once. It empties `cache`, so that entries can be freed early.

    With `dry_borders`, it is for counting the share of that rank.
    """

    def __init__(
        self,
        call: Call,
        bands: Bands,
        chunk: Chunk,
        x: Tensor,
        cache: Cache,
        owns_cache: bool,
        dry_borders: Borders | None = None,
    ) -> None:
        request, cache_wanted = call.request, call.request.returns_cache
        wrap, backend, dry = request.options.wrap, request.selection.backend, dry_borders is not None
        self._borders = borders = dry_borders or borders_of(request)
        self._band_bytes, self._contiguous_cache = bands.band_bytes, cache_wanted or not backend.channels_last
        self._graph = graph = Graph(request.device, backend, dry, bands.weight_limit)
        graph.wrap_rows, graph.wrap_columns = wrap in ("height", "both"), wrap in ("width", "both")
        graph.splits_hooked_layers = bands.splits_hooked_layers
        graph.splits_hooked_batch = bands.splits_hooked_batch

        keeps, share = cache_wanted or not chunk.last, len(borders.share(borders.latent_rows))
        old = {
            key: LazyMap(
                graph, (*e.shape[:-2], e.shape[-2] * borders.latent_rows // share, e.shape[-1]), e.dtype, tensor=e
            )
            for key, e in cache.items()
        }

        def enter(band: Tensor) -> Tensor:
            band = band.to(request.device, request.dtype)
            return to_channels_last(band) if backend.channels_last else band

        source = LazyMap(graph, tuple(x.shape), x.dtype, tensor=x)
        entered = rowwise(enter, source, shape=x.shape, dtype=request.dtype, copies=1)
        y, new = (call._replace(conditions={}) if dry else call).step(entered, old if keeps or old else None, chunk)
        self.result: LazyMap | None = y
        self._taps: dict[str, Tap] = new if keeps and new else {}
        # Each row of an entry is read before it is replaced.
        self._reused = {
            key: cache[key]
            for key, entry in self._taps.items()
            if owns_cache and key in old and (old[key].shape, old[key].dtype) == (entry.shape, entry.source.dtype)
        }
        self._disposable = [entry for key, entry in old.items() if owns_cache and key not in self._reused]
        cache.clear()

    def run(self, write: Write | None, report: Report | None = None) -> Cache:
        """Returns the next cache."""
        schedule, entries, gathered = self._schedule(write, math.inf)
        schedule.run(report)
        if gathered and write:
            write(schedule.values[gathered[0]], 0)
        return {key: entries[key] for key in self._taps}

    def count(self, limit: float) -> tuple[dict[str, Shape], int]:
        """The shapes of the next cache, and the peak."""
        resident = sum(entry.nbytes for entry in self._reused.values()) + self._graph.resident
        schedule = self._schedule(lambda band, row: None, limit - resident)[0]
        schedule.run()
        return {key: self._own_shape(entry) for key, entry in self._taps.items()}, schedule.peak + resident

    def _own_shape(self, entry: Tap) -> tuple[int, ...]:
        return *entry.shape[:-2], len(self._borders.share(entry.shape[-2])), entry.shape[-1]

    def _schedule(self, write: Write | None, limit: float) -> tuple[Schedule, Cache, list[Any]]:
        entries, outputs, y = dict(self._reused), [], self.result
        for key, tap in self._taps.items():
            size = math.prod(self._own_shape(tap)) * tap.source.dtype.itemsize * (key not in entries)
            lone_frame = tap.source.shape[2] == 1  # Its history is made up, in a copy.
            write_entry = functools.partial(self._write_entry, entries, key, tap)
            outputs.append(Output(tap.source, write_entry, size, 3 * lone_frame))
        gathered: list[Any] = [gather(y)] if y and self._borders.world > 1 else []
        outputs += [Output(y, write)] if y and write and not gathered else []
        disposable, self._disposable = self._disposable, []
        schedule = Schedule(
            self._graph, outputs, gathered, self._band_bytes, self._borders, disposable=disposable, limit=limit
        )  # type: ignore[arg-type]
        return schedule, entries, gathered

    def _write_entry(self, entries: Cache, key: str, tap: Tap, band: Tensor, row: int) -> None:
        if key not in entries:
            shape = self._own_shape(tap)
            entries[key] = (
                band.new_empty(shape) if self._contiguous_cache else empty_channels_last(shape, band.dtype, band.device)
            )
        write_at(entries[key], tap.select(band), row - self._borders.share(tap.shape[-2]).start)
