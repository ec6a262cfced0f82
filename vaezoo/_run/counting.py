"""What the memory estimates of both routes share: which chunks of a clip have to be counted."""

import math
from collections.abc import Callable, Sequence

from .._cache import Cache
from .._chunking import Chunk
from .request import Request

Shapes = dict[str, tuple[int, ...]]
"""Those of a cache's entries."""
MARGIN, SMALL_TENSORS = 1.03, 16 << 10
"""For what the count leaves out: scales for each channel, index tables, and the odd bytes of each allocation."""


def peak_over_chunks(
    request: Request,
    chunks: Sequence[Chunk],
    samples: int,
    shapes: Shapes,
    count: Callable[[Chunk, Shapes, float], tuple[Shapes, int]],
    limit: float = math.inf,
) -> int:
    """The most bytes of any chunk. `count(chunk, cache, limit)` gives the next cache and the peak of one."""
    regular, settling = sum(chunk.frames > 0 for chunk in chunks), request.timing.settling(request.direction)
    settled = next((i for i, chunk in enumerate(chunks) if chunk.start > settling), regular)
    # Once the cache has settled, each chunk costs what the one before it did, plus the same growth of the cache.
    skipped = range(settled + 1, regular - 2 if request.timing.grows else regular - 1)
    most, before = 0, shapes
    for i, chunk in enumerate(chunks):
        if i not in skipped:
            padding = 2 * math.prod(request.chunk_shape(chunk, samples)) * request.dtype.itemsize * request.pads(chunk)
            before, (shapes, size) = shapes, count(chunk, shapes, (limit - SMALL_TENSORS) / MARGIN - padding)
            most = max(most, size + padding)
        elif i == skipped.start and request.timing.grows:
            growth = {key: (shape[2] - before[key][2]) * len(skipped) for key, shape in shapes.items()}
            shapes = {key: (*shape[:2], shape[2] + growth[key], *shape[3:]) for key, shape in shapes.items()}
    return int(most * MARGIN) + SMALL_TENSORS


def shapes_of(cache: Cache | None) -> Shapes:
    return {key: tuple(entry.shape) for key, entry in (cache or {}).items()}
