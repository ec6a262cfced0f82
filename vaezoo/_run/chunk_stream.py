"""`decode_stream` of an iterable: one step for each chunk of latents, as it comes."""

import contextlib
import sys
from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor

from .. import _shapes
from .._cache import Cache
from . import attempts
from .call import Call
from .execute import Result
from .plan import choose, preferred
from .request import Plan
from .scan import scan_stream
from .steps import Steps, step
from .sweep import Sweep


def decode_chunks(steps: Steps, chunks: Iterable[Tensor], size: Sequence[int] | None) -> Iterator[Tensor]:
    """The frames of each step that gives some, cropped to the caller's `size` of the whole clip."""
    runner = _StepRunner()
    frames_given = 0
    try:
        for y in _outputs(steps._replace(streams=True, run=runner.run), chunks):
            piece = _cropped(y, size, frames_given)
            frames_given += piece.shape[2]
            if piece.shape[2]:
                yield piece.contiguous()
    finally:
        runner.close()


def _outputs(steps: Steps, chunks: Iterable[Tensor]) -> Iterator[Tensor]:
    cache: Cache = {}
    z = None
    for z in chunks:
        y, cache = step(steps, z, cache, last=False)
        yield y
    if z is not None:
        yield step(steps, z[:, :, :0], cache, last=True)[0]


def _cropped(y: Tensor, size: Sequence[int] | None, frames_given: int) -> Tensor:
    if size is None:
        return y
    *frames, height, width = _shapes.checked_size(size, (0, 0, sys.maxsize, *y.shape[3:]))
    if frames:
        y = y[:, :, : frames[0] - frames_given]
    return y[..., :height, :width]


def _has_no_room_for_two_caches(call: Call) -> bool:
    request = call.request
    return bool(request.cache) and (bool(request.parked_entries) or preferred(call).parks)


class _StepRunner:
    """Runs the steps of one stream. They share one sweep, so that none has to keep its cache for the backward pass."""

    def __init__(self) -> None:
        self._sweep: Sweep | None = None

    def run(self, call: Call, z: Tensor, cache: Cache) -> Result:
        if self._sweep is not None:  # The cache depends on earlier steps, even if this chunk needs no gradient.
            call = call.with_request(gradients="needed")
        elif call.request.gradients == "none" and _has_no_room_for_two_caches(call):
            call = call.with_request(overwrites_cache=True)  # That costs the step its second attempt.
        plan = choose(call)
        if self._sweep is None and plan.gradients == "swept":
            self._sweep = Sweep(call, plan, cache)
        return attempts.run(call, plan, lambda call, plan: self._attempt(call, plan, z, cache))

    def close(self) -> None:
        if self._sweep is not None:
            self._sweep.close()

    def _attempt(self, call: Call, plan: Plan, z: Tensor, cache: Cache) -> Result:
        pieces: list[Tensor] = []
        next_cache = None
        with contextlib.nullcontext() if self._sweep is None else self._sweep.forgetting_on_failure():
            for y, next_cache in scan_stream(call, plan, z, cache, self._sweep):  # noqa: B007
                if y is not None:
                    pieces.append(y)
            if len(pieces) > 1:
                return torch.cat(pieces, 2), next_cache
        return pieces[0] if pieces else None, next_cache
