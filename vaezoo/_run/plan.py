"""The one decision of how a call runs. Only this file looks at gradients, hooks, budgets and free memory."""

import math
from collections.abc import Iterator
from dataclasses import replace

from .._errors import BudgetError, UsageError
from .._kernels import devices
from .._kernels.enclosing_checkpoint import as_in_forward_pass
from .._kernels.select import environment
from .._kernels.tensors import is_transformed
from . import backward_estimate, band_search, estimate
from .model import Call
from .ranks import borders_of
from .request import Bands, Request, Reverse, Route
from .schedule import forward_runs

MAX_ELEMENTS = 1 << 31
"""Many of torch's kernels index with 32 bits."""
HEADROOM = 0.85
"""The share of an accelerator's free memory to plan with. The allocator loses the rest to fragments."""
MOST_MAPS = 32
"""No pass without gradients holds more of its widest activations than this, apart from a cache that grows."""
UNFOLDED_MAPS = 27
"""Without cuDNN, a convolution also holds a copy of its input for each tap of its kernel."""
MOST_RECORDED_MAPS = 400
"""Autograd keeps no more of a chunk's widest activations than this."""
NEARLY_LEANEST = 1.05
"""If nothing fits in the free memory, this much more than the leanest bands is spent, on far fewer launches."""
TRAINING_SPAN = 2
"""Latent frames per chunk when autograd records: half as many chunk borders to keep as with 1."""
BLOCK_WORK = 0.5
"""About what recomputing by block costs, in forward passes. A block's last convolution is not run again."""
LARGE_BAND = 1 << 27
"""Elements. Bands grow to at most 4 times this, and stacked frames to 12, so no tensor reaches 2³¹."""
USUAL_FLOOR, SMALL_BAND = 2 << 20, 128 << 10
"""Bytes. Below the first, the scheduler costs as much time as the layers, so only a budget goes there."""
MAX_SPAN, MOST_TILES = 5, 32


def choose(call: Call, room: float | None = None) -> Route:
    """The route is kept for the next call like it. `room` replaces what `room_of` gives."""
    request = call.request
    if call.layers is None or is_transformed():
        if demand := _demand(request):
            raise UsageError(f"torch.func and forward-mode autograd cannot follow a call with {demand}. Leave it out.")
        return _recorded(request, "a compiler, a tracer or a transform follows whole tensors")
    if room is None:
        room = as_in_forward_pass("room", lambda: room_of(request))
    return call.layers.survey.remembered((request, room, environment(request.device)), lambda: _choose(call, room))


def room_of(request: Request) -> float:
    """The bytes to plan with: the caller's budget, or else what the device has beside the output."""
    if request.options.max_memory is not None:
        return request.options.max_memory
    if (free := devices.free_memory(request.device)) is None:
        return math.inf
    options, frames = request.options, request.output_frames
    if request.streams:
        frames = min(frames, request.most_frames(request.chunks(1)))
    stays = (
        options.output_device is None
        or not str(options.output_device).startswith("cpu")
        or request.device.type == "cpu"
    )
    output = math.prod(request.output_shape(frames)) * (options.output_dtype or request.dtype).itemsize * stays
    room = borders_of(request).smallest(max(0, int(free * HEADROOM) - output), request.device)
    dropped = max(0, room.bit_length() - 5)  # Rounded down by up to 6%, so that a few bytes do not cause a new plan.
    return room >> dropped << dropped


def _choose(call: Call, room: float) -> Route:
    request, survey = call.request, call.layers.survey
    if (option := _demand(request)) and (path := survey.opaque):
        raise UsageError(
            f"{option} never forms whole activations, but {path} must be called on them, because "
            f"{survey.slow_layers[path]}. If the block is hooked, hook its layers instead, and compile with "
            f"vae.compile(); or leave out {option}."
        )
    if request.arch.tiled and option in ("wrap", "group"):
        raise UsageError(f"This model is defined on tiles, each with a border of its own, so it takes no {option}.")
    if request.gradients == "none":
        return without_gradients(call, room)
    is_bounded = request.options.max_memory is not None or request.options.group is not None
    if request.streams or (is_bounded and request.gradients == "possible"):
        return _swept_later(call, room)
    usual = _recorded(request, "autograd keeps whole activations")
    if request.options.wrap is not None or _is_too_large(request, usual):
        usual = _indexable(call, usual)
    if not is_bounded and (survey.opaque or _surely_fits(request, usual, room) or _fits(call, usual, room)):
        return usual
    route = with_gradients(call, room)
    return route if route.peak <= room else _swept_later(call, room)


