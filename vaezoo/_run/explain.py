"""`vae.explain`: the route of a call, for people to read."""

from dataclasses import dataclass

import torch

from . import windowed
from .passes import needs_autograd
from .request import Request
from .route import choose_route, peak_of


@dataclass(frozen=True)
class Plan:
    """How a call would run. Printing it gives a short table."""

    route: str
    """"whole" for whole tensors, or "banded" for a few rows at a time."""
    backend: str
    """"torch", "cpu" or "triton"."""
    reason: str
    """One sentence on why it is that route, and why it is not the usual backend if it is not."""
    peak: int
    """What `estimate_memory` gives: the bytes of that call without gradients."""
    slow_layers: dict[str, str]
    """By path, the modules that are called as they are instead of running a fast kernel, and why."""

    def __str__(self) -> str:
        rows = {
            "route": self.route,
            "backend": self.backend,
            "reason": self.reason,
            "peak": f"{self.peak / 2**20:,.1f} MiB",
        }
        slow = [f"{path}: {why}" for path, why in self.slow_layers.items()]
        shown = slow if len(slow) <= 6 else [*slow[:5], f"and {len(slow) - 5} more"]
        rows["slow layers"] = ("\n" + " " * 13).join(shown) or "none"
        return "\n".join(f"{name:13}{value}" for name, value in rows.items())


def explain(request: Request) -> Plan:
    with torch.set_grad_enabled(needs_autograd(request)):
        peak, route = estimate(request), choose_route(windowed.longest(request) if request.windows else request, None)
    backend, caveat, _ = request.selection
    name = "torch" if route.bands is None and request.compiled_step is not None else backend.name
    reason = route.reason + (f"; the backend is torch because {caveat}" if caveat else "") + "."
    return Plan(route.name, name, reason, peak, dict(request.survey.slow_layers))


@torch.no_grad()
def estimate(request: Request) -> int:
    if request.windows is None:
        return peak_of(request, choose_route(request, None), None)
    with windowed.counting_held_frames(request):
        return estimate(windowed.longest(request)) + windowed.held_bytes(request)
