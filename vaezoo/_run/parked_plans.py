"""The last kind of plan without gradients: bands, with the cache and the maps that wait in the host's memory."""

import bisect
from collections.abc import Sequence

from . import band_search, estimate, limits
from .call import Call
from .request import Plan

LARGEST_BAND = 128 << 20
"""Bytes. The copies of a larger band would not overlap with the work on the next one."""
MOST_BANDS = 128
"""In one map, unless that is very large. Thinner bands would save little, and take seconds to count."""
FEW_ROWS = 256
"""In a picture of no more, even single rows are quick to count."""
LONGER_CHUNKS = (2, 4)
"""The factors by which chunks may grow. The cache moves once in each chunk, however long that is."""
WORTHWHILE = 0.75
"""Longer chunks must cut the bytes that move to this share, and may raise the host's peak by its inverse."""


def candidates(call: Call, on_device: Sequence[Plan]) -> list[Plan]:
    """The banded plans `on_device`, with all that can be parked on the host. Empty if nothing can."""
    if not call.request.may_park:
        return []
    plans = [plan.with_bands(parks_above=0) for plan in _worth_counting(call, on_device)]
    if not plans or not estimate.of_host(call, plans[0]).moved:
        return []
    reason = f"{plans[0].reason}, and even bands fit only if the host keeps a part"
    return [plan._replace(reason=reason) for plan in plans]


def _worth_counting(call: Call, plans: Sequence[Plan]) -> list[Plan]:
    """Counts take time, so only the usual chunks and every other size of band are tried."""
    request, span = call.request, limits.usual_span(call)
    thinnest = 0
    if request.latent_sides[0] * request.arch.spatial_factor > FEW_ROWS:
        map_bytes = request.widest(request.chunks(span)) * request.dtype.itemsize
        thinnest = min(map_bytes // MOST_BANDS, LARGEST_BAND // 4)
    all_sizes = {plan.bands.band_bytes for plan in plans if plan.bands is not None}
    sizes = sorted((size for size in all_sizes if thinnest <= size <= LARGEST_BAND), reverse=True)
    sizes_to_try = sizes[::2] + sizes[-1:]
    return [plan for plan in plans if plan.span == span and plan.bands and plan.bands.band_bytes in sizes_to_try]


def moving_least(call: Call, plan: Plan, room: float) -> Plan:
    """`plan`, which fits in `room`, changed so that the room it leaves saves copies."""
    return _with_small_maps_on_device(call, _with_longer_chunks(call, plan, room), room)


def _with_longer_chunks(call: Call, plan: Plan, room: float) -> Plan:
    request = call.request
    if request.streams or not request.timing.free or not limits.may_choose_chunks(call):
        return plan
    for longer in [plan._replace(span=factor * plan.span) for factor in LONGER_CHUNKS]:
        if not band_search.fits(call, longer, room):
            break
        before, after = estimate.of_host(call, plan), estimate.of_host(call, longer)
        if after.moved > WORTHWHILE * before.moved or WORTHWHILE * after.peak > before.peak:
            break
        plan = longer
    return plan


def _with_small_maps_on_device(call: Call, plan: Plan, room: float) -> Plan:
    sizes = sorted(estimate.of_host(call, plan).sizes)
    plans = [plan, *(plan.with_bands(parks_above=size) for size in sizes[:-1])]
    first_too_large = bisect.bisect_left(plans, True, lo=1, key=lambda one: not band_search.fits(call, one, room))
    return plans[first_too_large - 1]