def without_gradients(call: Call, room: float, like: Route | None = None) -> Route:
    """With `like`, the batch and the clip are cut as they are there."""
    request, survey, backend = call.request, call.layers.survey, call.request.selection.backend
    option, steps = _demand(request), call.model._compiled_steps
    prefers_bands = backend.band_bytes is not None
    if request.arch.tiled:
        return _in_tiles(call, room, like)
    if option is not None and (option != "max_memory" or prefers_bands):
        return _in_bands(call, room, like, f"{option} was given")
    if option is not None:
        reason = "whole tensors fit in max_memory"
    elif request.compiled and steps is not None and not (prefers_bands and steps.uses_inductor):
        reason = "the model is compiled, and the compiler follows whole tensors"
    elif not prefers_bands:
        reason = "whole tensors need the fewest launches"
    elif 2 * _widest(request, Route("", request.timing.span)) <= _largest_weight(request):
        reason = "the activations are smaller than the weights, so bands would gain nothing"
    elif survey.opaque is None:
        beats = ", which is faster than compiling" if request.compiled else ""
        return _in_bands(call, room, like, f"bands stay in the processor's cache{beats}")
    else:
        reason = f"{survey.opaque} must be called on whole tensors"
    routes = list(_on_whole_tensors(call, reason, like))
    for route in routes:
        if not _is_too_large(request, route) and (
            _surely_fits(request, route, room) or estimate.forward(call, route) <= room
        ):
            return route
    if survey.opaque is not None:
        return routes[-1]._replace(reason=f"{survey.opaque} must be called on whole tensors")
    problem = "reach 2³¹ elements" if _is_too_large(request, routes[-1]) else "not fit in the free memory"
    return _in_bands(call, room, like, f"{option} was given" if option else f"whole tensors would {problem}")


def _on_whole_tensors(call: Call, reason: str, like: Route | None) -> Iterator[Route]:
    """From fast to lean."""
    request, survey, backend = call.request, call.layers.survey, call.request.selection.backend
    if like is not None:
        yield Route(reason, like.span, like.samples)
        return
    usual = Route(reason, 1 if request.streams else request.timing.span, compiled=request.compiled)
    # A compiled step always gets the same chunks, so that no clip length makes a new shape.
    if backend.band_bytes is None and not request.streams and not request.compiled:
        longer = request.timing.span_on_accelerators(request.direction) if request.cache is None else usual.span
        for span in dict.fromkeys([longer, usual.span]):
            if (
                len(request.chunks(span)) > 1
                and survey.is_plain
                and _has_light_weights(call, usual._replace(span=span))
            ):
                yield usual._replace(span=span, keeps_weights=True)
            yield usual._replace(span=span)
    else:
        yield usual
    if _may_split_batch(call):
        yield usual._replace(reason=f"{reason}; one sample at a time, to fit", samples=1)


def _has_light_weights(call: Call, route: Route) -> bool:
    """True if a second copy of all weights is no larger than one activation, and so adds little to the peak."""
    return sum(tensor.numel() for tensor in call.layers.tensors) <= _widest(call.request, route)


def _in_tiles(call: Call, room: float, like: Route | None) -> Route:
    """The largest batch of tiles that fits. On a CPU, one tile already keeps all cores busy."""
    request = call.request
    counts = [1] if request.selection.backend.band_bytes else [MOST_TILES >> n for n in range(MOST_TILES.bit_length())]
    usual = Route("the model is defined on tiles", 1, like and like.samples, compiled=request.compiled)  # type: ignore[arg-type]
    routes = [usual._replace(tiles=count) for count in counts]
    if like is None and _may_split_batch(call):
        routes.append(routes[-1]._replace(samples=1))
    if room == math.inf:
        return routes[0]
    peaks = dict[Route, int]()
    for route in routes:
        peaks[route] = estimate.forward(call, route)
        if peaks[route] <= room:
            return route
    if request.options.max_memory is not None and like is None:
        raise too_small(request.options.max_memory, min(peaks.values()), request)
    return min(peaks, key=peaks.__getitem__)


