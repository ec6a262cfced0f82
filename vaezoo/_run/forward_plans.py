"""The plans of a pass without gradients, from fast to lean, and the choice among them."""

import math
from collections.abc import Iterator

from . import band_plans, estimate, limits
from .call import Call
from .request import Plan

TILE_BATCHES = (32, 16, 8, 4, 2, 1)


def fastest_within(call: Call, room: float, like: Plan | None = None) -> Plan:
    """The fastest plan that fits in `room`. With `like`, the batch and the clip are cut as in that plan.

    If none fits, it gives the leanest, or raises if `room` is the caller's own budget.
    """
    request = call.request
    if request.arch.tiled:
        return _in_tiles(call, room, like)
    if (reason := _reason_for_bands(call)) is not None:
        return band_plans.fastest_within(call, room, like, reason)
    plans = list(_on_whole_tensors(call, _reason_for_whole_tensors(call), like))
    for plan in plans:
        if _fits(call, plan, room):
            return plan
    if call.survey.opaque is not None:
        return plans[-1]._replace(reason=f"{call.survey.opaque} must be called on whole tensors")
    if request.options.max_memory is not None:
        reason = "max_memory was given"
    elif limits.is_too_large_to_index(request, plans[-1]):
        reason = "whole tensors would reach 2³¹ elements"
    else:
        reason = "whole tensors would not fit in the free memory"
    return band_plans.fastest_within(call, room, like, reason)


def _reason_for_bands(call: Call) -> str | None:
    """Why the call takes bands even if whole tensors would fit."""
    request = call.request
    option = request.options.restriction
    prefers_bands = request.selection.backend.prefers_bands
    if option in ("wrap", "group") or (option == "max_memory" and prefers_bands):
        return f"{option} was given"
    if not prefers_bands or _takes_the_compiler(call) or _has_small_activations(call) or call.survey.opaque:
        return None
    if request.compiled:
        return "bands stay in the processor's cache, which is faster than compiling"
    return "bands stay in the processor's cache"


def _reason_for_whole_tensors(call: Call) -> str:
    if call.request.options.max_memory is not None:
        return "whole tensors fit in max_memory"
    if _takes_the_compiler(call):
        return "the model is compiled, and the compiler follows whole tensors"
    if not call.request.selection.backend.prefers_bands:
        return "whole tensors need the fewest launches"
    if _has_small_activations(call):
        return "the activations are smaller than the weights, so bands would gain nothing"
    return f"{call.survey.opaque} must be called on whole tensors"


def _takes_the_compiler(call: Call) -> bool:
    """On a CPU, our bands are faster than what Inductor makes."""
    steps = call.model._compiled_steps
    if not call.request.compiled or steps is None:
        return False
    return not (call.request.selection.backend.prefers_bands and steps.uses_inductor)


def _has_small_activations(call: Call) -> bool:
    request = call.request
    return 2 * limits.widest_tensor(request, Plan("", request.timing.span)) <= limits.largest_weight(request)


def _fits(call: Call, plan: Plan, room: float) -> bool:
    if limits.is_too_large_to_index(call.request, plan):
        return False
    return limits.surely_fits(call.request, plan, room) or estimate.forward(call, plan) <= room


def _on_whole_tensors(call: Call, reason: str, like: Plan | None) -> Iterator[Plan]:
    """The plans on whole tensors, from fast to lean."""
    if like is not None:
        yield Plan(reason, like.span, like.samples)
        return
    request = call.request
    usual = Plan(reason, limits.usual_span(call), compiled=request.compiled)
    # A compiled step always gets the same chunks, so that no clip length makes a new shape.
    if request.selection.backend.prefers_bands or request.streams or request.compiled:
        yield usual
    else:
        yield from _with_fewer_launches(call, usual)
    if limits.may_split_batch(call):
        yield usual._replace(reason=f"{reason}; one sample at a time, to fit", samples=1)


def _with_fewer_launches(call: Call, usual: Plan) -> Iterator[Plan]:
    """The forms of `usual` with longer chunks, and with weights that are laid out once; and then `usual` itself."""
    request = call.request
    spans = [usual.span]
    if request.cache is None and limits.may_choose_chunks(call):
        spans.insert(0, request.timing.span_on_accelerators(request.direction))
    for span in dict.fromkeys(spans):
        plan = usual._replace(span=span)
        if len(request.chunks(span)) > 1 and call.survey.may_replay and _has_light_weights(call, plan):
            yield plan._replace(keeps_weights=True)
        yield plan


def _has_light_weights(call: Call, plan: Plan) -> bool:
    """True if a second copy of all weights is no larger than one activation, and so adds little to the peak."""
    return sum(tensor.numel() for tensor in call.layers.tensors) <= limits.widest_tensor(call.request, plan)


def _in_tiles(call: Call, room: float, like: Plan | None) -> Plan:
    """The plan with the largest batch of tiles that fits."""
    plans = _tiled_plans(call, like)
    if room == math.inf:
        return plans[0]
    peaks: dict[Plan, int] = {}
    for plan in plans:
        peaks[plan] = estimate.forward(call, plan)
        if peaks[plan] <= room:
            return plan
    budget = call.request.options.max_memory
    if budget is not None and like is None:
        raise limits.too_small(budget, min(peaks.values()), call.request)
    return min(peaks, key=peaks.__getitem__)


def _tiled_plans(call: Call, like: Plan | None) -> list[Plan]:
    request = call.request
    # On a CPU, one tile already keeps all cores busy.
    takes_one_tile = request.selection.backend.prefers_bands or not limits.may_choose_chunks(call)
    samples = None if like is None else like.samples
    usual = Plan("the model is defined on tiles", span=1, samples=samples, compiled=request.compiled)
    plans = [usual._replace(tiles=count) for count in ([1] if takes_one_tile else TILE_BATCHES)]
    if like is None and limits.may_split_batch(call):
        plans.append(plans[-1]._replace(samples=1))
    return plans
