"""Chooses the fastest way to cut a pass into bands that fits a budget."""

import contextlib
import math
import weakref
from collections.abc import Callable, Hashable, Iterator
from typing import Any, TypeVar

import torch
from torch import nn

from .._bands.schedule import OverLimit
from .._cache import Cache
from .._kernels.select import environment
from .._ops import packing
from . import banded
from .banded import Bands
from .counting import shapes_of
from .ranks import borders_of
from .request import Request

T = TypeVar("T")

LARGE_BAND = 1 << 27
"""Elements. Bands grow to at most 4 times this, and stacked frames to 12, so no tensor reaches 2³¹."""
USUAL_FLOOR, SMALL_BAND = 2 << 20, 128 << 10
"""Bytes. Below the first, the scheduler costs as much time as the layers, so only a budget goes there."""
MAX_SPAN = 5
REMEMBERED = 64
"""Counts that are kept for each half of a model."""

_counts = weakref.WeakKeyDictionary[nn.Module, dict[Hashable, Any]]()


def remembered(request: Request, cache: Cache | None, question: Hashable, count: Callable[[], T]) -> T:
    """`count()`, or what it gave the last time that the same model was asked the same about the same shapes."""
    borders = borders_of(request)
    key = (
        question,
        (
            request.given_shape,
            request.shape,
            request.starts,
            request.ends,
            request.timing,
            request.dtype,
            request.device,
        ),
        (request.options.wrap, borders.rank, borders.world, cache is not None, tuple(shapes_of(cache).items())),
        (request.selection.backend, torch.is_grad_enabled(), environment(request.device)),
        (request.survey.signature(), tuple(packing.packs(module) for module in request.survey.modules.values())),
    )
    known = _counts.setdefault(next(iter(request.modules.values())), {})
    if (found := known.get(key)) is None:
        if len(known) >= REMEMBERED:
            known.clear()
        found = known[key] = count()
    return found


def fastest(request: Request, cache: Cache | None, streaming: bool) -> Bands:
    """`streaming` asks for whole batches, in the shortest chunks."""
    return next(_candidates(request, cache, streaming))


def within(request: Request, cache: Cache | None, streaming: bool, budget: int) -> tuple[Bands, int]:
    """The fastest bands within the budget, and their peak; failing that, the leanest."""

    def search() -> tuple[Bands, int]:
        candidates = list(dict.fromkeys(_candidates(request, cache, streaming)))
        if request.survey.slow_layers:
            candidates += [bands._replace(splits_hooked_layers=True) for bands in candidates]
        leanest: tuple[Bands, int] | None = None
        for bands in candidates:
            # A count stops as soon as it can be neither within the budget nor the leanest.
            with contextlib.suppress(OverLimit):
                found = bands, banded.peak(request, bands, cache, max(budget, leanest[1] - 1 if leanest else 0))
                if found[1] <= budget:
                    return found
                leanest = found
            leanest = leanest or (candidates[-1], banded.peak(request, candidates[-1], cache))
        assert leanest is not None
        return leanest

    return remembered(request, cache, ("within", streaming, budget), search)


def _candidates(request: Request, cache: Cache | None, streaming: bool) -> Iterator[Bands]:
    """From fast to lean."""
    cached = None if torch.is_grad_enabled() else request.selection.backend.band_bytes
    band = cached or LARGE_BAND * request.dtype.itemsize
    spans = [1]
    if request.timing.free and not streaming:
        spans.insert(0, max(request.timing.span, _span(request, cached) if cached else 1))
        if cache is None:  # A clip in one chunk needs no cache, only a few rows of every frame.
            spans.append(request.shape[2])
    widest = request.widest(request.chunks(spans[0])) * request.dtype.itemsize
    together = streaming or cache is not None or request.survey.mixes_samples
    samples = request.shape[0] if together else max(1, min(request.shape[0], (16 if cached else 1) * band // widest))
    # Speed must not cost more memory than the whole route would take.
    band = min(band, max(samples * widest // 8, USUAL_FLOOR)) if cached else band
    # oneDNN would copy the largest weight anyway.
    weight_limit = max(samples * widest, request.largest_weight * request.dtype.itemsize)
    while True:
        for span in spans:
            yield Bands(samples, span, band, weight_limit)
        if not band:
            return
        samples = samples if together else 1
        band = min(band, widest) // (2 if band >= 2 * USUAL_FLOOR else 4) if band > SMALL_BAND else 0
        weight_limit = min(weight_limit, 64 * band)


def _span(request: Request, band_bytes: int) -> int:
    """Each chunk prepares its weights and reads its history anew, so wide models gain from many frames in one."""
    if request.most_channels < 256:
        return 1
    row_bytes = request.timing.factor * request.latent_sides[1] * request.factor * request.values_per_pixel * 4
    by_weights = 4 * request.most_channels // math.prod(request.latent_sides)
    return min(MAX_SPAN, max(1, int(band_bytes // (2 * row_bytes)), by_weights))
