"""The banded route: each chunk is recorded as a graph and run a few rows at a time."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from .._cache import Cache
from .._rows.borders import Borders
from .._rows.graph import Graph, Rows, Summary, Tap, gather, laid_out, rowwise
from .._rows.schedule import Output, Schedule
from .job import Canvas, Chunk, Job

MARGIN, SMALL_TENSORS = 1.03, 16 << 10
"""For what the count leaves out: scales per channel, index tables, and the odd bytes of each allocation."""


class Plan(NamedTuple):
    """How finely a pass is cut. Every plan gives the same values."""

    samples: int
    span: int
    """Latent frames per chunk, where the model leaves that free."""
    band: int
    """Bytes."""
    weight_limit: float


def borders_of(job: Job) -> Borders:
    group, units, wrap = job.options.group, job.latent_sides[0], job.options.wrap in ("height", "both")
    # With fewer latent rows than devices there is nothing to share out, and each computes the whole.
    if group is None or dist.get_world_size(group) > units:
        return Borders(units, wrap)
    return Borders(units, wrap, group, dist.get_rank(group), dist.get_world_size(group))


def run(job: Job, plan: Plan, x: Tensor, cache: Cache | None) -> tuple[Tensor, Cache | None]:
    canvas = Canvas(job.output_shape, job.options.output_device or job.device).reserve(job.dtype)
    chunks, borders, kept = job.chunks(not cache, plan.span), borders_of(job), None
    for sample in range(0, len(x), plan.samples):
        kept = dict(cache or {})
        for chunk in chunks:
            write = functools.partial(_write, canvas, sample, chunk.output_start)
            part = job.take(x[sample : sample + plan.samples], chunk)
            kept = _run_chunk(job, plan, borders, chunk, part, kept, cache is not None, write)[0]
    return canvas.result(), None if cache is None else kept


def stream(job: Job, plan: Plan, x: Tensor) -> Iterator[Tensor]:
    """Each chunk's output as soon as it is done. Records no gradient."""
    borders, cache = borders_of(job), dict[str, Any]()
    for chunk in job.chunks(True, plan.span):
        shape = list(job.output_shape)
        if x.ndim == 5:
            shape[2] = max(0, min(chunk.output_frames, shape[2] - chunk.output_start))
        with torch.no_grad():
            canvas = Canvas(shape, job.options.output_device or job.device).reserve(job.dtype)
            write = functools.partial(_write, canvas, 0, 0)
            cache = _run_chunk(job, plan, borders, chunk, job.take(x, chunk), cache, False, write)[0]
        yield canvas.result()


def peak(job: Job, plan: Plan, given: tuple[int, ...], cache: Cache | None, limit: float = math.inf) -> int:
    """The most bytes that `run` holds on any rank, for an input shaped `given`. Raises `OverLimit` past `limit`."""
    limit = (limit - SMALL_TENSORS) / MARGIN
    x = torch.empty(min(plan.samples, given[0]), *given[1:], dtype=job.dtype, device="meta")
    chunks, own = job.chunks(not cache, plan.span), borders_of(job)
    # The chunks between the second and the last all cost what the second does.
    chunks = chunks if len(chunks) <= 3 else [*chunks[:2], chunks[-1]]
    ranks = [Borders(own.units, own.wrap, None, rank, own.world) for rank in range(own.world)]
    kinds = {(len(b.share(b.units)), b.rank == 0, b.rank == b.world - 1): b for b in ranks}
    most = 0
    for borders in kinds.values():
        kept = {key: _share_of(value, own, borders) for key, value in (cache or {}).items()}
        for chunk in chunks:
            shape = (len(x), *job.shape[1:-2], *job.shape[-2:])
            shape = (*shape[:2], chunk.frames, *shape[3:]) if x.ndim == 5 else shape
            padding = 2 * math.prod(shape) * job.dtype.itemsize if given != job.shape else 0
            part = x.new_empty(shape)
            kept, size = _run_chunk(job, plan, borders, chunk, part, kept, cache is not None, None, limit - padding)
            most = max(most, size + padding)
    return int(most * MARGIN) + SMALL_TENSORS


def _share_of(entry: Tensor, own: Borders, other: Borders) -> Tensor:
    rows = entry.shape[-2] * len(other.share(own.units)) // len(own.share(own.units))
    return torch.empty(*entry.shape[:-2], rows, entry.shape[-1], device="meta")


def _write(canvas: Canvas, sample: int, frame: int, band: Tensor, row: int) -> None:
    canvas.write(band, sample, frame, row)


def _write_entry(canvas: Canvas, entry: Tap, first_row: int, band: Tensor, row: int) -> None:
    canvas.write(entry.fn(band), row=row - first_row)


def _run_chunk(
    job: Job,
    plan: Plan,
    borders: Borders,
    chunk: Chunk,
    x: Tensor,
    cache: Cache,
    wanted: bool,
    write: Callable[[Tensor, int], None] | None,
    limit: float = math.inf,
) -> tuple[Cache, int]:
    """Run a chunk, or with no `write` only count its bytes. Empties `cache`; returns the next one and the peak."""
    graph = Graph(job.device, job.dtype, plan.weight_limit, job.options.wrap in ("width", "both"))
    keep = wanted or not chunk.last
    # After the first chunk the tensors are this loop's own, and each row is read before it is replaced.
    private = chunk.start > 0 and not torch.is_grad_enabled()
    share = len(borders.share(borders.units))
    old = {
        key: Rows(graph, (*entry.shape[:-2], entry.shape[-2] * borders.units // share, entry.shape[-1]), tensor=entry)
        for key, entry in cache.items()
    }
    reused = dict(cache) if private and keep else {}
    cache.clear()
    source = Rows(graph, tuple(x.shape), tensor=x)
    entered = rowwise(lambda band: laid_out(band.to(job.device, job.dtype)), source, shape=x.shape, copies=1)
    y, new = job.step(entered, cache=old if keep or old else None)

    outputs, canvases, resident = [], {}, 0
    for key, entry in new.items() if keep and new else ():
        rows = borders.share(entry.shape[-2])
        shape = (*entry.shape[:-2], len(rows), entry.shape[-1])
        size = math.prod(shape) * job.dtype.itemsize
        canvases[key] = Canvas(shape, job.device, tensor=reused.get(key), like=not wanted)
        resident += size * (key in reused)
        save = functools.partial(_write_entry, canvases[key], entry, rows.start)
        outputs.append(Output(entry.source, save, size * (key not in reused), 3 * (entry.source.shape[2] == 1)))
    gathered: list[Any] = [gather(y)] if borders.world > 1 else []
    if not gathered:
        outputs.append(Output(y, write or (lambda band, row: None)))
    owned = list(old.values()) if private and not keep else []
    schedule = Schedule(
        graph, outputs, gathered, plan.band, borders, owned=owned, dry=not write, limit=limit - resident
    )
    schedule.run()
    if not write:
        return {key: torch.empty(c.shape, device="meta") for key, c in canvases.items()}, schedule.peak + resident
    for summary in gathered:
        assert isinstance(summary, Summary)
        write(schedule.values[summary], 0)
    return {key: canvas.result() for key, canvas in canvases.items()}, schedule.peak + resident
