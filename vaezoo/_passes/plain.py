"""The plain route: the step on whole tensors, chunk after chunk. Autograd, compilers and hooks see just that."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from .._cache import Cache
from .._layers.leaves import may_overwrite
from .._recompute import recompute
from .job import Canvas, Chunk, Job

TRAINING_SPAN = 2
"""Latent frames per chunk when gradients are recorded: half as many chunk borders to keep as with 1."""


def chunks_of(job: Job, first: bool) -> list[Chunk]:
    # A compiled step always gets the smallest chunks, so that no clip length makes a new shape.
    span = TRAINING_SPAN if torch.is_grad_enabled() and job.compiled is None else 1
    return job.chunks(first, span)


def scan(job: Job, x: Tensor, cache: Cache | None, chunks: list[Chunk]) -> Iterator[tuple[Tensor, Cache | None]]:
    """Each chunk's output, and the cache after it. A `cache` of None is the caller's word that it wants none."""
    keep, step = cache is not None, job.compiled or job.step
    if not keep and (len(chunks) > 1 or (job.compiled is not None and x.ndim == 5 and job.shape[2] > 1)):
        cache = {}
    for chunk in chunks:
        part = job.take(x, chunk).to(job.device, job.dtype)
        if job.compiled is not None:
            part = _for_compiler(part, cache)
        # The last chunk's backward pass comes first, so dropping its activations would save nothing.
        if job.checkpointing and torch.is_grad_enabled() and (keep or not chunk.last):
            y, cache = recompute(step, part, cache=cache, offload=job.offload)
        else:
            y, cache = step(part, cache=cache)
        yield y, cache


def run(job: Job, x: Tensor, cache: Cache | None) -> tuple[Tensor, Cache | None]:
    chunks = chunks_of(job, not cache)
    if cache is None and x.ndim == 5 and not torch.compiler.is_compiling():
        chunks = _in_lockstep(job, chunks)
    device = job.options.output_device
    canvas, outputs, kept = None, [], None
    for chunk, (y, kept) in zip(chunks, scan(job, x, cache, chunks)):  # noqa: B007
        if len(chunks) > 1 and may_overwrite(y):
            canvas = canvas or Canvas(job.output_shape, device or y.device)
            canvas.write(y, frame=chunk.output_start)
        else:
            outputs.append(y if device is None else y.to(device))
    y = canvas.result() if canvas else outputs[0] if len(outputs) == 1 else torch.cat(outputs, 2)
    for axis in range(2, y.ndim):
        if y.shape[axis] != job.output_shape[axis]:
            y = y.narrow(axis, 0, job.output_shape[axis])
    return y.contiguous(), None if cache is None else kept


def _for_compiler(part: Tensor, cache: Cache | None) -> Tensor:
    # A slice keeps the clip's strides, so a new clip length would recompile the step.
    part = part.clone(memory_format=torch.contiguous_format)
    for tensor in (part, *(cache or {}).values()):
        torch._dynamo.mark_static(tensor, list(range(1, tensor.ndim - 2)))
    return part


def _in_lockstep(job: Job, chunks: list[Chunk]) -> list[Chunk]:
    """Blocks sharded by FSDP communicate in every chunk, so a rank with a short clip runs spare ones and crops them."""
    distributed: Any = torch.distributed
    if not (distributed.is_available() and distributed.is_initialized()):
        return chunks
    meshes = [p.device_mesh for module in job.modules for p in module.parameters() if hasattr(p, "device_mesh")]
    if not meshes:
        return chunks
    count = torch.tensor(len(chunks), device=meshes[0].device_type)
    for group in meshes[0].get_all_groups():
        distributed.all_reduce(count, distributed.ReduceOp.MAX, group)
    frames = job.timing.later(job.direction)
    output = job.timing.output(job.direction, frames, False)
    while len(chunks) < int(count):
        end = chunks[-1]
        spare = Chunk(end.start + end.frames, frames, end.output_start + end.output_frames, output, True)
        chunks = [*chunks[:-1], end._replace(last=False), spare]
    return chunks
