"""Finds the fastest banded route that fits, and counts as few routes in full as it can.

Counting thin bands through every kind of chunk takes seconds. So each route is first counted on one chunk only, the
one that was heaviest in thick bands. That gives a lower bound of its peak.
"""

import contextlib
import math
from collections.abc import Hashable, Iterator, Sequence

from .._bands.schedule import OverLimit
from . import estimate
from .model import Call
from .request import Route

LEAST_GAIN = 0.02
"""Thinner bands are slower, so they are considered only if they lower the bound by this share."""
NEGLIGIBLE_BAND = 1 / 512
"""Once a band is this small a share of the peak and has gained nothing, no thinner one is tried."""


def first_that_fits(call: Call, routes: Sequence[Route], room: float) -> Route | None:
    """`routes` go from fast to lean."""
    for route, bound in _worthwhile(call, routes):
        limit = room - _longer_piece(call, route)
        with contextlib.suppress(OverLimit):
            if bound <= limit and estimate.forward(call, route, limit) <= limit:
                return route
    return None


def least_peak(call: Call, routes: Sequence[Route]) -> int:
    """The least room for which `first_that_fits` finds a route."""
    least = math.inf
    for route, bound in sorted(_worthwhile(call, routes), key=lambda pair: pair[1]):
        piece = _longer_piece(call, route)
        with contextlib.suppress(OverLimit):
            if bound + piece < least:
                least = min(least, estimate.forward(call, route, least - piece) + piece)
    return int(least)


def _longer_piece(call: Call, route: Route) -> int:
    """The bytes of a stream's output that the free memory has to hold beyond the usual piece. No budget counts them."""
    request = call.request
    if not request.streams or request.options.max_memory is not None:
        return 0
    usual, longer = (request.most_frames(request.chunks(span)) for span in (1, route.span))
    return math.prod(request.output_shape(longer - usual)) * (request.options.output_dtype or request.dtype).itemsize


def _worthwhile(call: Call, routes: Sequence[Route]) -> Iterator[tuple[Route, int]]:
    """Those that may need less than the faster routes of their series, each with a lower bound of its peak.

    The routes of a series differ only in the size of their bands. Which are worthwhile does not depend on the room.
    """
    thickest, lowest, exhausted = dict[Hashable, Route](), dict[Hashable, int](), set[Hashable]()
    leanest_known = math.inf
    for route in routes:
        assert route.bands is not None
        series = route.span, route.samples, route.bands.splits_hooked_layers
        if series in exhausted:
            continue
        is_thickest = thickest.setdefault(series, route) is route
        if not is_thickest and estimate.held_cache(call, thickest[series]) >= leanest_known:
            continue  # No size of bands shrinks the cache.
        bound = estimate.of_heaviest_chunk(call, route, thickest[series])
        is_exact = is_thickest or len(call.request.chunks(route.span)) == 1
        if bound < (1 - LEAST_GAIN) * lowest.get(series, math.inf):
            lowest[series] = bound
            leanest_known = min(leanest_known, bound) if is_exact else leanest_known
            yield route, bound
        elif route.bands.band_bytes <= NEGLIGIBLE_BAND * bound:
            exhausted.add(series)
