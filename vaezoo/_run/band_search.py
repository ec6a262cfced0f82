"""Finds the fastest banded plan that fits, and counts as few plans in full as it can.

Counting thin bands through every kind of chunk takes seconds. So each plan is first counted on one chunk only, the
one that was heaviest in thick bands. That gives a lower bound of its peak.
"""

import contextlib
import math
from collections.abc import Hashable, Iterator, Sequence

from .._bands.schedule import OverLimit
from . import estimate
from .call import Call
from .request import Plan

LEAST_GAIN = 0.02
"""Thinner bands are slower, so they are considered only if they lower the bound by this share."""
NEGLIGIBLE_BAND = 1 / 512
"""Once a band is this small a share of the peak and has gained nothing, no thinner one is tried."""


def first_that_fits(call: Call, plans: Sequence[Plan], room: float) -> Plan | None:
    """`plans` go from fast to lean."""
    for plan, bound in _worthwhile(call, plans):
        if bound + _longer_piece(call, plan) <= room and fits(call, plan, room):
            return plan
    return None


def fits(call: Call, plan: Plan, room: float) -> bool:
    limit = room - _longer_piece(call, plan)
    try:
        return estimate.forward(call, plan, limit) <= limit
    except OverLimit:
        return False


def least_peak(call: Call, plans: Sequence[Plan]) -> int:
    """The least room for which `first_that_fits` finds a plan."""
    least = math.inf
    for plan, bound in sorted(_worthwhile(call, plans), key=lambda pair: pair[1]):
        piece_bytes = _longer_piece(call, plan)
        with contextlib.suppress(OverLimit):
            if bound + piece_bytes < least:
                least = min(least, estimate.forward(call, plan, least - piece_bytes) + piece_bytes)
    return int(least)


def _longer_piece(call: Call, plan: Plan) -> int:
    """The bytes of a stream's output that the free memory has to hold beyond the usual piece. No budget counts them."""
    request = call.request
    if not request.streams or request.options.max_memory is not None:
        return 0
    usual, longer = (request.most_frames(request.chunks(span)) for span in (1, plan.span))
    return math.prod(request.output_shape(longer - usual)) * request.output_dtype.itemsize


def _worthwhile(call: Call, plans: Sequence[Plan]) -> Iterator[tuple[Plan, int]]:
    """The plans that may need less than the faster plans of their series, each with a lower bound of its peak.

    The plans of a series differ only in the size of their bands. Which are worthwhile does not depend on the room.
    """
    thickest: dict[Hashable, Plan] = {}
    lowest_bounds: dict[Hashable, int] = {}
    exhausted: set[Hashable] = set()
    leanest_known = math.inf
    for plan in plans:
        assert plan.bands is not None
        series = plan.span, plan.samples, plan.bands.splits_hooked_layers
        if series in exhausted:
            continue
        is_thickest = thickest.setdefault(series, plan) is plan
        if not is_thickest and estimate.held_cache(call, thickest[series]) >= leanest_known:
            continue  # No size of bands shrinks the cache.
        bound = estimate.of_heaviest_chunk(call, plan, thickest[series])
        is_exact = is_thickest or len(call.request.chunks(plan.span)) == 1
        if bound < (1 - LEAST_GAIN) * lowest_bounds.get(series, math.inf):
            lowest_bounds[series] = bound
            if is_exact:
                leanest_known = min(leanest_known, bound)
            yield plan, bound
        elif plan.bands.band_bytes <= NEGLIGIBLE_BAND * bound:
            exhausted.add(series)
