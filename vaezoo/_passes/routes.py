"""Decides between the plain and the banded route, and checks what comes out."""

import functools
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .._cache import Cache
from .._errors import PrecisionError, UsageError
from .._layers.direct import avoids_conv3d
from .._layers.leaves import autocasts, has_hooks, is_eager, is_hooked
from .._recompute import with_deferred_gradient
from . import banded, plain, planner
from .job import Job

MAX_ELEMENTS = 1 << 31
"""Many kernels index with 32 bits."""


def run(job: Job, x: Tensor, cache: Cache | None = None) -> tuple[Tensor, Cache | None]:
    """The pass over `x`. With a `cache` it continues a stream and returns the next one."""
    if torch.compiler.is_compiling():
        return torch.compiler.disable(run)(job, x, cache) if _demands_bands(job) else plain.run(job, x, cache)
    weights = [p for module in job.modules for p in module.parameters() if p.requires_grad]
    wanted = torch.is_grad_enabled() and bool(weights or any(t.requires_grad for t in (x, *(cache or {}).values())))
    with torch.set_grad_enabled(wanted):
        if wanted and cache is None and len(x) > 1 and _too_large(job, x, cache) and not planner.mixes_samples(job):
            one = job._replace(shape=(1, *job.shape[1:]), output_shape=(1, *job.output_shape[1:]))
            y = torch.cat([run(one, sample)[0] for sample in x.split(1)])
        elif not _in_bands(job, x, cache):
            y, cache = plain.run(job, x, cache)
        elif wanted and (job.options.max_memory is not None or job.options.group is not None):
            y, cache = _deferred(job, x, cache, weights)
        elif wanted:  # The plain loop around banded chunks can still checkpoint each of them.
            y, cache = plain.run(job._replace(step=functools.partial(_banded_step, job), compiled=None), x, cache)
        else:
            y, cache = banded.run(job, planner.choose(job, tuple(x.shape), cache), x, cache)
    _check_finite(job, x, y)
    return y, cache


def stream(job: Job, x: Tensor) -> Iterator[Tensor]:
    """The pass over `x`, chunk by chunk. Errors in the options are raised at once."""
    lean = job.options.max_memory is not None or job.options.group is not None
    if lean and torch.is_grad_enabled() and x.requires_grad:
        raise UsageError("A stream with max_memory or group records no gradient. Detach the latents, or use decode.")
    if (lean or not torch.is_grad_enabled()) and _in_bands(job, x, None):
        with torch.no_grad():
            parts = banded.stream(job, planner.choose(job, tuple(x.shape), None, streaming=True), x)
    else:
        parts = _steps(job, x)
    return (_check_finite(job, x, y) for y in parts if y.numel())


def estimate(job: Job) -> int:
    with torch.no_grad():
        _refuse_block_hooks(job)
        return banded.peak(job, planner.choose(job, job.shape, None), job.shape, None)


def _steps(job: Job, x: Tensor) -> Iterator[Tensor]:
    chunks = job.chunks(True, 1)
    cache: Cache | None = {} if len(chunks) > 1 else None
    for chunk in chunks:
        part, shape = job.take(x, chunk), list(job.output_shape)
        if x.ndim == 5:
            shape[2] = max(0, min(chunk.output_frames, shape[2] - chunk.output_start))
        y, cache = run(job._replace(shape=tuple(part.shape), output_shape=tuple(shape)), part, cache)
        yield y


def _demands_bands(job: Job) -> bool:
    options = job.options
    return options.max_memory is not None or options.wrap is not None or options.group is not None


def _in_bands(job: Job, x: Tensor, cache: Cache | None) -> bool:
    if _demands_bands(job):
        _refuse_block_hooks(job)
        return True
    if not is_eager(x) or _hooked_block(job) is not None:
        return False
    if _too_large(job, x, cache):
        return True
    if torch.is_grad_enabled():
        return False
    if job.compiled is None and not autocasts(job.device) and all(map(_is_ordinary, _modules(job))):
        return True
    free = planner.free_memory(job.device)
    return free is not None and (12 if x.ndim == 5 else 6) * _widest(job, x, cache) * job.dtype.itemsize > free


