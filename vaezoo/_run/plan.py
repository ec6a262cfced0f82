"""The one decision of how a call runs. `forward_plans.py` and `backward_plans.py` list what there is to choose from."""

from .._errors import BudgetError, UsageError
from .._kernels import devices, host_memory
from .._kernels.enclosing_checkpoint import as_in_forward_pass
from .._kernels.select import environment
from .._kernels.torch_private import is_transformed
from . import backward_plans, estimate, forward_plans, limits
from .call import Call
from .request import Plan


def choose(call: Call, room: float | None = None) -> Plan:
    """The plan to run now. `room` replaces what `limits.room_of` gives."""
    plan = preferred(call, room)
    return _if_there_is_room(call, plan) if plan.parks else plan


def preferred(call: Call, room: float | None = None) -> Plan:
    """The plan if the host has memory enough. It is kept for the next call like this one."""
    request = call.request
    if call.is_traced or is_transformed():
        if option := request.options.restriction:
            raise UsageError(f"torch.func and forward-mode autograd cannot follow a call with {option}. Leave it out.")
        return backward_plans.plain(call, "a compiler, a tracer or a transform follows whole tensors")
    if room is None:
        room = as_in_forward_pass("room", lambda: limits.room_of(request))
    key = request, room, environment(request.device)
    return call.survey.cached(key, lambda: _choose(call, room))


def least_budget(call: Call) -> int:
    """The smallest `max_memory` of the call without gradients."""
    call = call._replace(request=call.request.with_budget(0)).with_request(gradients="none")
    try:
        return estimate.forward(call, preferred(call))
    except BudgetError as error:
        return error.minimum


def _if_there_is_room(call: Call, parked: Plan) -> Plan:
    """A plan that parks may run for minutes, so it is refused now if it would run out of memory later."""
    request = call.request
    free = devices.free_memory(request.device) if request.options.max_memory is None else None
    if free is not None and (peak := estimate.forward(call, parked)) > free:
        problem = f"It needs at least {limits.in_gib(peak)} on the device, which has {limits.in_gib(free)} free."
        raise limits.no_room(problem, peak, request)
    needed = estimate.of_host(call, parked).peak + limits.output_bytes_on_host(request)
    available = host_memory.available()
    if available is None or needed <= available:
        return parked
    on_device = call.with_request(may_park=False)
    least = least_budget(on_device)
    if free is not None and least <= free:  # It leaves the allocator no headroom, but may well succeed.
        return preferred(on_device)
    problem = (
        f"It needs {limits.in_gib(needed)} of the host's memory, which has {limits.in_gib(available)} available. "
        f"To do without the host, it needs {limits.in_gib(least)} on the device."
    )
    raise limits.no_room(problem, least, request)


def _choose(call: Call, room: float) -> Plan:
    request = call.request
    _refuse_impossible_options(call)
    if request.gradients == "none":
        return forward_plans.fastest_within(call, room)
    is_bounded = request.options.max_memory is not None or request.options.group is not None
    if request.streams or (is_bounded and request.gradients == "possible"):
        return _swept_if_needed(call, room)
    # A pass with gradients first copies a parked cache to the device, which its counts leave out.
    room_for_gradients = room if is_bounded else max(0, room - request.parked_cache_bytes)
    if not is_bounded:
        plain = backward_plans.plain_and_indexable(call)
        if not call.survey.may_recompute or backward_plans.fits(call, plain, room_for_gradients):
            return plain
    plan = backward_plans.least_work_within(call, room_for_gradients)
    if plan.peak <= room_for_gradients:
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
    if option in ("wrap", "group") and (cause := call.request.arch.why_not_across_edges(call.request.direction)):
        raise UsageError(f"{cause}, so it takes no {option}.")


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
