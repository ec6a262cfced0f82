"""`vae.explain`: the plan of a call, for people to read."""

from dataclasses import dataclass, replace

from .._kernels import select
from . import backward_plans, estimate, limits, temporal_tiles
from .call import Call
from .plan import preferred
from .request import Plan

MOST_LAYERS_SHOWN = 6


@dataclass(frozen=True)
class Explanation:
    """How a call would run. Printing it gives a short table."""

    route: str
    """"whole" for whole tensors, "banded" for a few rows at a time, or "tiled" for MiniMax H3's own tiles."""
    backend: str
    """"torch", "cpu" or "triton"."""
    reason: str
    """One sentence on why it is that route, and why it is not the usual backend if it is not."""
    peak: int
    """What `estimate_memory` gives: the bytes of that call without gradients, or with `backward` of both passes."""
    slow_layers: dict[str, str]
    """By path, the modules that are called as they are instead of running a fast kernel, and why."""
    snapshots: int | None = None
    """The caches that the backward pass keeps at a time. None if it runs no chunk again."""
    extra_work: float = 0.0
    """About what the backward pass computes again, in forward passes."""
    host_memory: int = 0
    """The bytes that a call on a GPU keeps in the host's memory, because they do not fit on the device."""
    bytes_moved: int = 0
    """What that call copies to the host and back, both ways together. Its input and its output are not counted."""

    def __str__(self) -> str:
        rows = {
            "route": self.route,
            "backend": self.backend,
            "reason": self.reason,
            "peak": f"{self.peak / 2**20:,.1f} MiB",
        }
        if self.bytes_moved:
            rows["host memory"] = f"{self.host_memory / 2**20:,.1f} MiB"
            rows["moved"] = f"{self.bytes_moved / 2**20:,.1f} MiB"
        if self.snapshots is not None:
            rows["snapshots"] = str(self.snapshots)
        if self.extra_work:
            rows["extra work"] = f"{self.extra_work:.1f} forward passes"
        slow = [f"{path}: {why}" for path, why in self.slow_layers.items()]
        if len(slow) > MOST_LAYERS_SHOWN:
            slow[MOST_LAYERS_SHOWN - 1 :] = [f"and {len(slow) - MOST_LAYERS_SHOWN + 1} more"]
        rows["slow layers"] = ("\n" + " " * 13).join(slow) or "none"
        return "\n".join(f"{name:13}{value}" for name, value in rows.items())


def explain(call: Call, backward: bool) -> Explanation:
    request = call.request
    if request.options.window is not None:
        return _explain_windows(call, backward)
    if backward:
        plan = _plan_of_both_passes(call)
        peak = plan.peak
    else:
        plan = preferred(call)
        without_gradients = call.with_request(gradients="none")
        peak = estimate.forward(without_gradients, preferred(without_gradients))
    host = estimate.of_host(call, plan)
    backend, caveat = request.selection
    reason = plan.reason
    if caveat:
        reason += f"; the backend is torch because {caveat}"
    elif backend.name == "cpu" and (without_c := select.why_without_c()):
        reason += f"; {without_c}"
    return Explanation(
        route=_route_of(call, plan),
        backend="torch" if plan.compiled else backend.name,
        reason=f"{reason}.",
        peak=peak,
        slow_layers=dict(call.survey.slow_layers),
        snapshots=None if plan.backward is None else plan.backward.snapshots,
        extra_work=backward_plans.extra_work(plan),
        host_memory=host.peak,
        bytes_moved=host.moved,
    )


def _explain_windows(call: Call, backward: bool) -> Explanation:
    tiles = temporal_tiles.TemporalTiles.of(call)
    with temporal_tiles.counting_held_frames(call, tiles, backward):
        of_one_window = explain(temporal_tiles.longest(call, tiles), backward)
    return replace(
        of_one_window,
        peak=of_one_window.peak + temporal_tiles.held_bytes(call, tiles),
        bytes_moved=of_one_window.bytes_moved * len(tiles.windows(call.request.shape[2])),
    )


def _route_of(call: Call, plan: Plan) -> str:
    if call.request.arch.tiled:
        return "tiled"
    return "whole" if plan.bands is None else "banded"


def _plan_of_both_passes(call: Call) -> Plan:
    """The plan for an input that needs its gradient, with its peak."""
    call = call.with_request(gradients="needed")
    budget = call.request.options.max_memory
    if budget is not None:
        least = backward_plans.least_work_within(call, budget).peak
        if least > budget:
            raise limits.too_small(budget, least, call.request, backward=True)
    plan = preferred(call)
    if plan.gradients == "swept" and plan.backward is None:
        return backward_plans.least_work_within(call, limits.room_of(call.request))
    return plan if plan.peak else backward_plans.with_peak(call, plan)
