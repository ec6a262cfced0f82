"""The whole route: the step on whole tensors, chunk after chunk. Autograd, compilers and hooks on blocks see this."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from .._bands.graph import LazyMap, rowwise
from .._bands.tally import Tally
from .._cache import Cache
from .._chunking import Chunk
from .._kernels.tensors import is_traced, may_overwrite
from .._ops.blocks import recompute
from .._ops.carry import Reusable
from . import compiling, ranks
from .counting import Shapes, peak_over_chunks, shapes_of
from .output import OutputBuffer, cropped
from .request import Request

TRAINING_SPAN = 2
"""Latent frames per chunk when gradients are recorded: half as many chunk borders to keep as with 1."""


def chunks_of(request: Request) -> list[Chunk]:
    # A compiled step always gets the same chunks, so that no clip length makes a new shape.
    training = torch.is_grad_enabled() and request.compiled_step is None
    return request.chunks(max(request.timing.span, TRAINING_SPAN if training else 1))


def run(request: Request, x: Tensor, cache: Cache | None) -> tuple[Tensor, Cache | None]:
    chunks = chunks_of(request)
    if cache is None and x.ndim == 5 and not is_traced():
        chunks = ranks.in_lockstep(request, chunks)
    buffer, outputs, frame, kept = None, [], 0, None
    for y, kept in scan(request, x, cache, chunks):  # noqa: B007
        if y is not None and len(chunks) > 1 and may_overwrite(y):
            buffer = buffer or OutputBuffer.for_pieces(request, y.shape, y.dtype, request.output_frames)
            buffer.write(y, frame=frame)
            frame += y.shape[2]
        elif y is not None:
            outputs.append(y.to(request.options.output_device or y.device))
        del y
    if kept is not None and cache is not None:
        for key in kept:  # One at a time, so that the cache is never there twice.
            kept[key] = kept[key].contiguous()
    if buffer is None and outputs:
        return cropped(request, outputs[0] if len(outputs) == 1 else torch.cat(outputs, 2), request.output_frames), kept
    return buffer and buffer.tensor, kept  # type: ignore[return-value]


def stream(request: Request, x: Tensor) -> Iterator[Tensor]:
    """Each chunk's output as soon as it is done."""
    left = request.output_frames
    for y, _ in scan(request, x, None, request.chunks(1)):
        if y is not None:
            y = cropped(request, y, left)
            left -= y.shape[2] if y.ndim == 5 else 0
            yield y


def scan(request: Request, x: Tensor, cache: Cache | None, chunks: list[Chunk]) -> Iterator[tuple[Any, Cache | None]]:
    """Each chunk's output, or None if it has no frames, and the cache after it.

    A `cache` of None asks for none back.
    """
    wanted, step = cache is not None and not request.ends, request.compiled_step or request.step
    if cache is None and (
        len(chunks) > 1 or (request.compiled_step is not None and x.ndim == 5 and request.shape[2] > 1)
    ):
        cache = {}
    reuses = len(chunks) > 1 and _reuses_cache(request) and may_overwrite(x)
    for i, chunk in enumerate(chunks):
        part, keywords = request.take(x, chunk).to(request.device, request.dtype), request.keywords(chunk)
        if request.compiled_step is not None:
            part = compiling.as_input(part, cache, request.timing.growing_entries)
        if reuses and i and cache:
            cache.update({key: Reusable(entry, wanted or not chunk.last) for key, entry in cache.items()})
        # The last chunk's backward pass comes first, so dropping its activations would save nothing.
        if request.checkpointing and torch.is_grad_enabled() and (wanted or not chunk.last):
            y, cache = recompute(step, part, cache=cache, offload=request.offload, **keywords)
        else:
            y, cache = step(part, cache=cache, **keywords)
        del part
        yield y, cache if wanted else None
        del y


def _reuses_cache(request: Request) -> bool:
    """Writing each entry over its predecessor halves the cache's memory, but nobody else may see the entries."""
    return not is_traced() and request.compiled_step is None and request.survey.opaque is None


def peak(request: Request, cache: Cache | None) -> int:
    """The most bytes that `run` holds without gradients."""
    chunks, wanted = chunks_of(request), cache is not None and not request.ends

    def count(chunk: Chunk, shapes: Shapes, limit: float) -> tuple[Shapes, int]:
        tally, own = Tally(request.device, request.selection.backend), not chunk.first
        blank = torch.empty(0, device="meta")  # Marks a map that is the caller's, and is not counted.
        old: Any = {
            key: LazyMap(tally, shape, request.dtype, tensor=None if own else blank) for key, shape in shapes.items()
        }
        old = {key: Reusable(entry, wanted or not chunk.last) for key, entry in old.items()} if own else old
        x = LazyMap(tally, request.chunk_shape(chunk, request.shape[0]), request.dtype, tensor=blank)
        streams = cache is not None or len(chunks) > 1
        new = request.step(
            rowwise(torch.clone, x, shape=x.shape), cache=old if streams else None, **request.keywords(chunk, True)
        )[1]
        return shapes_of(new), tally.peak

    return peak_over_chunks(request, chunks, request.shape[0], shapes_of(cache), count)
