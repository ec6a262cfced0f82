"""The plans of a pass with gradients, from the least work to the least memory, and the choice among them."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from . import backward_estimate, band_plans, estimate, forward_plans, limits
from .call import Call
from .request import BackwardPlan, Checkpoints, Plan
from .schedule import forward_runs

TRAINING_SPAN = 2
"""Latent frames per chunk when autograd records: half as many chunk borders to keep as with 1."""
BLOCK_WORK = 0.5
"""About what recomputing by block costs, in forward passes. A block's last convolution is not run again."""


class FixedChunks(NamedTuple):
    """The chunks of a forward pass that has already run, and that the backward pass must repeat as they were."""

    plan: Plan
    chunk_count: int


def plain(call: Call, reason: str) -> Plan:
    """Plain autograd, with the checkpointing that the user has switched on."""
    request = call.request
    plan = Plan(reason, limits.usual_span(call), tiles=limits.fixed_tiles(call), compiled=request.compiled)
    if request.gradients == "none":
        return plan
    if not request.streams and not request.compiled:
        plan = plan._replace(span=_training_span(call))
    if request.checkpointing:
        plan = plan._replace(checkpoints="chunks" if request.is_clip else "blocks")
    return plan._replace(gradients="recorded")


def plain_and_indexable(call: Call) -> Plan:
    return _indexable(call, plain(call, "autograd keeps whole activations"))


def fits(call: Call, recorded: Plan, room: float) -> bool:
    if limits.surely_fits(call.request, recorded, room):
        return True
    return not _records_too_much(call, recorded, room) and with_peak(call, recorded).peak <= room


def least_work_within(call: Call, room: float) -> Plan:
    """The plan with the least work whose two passes fit. Failing that, the leanest, whose `peak` is above `room`."""
    if (recorded := next(_recorded_within(call, room), None)) is not None:
        return recorded
    backward = best_sweep(call, room)
    forward = backward.advance if call.request.options.group is None else forward_plans.fastest_within(call, room)
    has_several_chunks = len(call.request.chunks(backward.step.span)) > 1
    kept = f"{backward.snapshots} snapshots of the cache" if has_several_chunks else "none of its activations"
    swept = forward._replace(
        reason=f"the backward pass fits if it runs the model again, and keeps {kept}",
        compiled=False,
        gradients="swept",
        backward=backward,
        peak=backward.peak,
    )
    if swept.peak <= room:
        return swept
    return min([swept, *_recorded_within(call, swept.peak)], key=lambda plan: plan.peak)


def with_peak(call: Call, recorded: Plan) -> Plan:
    request = call.request
    if recorded.checkpoints == "chunks":
        step = backward_estimate.of_step(call, recorded)
        caches_on_device = 0 if request.offload else len(request.chunks(recorded.span)) - 1
        peak = step.peak + caches_on_device * step.cache
    else:
        peak = backward_estimate.of_recording(call, recorded).peak
    if recorded.samples is not None:
        peak += (request.batch - 1) * backward_estimate.of_recording(call, recorded).recorded
    return recorded._replace(peak=peak)


def extra_work(plan: Plan) -> float:
    """About what the plan's backward pass computes again, in forward passes."""
    if plan.backward is not None:
        return plan.backward.extra_work
    return {"none": 0.0, "blocks": BLOCK_WORK, "chunks": BLOCK_WORK + 1}[plan.checkpoints]


# Plans that autograd records


def _training_span(call: Call) -> int:
    usual = call.request.timing.span
    return max(usual, TRAINING_SPAN) if limits.may_choose_chunks(call) else usual


def _indexable(call: Call, recorded: Plan) -> Plan:
    """`recorded`, by sample or in bands if the pass wraps, or if its tensors would reach 2³¹ elements."""
    request = call.request
    wraps = request.options.wrap is not None
    if not wraps and not limits.is_too_large_to_index(request, recorded):
        return recorded
    by_sample = recorded._replace(reason=f"{recorded.reason}; one sample at a time, to fit", samples=1)
    if not wraps and limits.may_split_batch(call) and not limits.is_too_large_to_index(request, by_sample):
        return by_sample
    if call.survey.opaque is not None:
        return recorded
    reason = "wrap was given" if wraps else "whole tensors would reach 2³¹ elements"
    return recorded._replace(reason=reason, compiled=False, bands=band_plans.for_autograd(request, recorded))


def _recorded(call: Call, span: int, checkpoints: Checkpoints, samples: int | None = None) -> Plan:
    is_plain = checkpoints == "none"
    reason = "a plain backward pass fits" if is_plain else "recomputing each block lets the backward pass fit"
    plan = Plan(reason, span, samples, tiles=limits.fixed_tiles(call), gradients="recorded", checkpoints=checkpoints)
    return _indexable(call, plan)


def _recorded_candidates(call: Call) -> Iterator[Plan]:
    """From the least work on. Only a plain backward pass gains from longer chunks."""
    request = call.request
    longer, usual = _training_span(call), request.timing.span
    if not request.checkpointing:
        if request.chunks(longer) != request.chunks(usual):
            yield _recorded(call, longer, "none")
        yield _recorded(call, usual, "none")
    yield _recorded(call, usual, "blocks")


