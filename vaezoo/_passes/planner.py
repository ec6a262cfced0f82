"""Chooses the fastest plan that fits a memory budget."""

import math
import re
from collections.abc import Iterator

import torch
from torch import nn

from .._cache import Cache
from .._errors import BudgetError, UsageError
from .._layers import winograd
from .._rows.schedule import OverLimit
from . import banded
from .banded import Plan
from .job import Job

CPU_BAND = 8 << 20
"""Bytes. With its scratch such a band stays in the processor's cache, and is small enough for malloc to reuse."""
LARGE_BAND = 1 << 27
"""Elements. Bands grow to at most 4 times this, and stacked frames to 12, so no tensor reaches 2³¹."""
USUAL_FLOOR, SMALL_BAND = 2 << 20, 128 << 10
"""Bytes. Below the first, the scheduler costs as much time as the layers, so only a budget goes there."""
MAX_SPAN = 5
HEADROOM = 0.85
"""The share of an accelerator's free memory to plan with. The allocator loses the rest to fragments."""

_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "t": 10**12, "ki": 2**10, "mi": 2**20, "gi": 2**30, "ti": 2**40}


def parse_bytes(value: object) -> int:
    match = re.fullmatch(r"\s*(\d+\.?\d*|\.\d+)\s*([kmgt]i?)?b?\s*", value.lower()) if isinstance(value, str) else None
    if match:
        return int(float(match[1]) * _UNITS[match[2] or ""])
    if isinstance(value, int | float) and not isinstance(value, bool) and 0 <= value < math.inf:
        return int(value)
    raise UsageError(f"max_memory must be a number of bytes or text such as '512MiB' or '2GB', not {value!r}.")


def free_memory(device: torch.device) -> int | None:
    """What an accelerator could still allocate, where that can be known."""
    if device.type == "cuda" and not torch.cuda.is_current_stream_capturing():
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    if device.type == "mps":
        return max(0, torch.mps.recommended_max_memory() - torch.mps.current_allocated_memory())
    return None


def choose(job: Job, given: tuple[int, ...], cache: Cache | None, streaming: bool = False) -> Plan:
    """The plan for an input of the shape `given`. `streaming` asks for whole batches in the smallest chunks."""
    plans = list(dict.fromkeys(_plans(job, cache, streaming)))
    if job.options.max_memory is not None:
        budget = parse_bytes(job.options.max_memory)
        plan, least = _first_within(job, plans, given, cache, budget)
        if least > budget:
            error = BudgetError(
                f"max_memory is {budget} bytes, but the smallest budget that can {job.direction} the shape {given} "
                f"is {least} bytes ({math.ceil(least / 2**20 * 10) / 10} MiB)."
            )
            error.minimum = least
            raise error
        return plan
    free = free_memory(job.device)
    if free is None:
        return plans[0]
    budget = banded.borders_of(job).least(int(free * HEADROOM), job.device)
    # No pass holds 32 of its widest activations, so there is mostly no need to count.
    if 32 * plans[0].samples * job.widest(job.chunks(not cache, plans[0].span)) * job.dtype.itemsize < budget:
        return plans[0]
    return _first_within(job, plans, given, cache, budget)[0]


def _first_within(
    job: Job, plans: list[Plan], given: tuple[int, ...], cache: Cache | None, budget: int
) -> tuple[Plan, int]:
    """The first plan within the budget and its peak; failing that, the leanest."""
    for plan in plans:
        try:
            return plan, banded.peak(job, plan, given, cache, budget)
        except OverLimit:
            continue
    best: tuple[Plan, float] = plans[-1], math.inf
    for plan in reversed(plans):
        try:
            best = plan, banded.peak(job, plan, given, cache, best[1] - 1)
        except OverLimit:
            continue
    return best[0], int(best[1])


def _plans(job: Job, cache: Cache | None, streaming: bool) -> Iterator[Plan]:
    """From fast to lean."""
    cpu = job.device.type == "cpu" and not torch.is_grad_enabled()
    band = CPU_BAND if cpu else LARGE_BAND * job.dtype.itemsize
    spans = [1]
    if job.timing.free and not streaming:
        if cpu:
            spans.insert(0, _span(job))
        if cache is None:  # A clip in one chunk needs no cache, only a few rows of every frame.
            spans.append(job.shape[2])
    widest = job.widest(job.chunks(not cache, spans[0])) * job.dtype.itemsize
    together = streaming or cache is not None or mixes_samples(job)
    samples = job.shape[0] if together else max(1, min(job.shape[0], (16 if cpu else 1) * band // widest))
    # Speed must not cost more memory than the plain pass would take.
    band = min(band, max(samples * widest // 8, USUAL_FLOOR)) if cpu else band
    weight_limit = samples * widest
    while True:
        for span in spans:
            yield Plan(samples, span, band, weight_limit)
        if not band:
            return
        samples = samples if together else 1
        band = min(band, widest) // (2 if band >= CPU_BAND // 2 else 4) if band > SMALL_BAND else 0
        weight_limit = min(weight_limit, 64 * band)


def _span(job: Job) -> int:
    """Each chunk prepares its weights and reads its history anew, so wide models gain from many frames in one."""
    per_pixel, channels = job.widths
    if channels < 256:
        return 1
    thinnest = winograd.TILE * job.timing.factor * job.latent_sides[1] * job.factor * per_pixel * 4
    return min(MAX_SPAN, max(1, int(2 * CPU_BAND // thinnest), 4 * channels // math.prod(job.latent_sides)))


def mixes_samples(job: Job) -> bool:
    return any(isinstance(m, nn.BatchNorm2d) and m.training for module in job.modules for m in module.modules())