def _in_bands(call: Call, room: float, like: Route | None, reason: str) -> Route:
    request = call.request
    routes = list(dict.fromkeys(_banded_routes(call, reason, like)))
    if _surely_fits(request, routes[0], room):
        return routes[0]
    if request.streams:  # The whole clip as one piece is a stream's last resort.
        routes.sort(key=lambda route: route.span > 1)
    if call.layers.survey.slow_layers:
        routes += _splitting_hooked_layers(call, routes, like)
    if (route := band_search.first_that_fits(call, routes, room)) is not None:
        return route
    least = band_search.least_peak(call, routes)
    if request.options.max_memory is not None and like is None:
        raise too_small(request.options.max_memory, least, request)
    slack = NEARLY_LEANEST if request.options.max_memory is None else 1
    route = band_search.first_that_fits(call, routes, slack * least)
    assert route is not None
    return route


def _splitting_hooked_layers(call: Call, routes: list[Route], like: Route | None) -> list[Route]:
    """Leaner forms of `routes`, in which a hook sees one band, and then also one sample. It may only watch."""
    request, survey = call.request, call.layers.survey
    by_band = [route._replace(bands=route.bands._replace(splits_hooked_layers=True)) for route in routes if route.bands]
    has_budget = request.options.max_memory is not None
    if like is None and has_budget and _is_batch_of_clips(request) and survey.only_hooks_mix_samples:
        return by_band + [_by_sample(route) for route in by_band]
    return by_band


def _by_sample(route: Route) -> Route:
    assert route.bands is not None
    return route._replace(samples=1, bands=route.bands._replace(splits_hooked_batch=True))