def _widest(job: Job, x: Tensor, cache: Cache | None) -> int:
    """About the elements of the plain route's largest tensor. In a clip, that has two frames of history."""
    history = 2 if x.ndim == 5 and (cache or job.shape[2] > 1) else 0
    return len(x) * job.widest(plain.chunks_of(job, not cache), history)


def _too_large(job: Job, x: Tensor, cache: Cache | None) -> bool:
    stacks = x.ndim == 5 and avoids_conv3d(job.device, job.dtype)
    return _widest(job, x, cache) * (3 if stacks else 1) >= MAX_ELEMENTS


def _banded_step(job: Job, x: Tensor, cache: Cache | None) -> tuple[Tensor, Cache | None]:
    frames = [job.timing.total(job.direction, x.shape[2], not cache)] if x.ndim == 5 else []
    sides = [n * (job.factor if job.direction == "decode" else 1) for n in job.latent_sides]
    part = job._replace(shape=tuple(x.shape), output_shape=(*job.output_shape[:2], *frames, *sides))
    return banded.run(part, planner.choose(part, part.shape, cache), x, cache)


def _modules(job: Job) -> Iterator[nn.Module]:
    return (m for module in job.modules for m in module.modules())


def _is_ordinary(module: nn.Module) -> bool:
    """Whether nobody can tell bands from one call: a hook or a wrapper expects the whole tensor, once."""
    ours = type(module).__module__.startswith(("vaezoo.", "torch.nn.modules.")) and not is_hooked(module)
    return ours and getattr(module, "padding_mode", "zeros") == "zeros" and module._compiled_call_impl is None


def _hooked_block(job: Job) -> nn.Module | None:
    """A block whose hooks or wrapper would be handed `Rows`. Leaves are only ever called on tensors."""
    for module in _modules(job):
        if any(type(m).__module__.startswith("vaezoo.") and m._modules for m in module.modules()) and (
            has_hooks(module) or module._compiled_call_impl is not None or hasattr(module, "_orig_mod")
        ):
            return module
    return None


def _refuse_block_hooks(job: Job) -> None:
    if (block := _hooked_block(job)) is not None:
        raise UsageError(
            f"max_memory, wrap and group never form whole activations, but a {type(block).__name__} block is hooked, "
            "sharded or compiled by itself, and expects them. Hook single layers, and compile with vae.compile()."
        )


def _deferred(job: Job, x: Tensor, cache: Cache | None, weights: list[Any]) -> tuple[Tensor, Cache | None]:
    if job.options.group is not None and cache is not None:
        raise UsageError("A step that is split over a group records no gradient. Call it under torch.no_grad().")
    old, new = list(cache or ()), list[str]()

    def flat(job: Job, x: Tensor, *entries: Tensor) -> Sequence[Tensor]:
        y, kept = run(job, x, None if cache is None else dict(zip(old, entries)))
        new[:] = new or list(kept or ())
        return [y, *((kept or {})[key] for key in new)]

    whole = job._replace(options=job.options._replace(max_memory=None, group=None))
    inputs = [x, *(cache or {}).values()]
    y, *entries = with_deferred_gradient(lambda *t: flat(job, *t), lambda *t: flat(whole, *t), inputs, weights)
    return y, None if cache is None else dict(zip(new, entries))


def _check_finite(job: Job, x: Tensor, y: Tensor) -> Tensor:
    """float16 ends at 65504, which trained models exceed. The result would be a black picture."""
    if y.dtype != torch.float16 or y.is_meta or not y.numel() or not is_eager(y):
        return y
    if (y.is_cuda and torch.cuda.is_current_stream_capturing()) or _is_finite(y) or not _is_finite(x):
        return y
    message = f"The activations overflowed float16 in {job.direction}. Run the model in bfloat16 or float32."
    if not (y.requires_grad and job.modules[0].training):
        raise PrecisionError(message)
    warnings.warn(message, RuntimeWarning, stacklevel=2)  # In training a gradient scaler skips the step.
    return y


def _is_finite(x: Tensor) -> bool:
    return bool(torch.stack(torch.aminmax(x.detach())).isfinite().all())