def _recorded_within(call: Call, limit: float) -> Iterator[Plan]:
    """The plans in which autograd records the whole pass within `limit`, from the least work on."""
    options = call.request.options
    if options.group is not None:
        return
    for plan in _recorded_candidates(call):
        if _records_too_much(call, plan, limit):
            continue
        if backward_estimate.of_recording(call, plan).recorded > options.saved_activation_limit:
            continue
        counted = with_peak(call, plan)
        if counted.peak <= limit:
            yield counted


def _records_too_much(call: Call, recorded: Plan, limit: float) -> bool:
    """True if the count of one short chunk already rules out the plan. A sweep needs that count anyway."""
    if recorded.checkpoints == "chunks":
        return False
    in_short_chunks = _recorded(call, call.request.timing.span, recorded.checkpoints)
    return backward_estimate.of_step(call, in_short_chunks).least_recorded > limit


# Sweeps


def best_sweep(call: Call, room: float, fixed: FixedChunks | None = None) -> BackwardPlan:
    """The sweep with the least work that fits in `room`, or else the leanest."""
    # The backward pass of a group's call runs all rows on each rank, so it has no use for the ranks' snapshots.
    forward_may_keep = fixed is None and call.request.options.group is None
    call = call._replace(request=call.request.without_group()).with_request(compiled=False)
    sweeps = []
    for step in _step_candidates(call, room, fixed):
        chunk_count = len(call.request.chunks(step.span)) if fixed is None else fixed.chunk_count
        sweeps.append(_sweep_with(call, room, step, chunk_count=chunk_count, forward_may_keep=forward_may_keep))
    if fitting := [sweep for sweep in sweeps if sweep.peak <= room]:
        return min(fitting, key=lambda sweep: sweep.extra_work)
    return min(sweeps, key=lambda sweep: sweep.peak)


def _step_candidates(call: Call, room: float, fixed: FixedChunks | None) -> Iterator[Plan]:
    """The ways to run one chunk with gradients."""
    request = call.request
    if fixed is not None:
        batches, spans = [fixed.plan.samples], [fixed.plan.span]
    else:
        batches = [None, 1] if limits.may_split_batch(call) else [None]
        has_choice = limits.may_choose_chunks(call) and not request.timing.takes_whole_clips(request.direction)
        spans = [request.timing.span, 1] if has_choice else [request.timing.span]
    # Where nothing tells how much room there is, the leaner way is the safe one.
    must_checkpoint = request.checkpointing or room == math.inf
    for samples in batches:
        for span in dict.fromkeys(spans):
            if not must_checkpoint:
                yield _recorded(call, span, "none", samples)
            yield _recorded(call, span, "blocks", samples)


def _sweep_with(call: Call, room: float, step: Plan, *, chunk_count: int, forward_may_keep: bool) -> BackwardPlan:
    """The sweep that runs each chunk by `step`, with as many snapshots as fit in `room`."""
    request = call.request
    cost = backward_estimate.of_step(call, step)
    advance = _advance_for(call, step, room=cost.peak - cost.cache)
    advance_peak = estimate.forward(call, advance)
    if chunk_count > 1:  # Beside the chunk that runs lie the snapshot that it began from, and a later cache's gradient.
        advance_peak += 2 * cost.cache
    least_peak = max(cost.peak, advance_peak)
    if request.returns_cache:  # The gradient of the cache that the caller was given.
        least_peak += cost.cache

    snapshot_bytes = 0 if request.offload else cost.cache
    snapshots = _snapshots_within(room - least_peak, snapshot_bytes, chunk_count)
    forward_keeps_snapshots = (
        forward_may_keep
        and step.samples is None
        and (snapshots + 1) * snapshot_bytes <= request.options.saved_activation_limit
    )
    work = (forward_runs(chunk_count, snapshots) + 1) / chunk_count
    if not forward_keeps_snapshots:  # The first way to the last chunk is then extra too.
        work += (chunk_count - 1) / chunk_count
    return BackwardPlan(
        advance=advance,
        step=step,
        snapshots=snapshots,
        forward_keeps_snapshots=forward_keeps_snapshots,
        peak=least_peak + snapshots * snapshot_bytes,
        extra_work=work + extra_work(step),
    )


def _advance_for(call: Call, step: Plan, room: float) -> Plan:
    """The plan that runs the chunks of `step` without gradients."""
    if call.survey.random_layer is not None:
        return Plan("whole tensors draw the same numbers", step.span, step.samples, step.bands, tiles=step.tiles)
    return forward_plans.fastest_within(call, room, like=step)


def _snapshots_within(spare_bytes: float, snapshot_bytes: int, chunk_count: int) -> int:
    useful = max(0, chunk_count - 2)
    if spare_bytes == math.inf:
        return min(useful, math.isqrt(chunk_count))
    if not snapshot_bytes:
        return useful
    return max(0, min(useful, int(spare_bytes // snapshot_bytes)))