def _banded_routes(call: Call, reason: str, like: Route | None, records: bool = False) -> Iterator[Route]:
    """From fast to lean."""
    request, batch = call.request, call.request.shape[0]
    cached = None if records else request.selection.backend.band_bytes
    band, spans = cached or LARGE_BAND * request.dtype.itemsize, [like.span if like else 1]
    if request.timing.free and not request.streams and like is None:
        spans.insert(0, max(request.timing.span, _span_in_cache(request, cached) if cached else 1))
    # A clip in one chunk needs no cache, only a few rows of every frame. A stream's backward pass keeps its chunks.
    fixes_chunks = like is not None or (request.streams and request.gradients != "none")
    if request.timing.free and request.cache is None and not fixes_chunks:
        spans.append(request.shape[2])
    widest = request.widest(request.chunks(spans[0])) * request.dtype.itemsize
    splits = like is None and _may_split_batch(call)
    samples = max(1, min(batch, (16 if cached else 1) * band // widest)) if splits else (like and like.samples) or batch
    # Speed must not cost more memory than whole tensors would take.
    band = min(band, max(samples * widest // 8, USUAL_FLOOR)) if cached else band
    # oneDNN would copy the largest weight anyway.
    weight_limit = max(samples * widest, _largest_weight(request) * request.dtype.itemsize)
    while True:
        for span in spans:
            yield Route(reason, span, samples if samples < batch else None, Bands(band, weight_limit), records=records)
        if not band:
            return
        samples = 1 if splits else samples
        band = min(band, widest) // (2 if band >= 2 * USUAL_FLOOR else 4) if band > SMALL_BAND else 0
        weight_limit = min(weight_limit, 64 * band)


def _span_in_cache(request: Request, band_bytes: int) -> int:
    """Each chunk prepares its weights and reads its history anew, so wide models gain from many frames in one."""
    arch, most_channels = request.arch, max(request.arch.stage_widths(request.direction))
    if most_channels < 256:
        return 1
    row_values = request.latent_sides[1] * arch.spatial_factor * arch.values_per_pixel(request.direction)
    by_weights = 4 * most_channels // math.prod(request.latent_sides)
    return min(MAX_SPAN, max(1, int(band_bytes // (8 * request.timing.factor * row_values)), by_weights))


def _recorded(request: Request, reason: str) -> Route:
    """Plain autograd, with the checkpointing that the user has switched on."""
    records = request.gradients != "none"
    span = 1 if request.streams else max(request.timing.span, TRAINING_SPAN if records and not request.compiled else 1)
    checkpoints = records and request.checkpointing
    how = {"checkpoints_blocks": checkpoints, "checkpoints_chunks": checkpoints and len(request.shape) == 5}
    return Route(reason, span, compiled=request.compiled, records=records, **how)  # type: ignore[arg-type]


def _indexable(call: Call, route: Route) -> Route:
    """A recorded route for a pass that wraps, or whose tensors would reach 2³¹ elements."""
    request, single = call.request, route._replace(samples=1)
    if request.options.wrap is None and _may_split_batch(call) and not _is_too_large(request, single):
        return single._replace(reason=f"{route.reason}; one sample at a time, to fit")
    if call.layers.survey.opaque:
        return route
    reason = "wrap was given" if request.options.wrap else "whole tensors would reach 2³¹ elements"
    return route._replace(
        reason=reason, compiled=False, bands=next(_banded_routes(call, reason, route, records=True)).bands
    )


def _recorded_routes(call: Call, spans: list[int], samples: int | None) -> Iterator[Route]:
    request = call.request
    for blocks in (True,) if request.checkpointing else (False, True):
        for span in dict.fromkeys(spans):
            reason = "recomputing each block lets the backward pass fit" if blocks else "a plain backward pass fits"
            route = Route(reason, span, samples, records=True, checkpoints_blocks=blocks)
            yield _indexable(call, route) if request.options.wrap or _is_too_large(request, route) else route


def with_peak(call: Call, route: Route) -> Route:
    request = call.request
    if route.checkpoints_chunks:
        step = backward_estimate.of_step(call, route)
        caches_on_device = 0 if request.offload else len(request.chunks(route.span)) - 1
        peak = step.peak + caches_on_device * step.cache
    else:
        peak = backward_estimate.of_recording(call, route).peak
    if route.samples:
        peak += (request.shape[0] - 1) * backward_estimate.of_recording(call, route).recorded
    return route._replace(peak=peak)


def _fits(call: Call, recorded: Route, room: float) -> bool:
    return not _records_too_much(call, recorded, room) and with_peak(call, recorded).peak <= room


def _recorded_within(call: Call, limit: float) -> Iterator[Route]:
    """The routes on which autograd records the whole pass and that stay within `limit`, from the least work on."""
    request = call.request
    if request.options.group is not None:
        return
    spans = [max(request.timing.span, TRAINING_SPAN), request.timing.span]
    distinct = {tuple(request.chunks(span)): span for span in spans}
    for route in _recorded_routes(call, list(distinct.values()), None):
        if route.checkpoints_blocks and route.span != spans[-1] and len(distinct) > 1:
            continue  # Only a plain backward pass gains from longer chunks.
        if _records_too_much(call, route, limit):
            continue
        if backward_estimate.of_recording(call, route).recorded <= request.most_held:
            route = with_peak(call, route)
            if route.peak <= limit:
                yield route


def _records_too_much(call: Call, route: Route, limit: float) -> bool:
    """True if the count of one short chunk already rules out `route`. A sweep needs that count anyway."""
    if route.checkpoints_chunks:
        return False
    shortest = _recorded_routes(call, [call.request.timing.span], None)
    alike = next(short for short in shortest if short.checkpoints_blocks == route.checkpoints_blocks)
    return backward_estimate.of_step(call, alike).least_recorded > limit


def with_gradients(call: Call, room: float) -> Route:
    """The least work whose two passes fit. Failing that, the leanest, whose `peak` is then above `room`."""
    request = call.request
    if (route := next(_recorded_within(call, room), None)) is not None:
        return route
    back = reverse(call, room)
    first = back.advance if request.options.group is None else without_gradients(call, room)
    kept = (
        f"{back.snapshots} snapshots of the cache"
        if len(request.chunks(back.step.span)) > 1
        else "none of its activations"
    )
    swept = first._replace(
        reason=f"the backward pass fits if it runs the model again, and keeps {kept}",
        sweeps=True,
        reverse=back,
        peak=back.peak,
    )
    if swept.peak <= room:
        return swept
    return min([swept, *_recorded_within(call, swept.peak)], key=lambda route: route.peak)


def _swept_later(call: Call, room: float) -> Route:
    """A pass that records nothing. Most such passes get no backward pass, so that is planned only if one comes."""
    request = call.request
    if call.layers.survey.random_layer is not None:  # Only the same chunks on whole tensors draw the same numbers.
        route = Route("dropout needs whole tensors", 1 if request.streams else request.timing.span, sweeps=True)
        if not request.options.wrap and not request.options.group and estimate.forward(call, route) <= room:
            return route
    return without_gradients(call, room)._replace(sweeps=True)


def reverse(call: Call, room: float, like: Route | None = None, chunks: int | None = None) -> Reverse:
    """The sweep with the least work that fits, or else the leanest. `like` and `chunks` are a stream's."""
    request = call.request
    call = call._replace(request=replace(request, options=request.options._replace(group=None), compiled=False))
    batches = [like.samples] if like else [None, 1] if _may_split_batch(call) else [None]
    spans, found = [like.span] if like else [request.timing.span, 1], list[Reverse]()
    for samples in batches:
        for span in dict.fromkeys(spans):
            count, keeps = chunks or len(request.chunks(span)), like is None and not request.options.group
            steps = [
                step for step in _recorded_routes(call, [span], samples) if room < math.inf or step.checkpoints_blocks
            ]
            found += [_sweep_with(call, room, step, count, keeps) for step in steps]
    if fitting := [back for back in found if back.peak <= room]:
        return min(fitting, key=lambda back: back.extra_work)
    return min(found, key=lambda back: back.peak)


def _sweep_with(call: Call, room: float, step: Route, count: int, keeps: bool) -> Reverse:
    request, cost = call.request, backward_estimate.of_step(call, step)
    # Beside the chunk that is rebuilt lies the gradient of a later cache, and of the cache that the caller was given.
    beside = cost.cache * request.returns_cache
    advance = Route("whole tensors draw the same numbers", step.span, step.samples, step.bands)
    if call.layers.survey.random_layer is None:
        advance = without_gradients(call, cost.peak - cost.cache, step)._replace(compiled=False)
    least = max(cost.peak, estimate.forward(call, advance) + 2 * cost.cache * (count > 1)) + beside
    each, useful = cost.cache * (not request.offload), max(0, count - 2)
    if room == math.inf:
        snapshots = min(useful, math.isqrt(count))
    else:
        snapshots = max(0, min(useful, int((room - least) // each) if each else useful))
    keeps = keeps and step.samples is None and (snapshots + 1) * each <= request.most_held
    again = (forward_runs(count, snapshots) + 1) / count + (count > 1 and not keeps) * (count - 1) / count
    return Reverse(
        advance, step, snapshots, keeps, least + snapshots * each, again + BLOCK_WORK * step.checkpoints_blocks
    )


def too_small(budget: int, minimum: int, request: Request, backward: bool = False) -> BudgetError:
    error = BudgetError(
        f"max_memory is {budget} bytes, but the smallest budget that can {request.direction} the shape "
        f"{request.given_shape}{' and go backward' * backward} is {minimum} bytes "
        f"({math.ceil(minimum / 2**20 * 10) / 10} MiB)."
    )
    error.minimum = minimum
    return error


def _demand(request: Request) -> str | None:
    return next((name for name in ("group", "wrap", "max_memory") if getattr(request.options, name) is not None), None)


def _may_split_batch(call: Call) -> bool:
    return _is_batch_of_clips(call.request) and not call.layers.survey.mixes_samples


def _is_batch_of_clips(request: Request) -> bool:
    """True for several whole pictures or clips. The samples of a step or a stream advance together."""
    return request.shape[0] > 1 and request.cache is None and not request.streams


def _largest_weight(request: Request) -> int:
    """About the elements of the largest weight."""
    return 9 * max(request.arch.stage_widths(request.direction)) ** 2


def _widest(request: Request, route: Route) -> int:
    """About the elements of the largest whole tensor. In a clip, that has two frames of history."""
    history = 2 if len(request.shape) == 5 and (request.cache or request.shape[2] > 1) else 0
    return (route.samples or request.shape[0]) * request.widest(request.chunks(route.span), history)


def _surely_fits(request: Request, route: Route, room: float) -> bool:
    """True if so much is free that counting would be a waste of time. A caller's own budget is always counted."""
    if room == math.inf or request.options.max_memory is not None or request.timing.grows or request.arch.tiled:
        return room == math.inf
    maps = MOST_RECORDED_MAPS * len(request.chunks(route.span)) if route.records else MOST_MAPS
    weights = 200 * _largest_weight(request) * route.keeps_weights
    maps += UNFOLDED_MAPS * devices.unfolds_convolutions(request.device)
    return (maps * _widest(request, route) + weights) * request.dtype.itemsize < room


def _is_too_large(request: Request, route: Route) -> bool:
    stacks = len(request.shape) == 5 and devices.stacks_frames(request.device, request.dtype, route.records)
    return not request.arch.tiled and _widest(request, route) * (3 if stacks else 1) >= MAX_ELEMENTS
