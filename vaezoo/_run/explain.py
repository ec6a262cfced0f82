"""`vae.explain`: the route of a call, for people to read."""

from dataclasses import dataclass, replace

from . import estimate, plan, windows
from .model import Call
from .request import Route


@dataclass(frozen=True)
class Plan:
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

    def __str__(self) -> str:
        rows = {
            "route": self.route,
            "backend": self.backend,
            "reason": self.reason,
            "peak": f"{self.peak / 2**20:,.1f} MiB",
        }
        if self.snapshots is not None:
            rows["snapshots"] = str(self.snapshots)
        if self.extra_work:
            rows["extra work"] = f"{self.extra_work:.1f} forward passes"
        slow = [f"{path}: {why}" for path, why in self.slow_layers.items()]
        shown = slow if len(slow) <= 6 else [*slow[:5], f"and {len(slow) - 5} more"]
        rows["slow layers"] = ("\n" + " " * 13).join(shown) or "none"
        return "\n".join(f"{name:13}{value}" for name, value in rows.items())


def explain(call: Call, backward: bool) -> Plan:
    request = call.request
    if request.options.window is not None:
        cuts = call.model._windows(request.direction, request.options.window)
        with windows.counting_held_frames(call, cuts, backward):
            one = explain(windows.longest(call, cuts), backward)
        return replace(one, peak=one.peak + windows.held_bytes(call, cuts))
    if backward:
        route, peak = both_passes(call)
    else:
        route, peak = plan.choose(call), forward_peak(call)
    backend, caveat = request.selection
    return Plan(
        route="tiled" if request.arch.tiled else "whole" if route.bands is None else "banded",
        backend="torch" if route.compiled else backend.name,
        reason=route.reason + (f"; the backend is torch because {caveat}" if caveat else "") + ".",
        peak=peak,
        slow_layers=dict(call.layers.survey.slow_layers),
        snapshots=route.reverse and route.reverse.snapshots,  # type: ignore[arg-type]
        extra_work=route.reverse.extra_work
        if route.reverse
        else plan.BLOCK_WORK * route.checkpoints_blocks + route.checkpoints_chunks,
    )


def forward_peak(call: Call) -> int:
    call = call._replace(request=replace(call.request, gradients="none"))
    return estimate.forward(call, plan.choose(call))


def both_passes(call: Call) -> tuple[Route, int]:
    """The route for an input that needs its gradient, and the peak of both passes."""
    call = call._replace(request=replace(call.request, gradients="needed"))
    budget = call.request.options.max_memory
    if budget is not None and (least := plan.with_gradients(call, budget).peak) > budget:
        raise plan.too_small(budget, least, call.request, backward=True)
    route = plan.choose(call)
    route = plan.with_gradients(call, plan.room_of(call.request)) if route.sweeps and route.reverse is None else route
    return route, route.peak or plan.with_peak(call, route).peak
