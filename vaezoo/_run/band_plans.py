"""The plans that cut a chunk into bands of rows, from fast to lean, and the choice among them."""

import math
from collections.abc import Iterator

from . import band_search, limits, parked_plans
from .call import Call
from .request import Bands, Plan, Request

NEARLY_LEANEST = 1.05
"""If nothing fits in the free memory, this much more than the leanest bands is spent, on far fewer launches."""
LARGE_BAND = 1 << 27
"""Elements. Bands grow to at most 4 times this, and stacked frames to 12, so no tensor reaches 2³¹."""
USUAL_FLOOR = 2 << 20
"""Bytes. With thinner bands, the scheduler costs as much time as the layers, so only a budget goes there."""
SMALL_BAND = 128 << 10
"""Bytes. The only thinner bands are single rows."""
SAMPLE_BANDS = 16
"""On a CPU, as many samples are taken at a time as have their widest activation in this many bands."""
MAX_SPAN = 5


def fastest_within(call: Call, room: float, like: Plan | None, reason: str) -> Plan:
    """As `forward_plans.fastest_within`, for a pass in bands."""
    request = call.request
    budget = request.options.max_memory
    plans = _candidates(call, reason, like, cuts_freely=False)
    if limits.surely_fits(request, plans[0], room):
        return plans[0]
    if budget is not None and call.survey.slow_layers:  # Without a budget, a hook always sees its whole input.
        plans += _for_hooks_that_only_watch(call, plans, reason, like)
    if (plan := band_search.first_that_fits(call, plans, room)) is not None:
        return plan
    # The chunks of a backward pass need their cache on the device.
    parked = parked_plans.candidates(call, plans) if like is None else []
    if (plan := band_search.first_that_fits(call, parked, room)) is not None:
        return parked_plans.moving_least(call, plan, room)
    least = band_search.least_peak(call, plans)
    least_parked = band_search.least_peak(call, parked) if parked else least
    if budget is not None and like is None:
        raise limits.too_small(budget, min(least, least_parked), request)
    if least_parked < limits.HEADROOM * least:
        plans, least = parked, least_parked
    slack = NEARLY_LEANEST if budget is None else 1
    plan = band_search.first_that_fits(call, plans, slack * least)
    assert plan is not None
    return plan


def for_autograd(request: Request, recorded: Plan) -> Bands:
    """The bands in which the plan `recorded` can run: as large as 32-bit indices allow."""
    samples = recorded.samples or request.batch
    sample_bytes = request.widest(request.chunks(recorded.span)) * request.dtype.itemsize
    return Bands(LARGE_BAND * request.dtype.itemsize, _weight_limit(request, samples * sample_bytes))


def _for_hooks_that_only_watch(call: Call, plans: list[Plan], reason: str, like: Plan | None) -> list[Plan]:
    """Leaner plans, in which a hook sees one band, and then also other chunks or one sample. Each call is checked."""
    leaner = [plan.with_bands(splits_hooked_layers=True) for plan in plans]
    if like is None and call.survey.may_cut_if_hooks_only_watch:
        for plan in _candidates(call, reason, like, cuts_freely=True):
            if plan not in plans:
                leaner.append(plan.with_bands(splits_hooked_layers=True, cuts_hooked_layers_input=True))
    return leaner


def _candidates(call: Call, reason: str, like: Plan | None, cuts_freely: bool) -> list[Plan]:
    """The plans from fast to lean. `cuts_freely` cuts the batch and the clip as if the model had no hooks."""
    request = call.request
    if like is not None:
        spans, samples, splits_batch = [like.span], like.samples or request.batch, False
    else:
        spans = _spans(call) if cuts_freely or limits.may_choose_chunks(call) else [request.timing.span]
        samples = request.batch
        splits_batch = limits.is_batch_of_clips(request) and (cuts_freely or call.survey.may_split_batch)
    plans = [
        Plan(reason, span, count if count < request.batch else None, bands)
        for count, bands in _ever_thinner_bands(request, spans[0], samples, splits_batch)
        for span in spans
    ]
    if request.streams:  # The whole clip as one piece is a stream's last resort.
        plans.sort(key=lambda plan: plan.span > spans[0])
    return list(dict.fromkeys(plans))


def _spans(call: Call) -> list[int]:
    """The lengths of chunk that are worth trying, with the fastest first."""
    request = call.request
    if not request.timing.free:
        return [1]
    if request.timing.takes_whole_clips(request.direction):
        return [limits.usual_span(call)]
    spans = [1]
    if not request.streams:
        spans.insert(0, max(request.timing.span, _span_in_processors_cache(request)))
    # A clip in one chunk needs no cache, only a few rows of every frame. A stream's backward pass keeps its chunks.
    is_stream_with_gradients = request.streams and request.gradients != "none"
    if request.cache is None and not is_stream_with_gradients:
        spans.append(request.shape[2])
    return spans


def _span_in_processors_cache(request: Request) -> int:
    """Each chunk prepares its weights and reads its history anew, so wide models gain from many frames in one."""
    arch = request.arch
    band_bytes = request.selection.backend.band_bytes
    most_channels = max(arch.stage_widths(request.direction))
    if band_bytes is None or most_channels < 256:
        return 1
    row_values = request.latent_sides[1] * arch.spatial_factor * arch.values_per_pixel(request.direction)
    by_band = int(band_bytes // (8 * request.timing.factor * row_values))
    by_weights = 4 * most_channels // math.prod(request.latent_sides)
    return min(MAX_SPAN, max(1, by_band, by_weights))


def _ever_thinner_bands(request: Request, span: int, samples: int, splits_batch: bool) -> Iterator[tuple[int, Bands]]:
    """Each size of band, down to single rows, with the samples to take at a time."""
    sample_bytes = request.widest(request.chunks(span)) * request.dtype.itemsize
    cached_bytes = request.selection.backend.band_bytes
    band_bytes = cached_bytes or LARGE_BAND * request.dtype.itemsize
    if splits_batch:
        group_bytes = SAMPLE_BANDS * cached_bytes if cached_bytes else band_bytes
        samples = max(1, min(samples, group_bytes // sample_bytes))
    if cached_bytes:  # Speed must not cost more memory than whole tensors would take.
        band_bytes = min(band_bytes, max(samples * sample_bytes // 4, USUAL_FLOOR))
    weight_limit = _weight_limit(request, samples * sample_bytes)
    yield samples, Bands(band_bytes, weight_limit)
    while band_bytes:
        band_bytes = _thinner(band_bytes, sample_bytes)
        weight_limit = min(weight_limit, 64 * band_bytes)
        yield 1 if splits_batch else samples, Bands(band_bytes, weight_limit)


def _thinner(band_bytes: int, sample_bytes: int) -> int:
    """The next size of band. 0 stands for single rows."""
    if band_bytes <= SMALL_BAND:
        return 0
    divisor = 2 if band_bytes >= 2 * USUAL_FLOOR else 4
    return min(band_bytes, sample_bytes) // divisor


def _weight_limit(request: Request, activation_bytes: int) -> int:
    """Transformed weights may take as much as one activation. oneDNN would copy the largest weight anyway."""
    return max(activation_bytes, limits.largest_weight(request) * request.dtype.itemsize)
