"""The one decision of how a call runs.

Only `choose_route` looks at gradients, hooks, compilers, budgets and free memory.
"""

from typing import NamedTuple

import torch

from .._cache import Cache
from .._errors import UsageError
from .._kernels import devices
from .._kernels.tensors import is_transformed
from . import banded, plans, whole
from .banded import Bands
from .budgets import too_small
from .ranks import borders_of
from .request import Request

MAX_ELEMENTS = 1 << 31
"""Many of torch's kernels index with 32 bits."""
HEADROOM = 0.85
"""The share of an accelerator's free memory to plan with. The allocator loses the rest to fragments."""
MOST_MAPS = 32
"""No pass holds more of its widest activations than this, apart from a cache that grows."""


class Route(NamedTuple):
    reason: str
    bands: Bands | None = None
    """None is the whole route."""
    samples: int | None = None
    """The whole route takes the batch this many at a time. None is all."""
    defers_gradients: bool = False
    """The pass runs without autograd, and a backward pass runs it again."""

    @property
    def name(self) -> str:
        return "whole" if self.bands is None else "banded"


def choose_route(request: Request, cache: Cache | None, *, eager: bool = True, streaming: bool = False) -> Route:
    """Call it in the pass's own grad mode. `eager` is false under a tracer or a `torch.func` transform."""
    options, recording = request.options, torch.is_grad_enabled()
    demand = next((name for name in ("group", "wrap", "max_memory") if getattr(options, name) is not None), None)
    if demand is not None:
        _refuse_opaque_modules(request, demand)
        if is_transformed():
            raise UsageError(f"torch.func and forward-mode autograd cannot follow a call with {demand}. Leave it out.")
        if recording and (options.max_memory is not None or options.group is not None):
            with torch.no_grad():
                return choose_route(request, cache, streaming=streaming)._replace(defers_gradients=True)
        prefers_whole = demand == "max_memory" and request.selection.backend.band_bytes is None and not streaming
        fitting = prefers_whole and _whole_within(request, cache, options.max_memory, "whole tensors fit in max_memory")
        if fitting:
            return fitting
        return _in_bands(request, cache, streaming, f"{demand} was given")
    if not eager:
        return Route("a compiler, a tracer or a transform follows whole tensors")
    if recording:
        usual = "autograd keeps whole activations"
    elif request.compiled_step is not None and not request.selection.compiled:
        usual = "the model is compiled, and the compiler follows whole tensors"
    elif request.selection.backend.band_bytes is None:
        usual = "whole tensors need the fewest launches"
    elif 2 * _widest(request, cache, request.shape[0]) <= request.largest_weight:
        usual = "the activations are smaller than the weights, so bands would gain nothing"
    elif request.survey.opaque is None:
        compiled = ", and their norms and activations are compiled" * request.selection.compiled
        return _in_bands(request, cache, streaming, f"bands stay in the processor's cache{compiled}")
    else:
        usual = f"{request.survey.opaque} must be called on whole tensors"
    free = None if recording else devices.free_memory(request.device)
    if route := _whole_within(request, cache, None if free is None else int(free * HEADROOM), usual):
        return route
    if request.survey.opaque is not None:
        return Route(f"{request.survey.opaque} must be called on whole tensors")
    too_large = _is_too_large(request, cache, 1 if cache is None else request.shape[0])
    return _in_bands(
        request,
        cache,
        streaming,
        "whole tensors would " + ("reach 2³¹ elements" if too_large else "not fit in the free memory"),
    )


def peak_of(request: Request, route: Route, cache: Cache | None) -> int:
    """The most bytes that the pass holds without gradients."""
    if route.bands is not None:
        return plans.remembered(request, cache, route.bands, lambda: banded.peak(request, route.bands, cache))  # type: ignore[arg-type]
    # What a changed block does cannot be recorded, so it is counted as the block that it replaces.
    countable = (request if request.survey.opaque is None else request.stock_model(request)).of_samples
    samples = route.samples or request.shape[0]
    return plans.remembered(request, cache, ("whole", samples), lambda: whole.peak(countable(0, samples), cache))


def _whole_within(request: Request, cache: Cache | None, budget: int | None, reason: str) -> Route | None:
    """The whole route on all samples or else on one at a time, if its tensors can be indexed and fit the budget."""
    batch = request.shape[0]
    for route in (Route(reason), Route(f"{reason}; one sample at a time, to fit", samples=1)):
        if route.samples and (batch == 1 or cache is not None or request.survey.mixes_samples):
            return None
        samples = route.samples or batch
        if _is_too_large(request, cache, samples):
            continue
        if budget is None or _surely_fits(request, cache, samples, budget) or peak_of(request, route, cache) <= budget:
            return route
    return None


def _in_bands(request: Request, cache: Cache | None, streaming: bool, reason: str) -> Route:
    budget, bands = request.options.max_memory, plans.fastest(request, cache, streaming)
    if budget is not None:
        bands, peak = plans.within(request, cache, streaming, budget)
        if peak > budget:
            raise too_small(budget, peak, request.direction, request.given_shape)
    elif not torch.is_grad_enabled() and (free := devices.free_memory(request.device)) is not None:
        budget = borders_of(request).smallest(int(free * HEADROOM), request.device)
        if not _surely_fits(request, cache, bands.samples, budget):
            bands = plans.within(request, cache, streaming, budget)[0]
    return Route(reason, bands)


def _widest(request: Request, cache: Cache | None, samples: int) -> int:
    """About the elements of the whole route's largest tensor. In a clip, that has two frames of history."""
    history = 2 if len(request.shape) == 5 and (cache or request.shape[2] > 1) else 0
    return samples * request.widest(whole.chunks_of(request), history)


def _surely_fits(request: Request, cache: Cache | None, samples: int, budget: int) -> bool:
    """True if so much is free that counting would be a waste of time. A caller's own budget is always counted."""
    if request.options.max_memory is not None or request.timing.grows:
        return False
    return MOST_MAPS * _widest(request, cache, samples) * request.dtype.itemsize < budget


def _is_too_large(request: Request, cache: Cache | None, samples: int) -> bool:
    stacks_frames = len(request.shape) == 5 and devices.stacks_frames(request.device, request.dtype)
    return _widest(request, cache, samples) * (3 if stacks_frames else 1) >= MAX_ELEMENTS


def _refuse_opaque_modules(request: Request, option: str) -> None:
    if (path := request.survey.opaque) is not None:
        raise UsageError(
            f"{option} never forms whole activations, but {path} must be called on them, because "
            f"{request.survey.slow_layers[path]}. If the block is hooked, hook its layers instead, and compile with "
            f"vae.compile(); or leave out {option}."
        )
