"""The one decision of how a call runs. `forward_plans.py` and `backward_plans.py` list what there is to choose from."""

from .._errors import UsageError
from .._kernels.enclosing_checkpoint import as_in_forward_pass
from .._kernels.select import environment
from .._kernels.torch_private import is_transformed
from . import backward_plans, estimate, forward_plans, limits
from .call import Call
from .request import Plan


def choose(call: Call, room: float | None = None) -> Plan:
    """The plan, which is kept for the next call like this one. `room` replaces what `limits.room_of` gives."""
    request = call.request
    if call.is_traced or is_transformed():
        if option := request.options.restriction:
            raise UsageError(f"torch.func and forward-mode autograd cannot follow a call with {option}. Leave it out.")
        return backward_plans.plain(call, "a compiler, a tracer or a transform follows whole tensors")
    if room is None:
        room = as_in_forward_pass("room", lambda: limits.room_of(request))
    key = request, room, environment(request.device)
    return call.survey.cached(key, lambda: _choose(call, room))


def _choose(call: Call, room: float) -> Plan:
    request = call.request
    _refuse_impossible_options(call)
    if request.gradients == "none":
        return forward_plans.fastest_within(call, room)
    is_bounded = request.options.max_memory is not None or request.options.group is not None
    if request.streams or (is_bounded and request.gradients == "possible"):
        return _swept_if_needed(call, room)
    if not is_bounded:
        plain = backward_plans.plain_and_indexable(call)
        if not call.survey.may_recompute or backward_plans.fits(call, plain, room):
            return plain
    plan = backward_plans.least_work_within(call, room)
    if plan.peak <= room:
        return plan
    if not is_bounded and call.survey.random_layer is not None:  # A leaner forward pass could not be repeated.
        return plan
    return _swept_if_needed(call, room)


def _refuse_impossible_options(call: Call) -> None:
    option = call.request.options.restriction
    path = call.survey.opaque
    if option is not None and path is not None:
        raise UsageError(
            f"{option} never forms whole activations, but {path} must be called on them, because "
            f"{call.survey.slow_layers[path]}. If the block is hooked, hook its layers instead, and compile with "
            f"vae.compile(); or leave out {option}."
        )
    if call.request.arch.tiled and option in ("wrap", "group"):
        raise UsageError(f"This model is defined on tiles, each with a border of its own, so it takes no {option}.")


def _swept_if_needed(call: Call, room: float) -> Plan:
    """A pass that records nothing. Most such passes get no backward pass, so that is planned only if one comes."""
    options = call.request.options
    if call.survey.random_layer is not None and options.wrap is None and options.group is None:
        # Only the same chunks on whole tensors draw the same numbers again.
        span, tiles = limits.usual_span(call), limits.fixed_tiles(call)
        plan = Plan("dropout needs whole tensors", span, tiles=tiles, gradients="swept")
        if estimate.forward(call, plan) <= room:
            return plan
    if call.survey.slow_layers:  # The witness sees nothing inside compiled code.
        call = call.with_request(compiled=False)
    return forward_plans.fastest_within(call, room)._replace(gradients="swept")
