"""Gradients of a scan that autograd did not record: the backward pass goes through its chunks from the last on.

Each chunk is run again from the cache before it, and hands that cache's gradient to the chunk before. The rerun must
equal the forward pass. Whatever would make it differ raises an error instead.
"""

import contextlib
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._cache import Cache
from .._chunking import Chunk
from .._errors import RerunError
from .._kernels.devices import RandomState
from . import execute, plan
from .execute import Mode
from .layers import layers_of
from .model import Call
from .request import Reverse, Route
from .schedule import borders_to_keep

SAMPLED_SIDE = 4
"""Of each frame of the output, a grid of about this many rows and columns is kept to check the rerun."""


class Unchanged:
    """What the model was like in the forward pass. Calling it raises if a rerun would see something else."""

    def __init__(self, call: Call) -> None:
        self._layers, self._versions = call.layers, _versions(call)
        self._call = call

    def __call__(self, *_: object) -> None:
        now = _versions(self._call)
        if changed := [name for name, version in self._versions.items() if now.get(name) != version]:
            raise _cannot_rerun(f"{changed[0]} was changed after the forward pass")
        if layers_of(self._layers.roots).state != self._layers.state:
            raise _cannot_rerun("its layers, hooks, adapters or training mode were changed after the forward pass")


class _Item(NamedTuple):
    """One chunk of some samples."""

    call: Call
    chunk: Chunk
    x: Tensor
    """The whole input of those samples."""
    random_state: RandomState | None = None


class Sweep:
    """For one call, or for all the pieces of a stream. The scan tells it of each chunk, and attaches its results."""

    def __init__(self, call: Call, route: Route, cache: Cache | None = None) -> None:
        self._call, self._route, self._reverse = call, route, route.reverse
        self._mode, self._unchanged = Mode.current(call.request.device), Unchanged(call)
        self._start = cache and {key: entry.detach() for key, entry in cache.items()}
        self._items, self._snapshots, self._carried = list[_Item](), dict[int, Cache](), Cache()
        self._attached, self._token, self._borders = 0, list[Tensor](), set[int]()
        self.trainables = {id(tensor): tensor for tensor in call.layers.tensors if tensor.requires_grad}
        """The weights, and what hooks have brought in."""
        if self._reverse is not None and self._reverse.keeps_snapshots:
            count = len(call.request.chunks(route.span))
            self._borders = {*borders_to_keep(count, self._reverse.snapshots), count - 1} - {0}

    def before(self, call: Call, chunk: Chunk, x: Tensor, cache: Cache | None) -> bool:
        """Note a chunk that is about to run. True if `cache` is now a snapshot, which must not be written over."""
        survey = call.layers.survey
        draws = survey.random_layer is not None or bool(survey.slow_layers)
        self._items.append(_Item(call, chunk, x.detach(), RandomState.of(call.request.device) if draws else None))
        return len(self._items) - 1 in self._borders and self._keep(len(self._items) - 1, cache)

    def attach(self, call: Call, x: Tensor, given: Cache, y: Tensor | None, cache: Cache) -> tuple[Any, Cache]:
        """The results of the chunks since the last call of this, with a gradient. `given` is the cache before them."""
        span, self._attached = range(self._attached, len(self._items)), len(self._items)
        inputs = [x, *call.conditions.values(), *given.values(), *self.trainables.values(), *self._token]
        if not any(tensor.requires_grad for tensor in inputs):
            return y, cache
        versions = [(tensor.detach(), _version(tensor)) for tensor in (x, *given.values())]
        sample, keys, old_keys = None if y is None else _sample(y), list(cache), list(given)
        weights, sources = list(self.trainables.values()), [t.detach() for t in inputs[: 1 + len(call.conditions)]]

        def backward(needed: Sequence[bool], token: Any, grad: Any, *cache_grads: Any) -> list[Tensor | None]:
            if any(_version(tensor) != version for tensor, version in versions):
                raise _cannot_rerun("its input was changed in place after the forward pass")
            self._check(weights)
            if token is None:  # No later piece has a gradient.
                self._carried = {key: value for key, value in zip(keys, cache_grads) if value is not None}
            with _copied_buffers(call):
                found = self._go_back(call, span, sources, needed, weights, grad, sample)
            old = [self._carried.get(key) for key in old_keys]
            if not span.start:
                self._carried, self._snapshots = {}, {}
            onward = [torch.empty(0, device="cpu")] * bool(span.start)
            return [*found[: len(sources)], *old, *found[len(sources) :], *onward][: len(needed)]

        results = [torch.empty(0, device="cpu"), x.new_empty(0) if y is None else y, *cache.values()]
        token, output, *entries = _Attached.apply(backward, results, *inputs)
        self._token = [token] if call.request.streams else []
        return None if y is None else output, dict(zip(keys, entries))

    def close(self) -> None:
        """No piece follows. The last one's node refers to this object, which must not refer to it in turn."""
        self._token = []

    def _check(self, weights: list[Tensor]) -> None:
        if torch.is_grad_enabled():
            raise RerunError(f"A call whose backward pass runs the model again has no second derivative. {_ADVICE}")
        if (layer := self._call.layers.survey.random_layer) is not None and self._route.bands is not None:
            raise _cannot_rerun(f"{layer} drops values at random, and the forward pass ran in bands")
        if any(weight._backward_hooks for weight in weights):
            raise _cannot_rerun("a weight has a gradient hook, which would then run twice")
        self._unchanged()

    def _planned(self, call: Call) -> Reverse:
        if self._reverse is None:
            is_fixed = call.request.streams or call.layers.survey.random_layer is not None
            # A stream's latest steps have its largest cache.
            call = (
                max((item.call for item in self._items[-3:]), key=lambda call: call.request.shape)
                if call.request.streams
                else call
            )
            with self._mode.entered():
                room = plan.room_of(call.request)
                self._reverse = plan.reverse(
                    call, room, self._route if is_fixed else None, len(self._items) if is_fixed else None
                )
            if (budget := call.request.options.max_memory) is not None and self._reverse.peak > budget:
                problem = plan.too_small(budget, self._reverse.peak, call.request, backward=True)
                warnings.warn(f"{problem} The backward pass takes that much.", RuntimeWarning, stacklevel=2)
        return self._reverse

    def _go_back(
        self,
        call: Call,
        span: range,
        sources: list[Tensor],
        needed: Sequence[bool],
        weights: list[Tensor],
        grad: Any,
        sample: Any,
    ) -> list[Any]:
        """The gradients of `sources`, which are the input and the conditions, and of `weights`."""
        reverse, request = self._planned(call), call.request
        sources = [source.detach().requires_grad_(need) for source, need in zip(sources, needed)]
        leaves = [tensor for tensor in (*sources, *weights) if tensor.requires_grad]
        ungrouped = replace(request, options=request.options._replace(group=None))
        call = call._replace(request=ungrouped, conditions=dict(zip(call.conditions, sources[1:])))
        size, totals = reverse.step.samples or request.shape[0], dict[int, Tensor]()
        for group, first in enumerate(range(0, request.shape[0], size)):
            samples, items = slice(first, first + size), self._items
            if not request.streams:
                items = self._cut_anew(call.of_samples(first, size), sources[0][samples], reverse.step.span, group)
                span = range(len(items))
            end = request.emitted_frames if len(span) > 1 else None
            seeds = _Seeds(*(None if t is None else t[samples] for t in (grad, sample)), end)  # type: ignore[call-arg]
            for index in reversed(span):
                cache = self._cache_before(items, index, reverse)
                with torch.enable_grad():
                    some = call.of_samples(first, size)
                    x = sources[0][samples] if size < request.shape[0] else sources[0]
                with _drawing(items[index]):
                    found, self._carried = execute.differentiate(
                        some,
                        reverse.step,
                        items[index].chunk,
                        x,
                        cache,
                        self._carried,
                        seeds,
                        leaves,
                        self._mode.casting,
                    )
                _accumulate(totals, leaves, found)
                del found
        return [totals.get(id(tensor)) for tensor in (*sources, *weights)]

    def _cut_anew(self, call: Call, x: Tensor, span: int, group: int) -> list[_Item]:
        """The chunks of one group of samples. The forward pass may have cut them otherwise, if it drew nothing."""
        chunks = call.request.chunks(span)
        states = [item.random_state for item in self._items[group * len(chunks) :]] + [None] * len(chunks)
        return [_Item(call, chunk, x, state) for chunk, state in zip(chunks, states)]

    def _cache_before(self, items: list[_Item], index: int, reverse: Reverse) -> Cache | None:
        """Rebuilt from the nearest snapshot, with new ones on the way. Its own snapshot is used up."""
        self._snapshots = {border: kept for border, kept in self._snapshots.items() if border <= index}
        start, device = max(self._snapshots, default=0), self._call.request.device
        kept = self._snapshots.pop(index) if start == index > 0 else self._snapshots.get(start, self._start)
        if kept is None and len(items) == 1 and items[0].call.request.cache is None:
            return None
        cache: Any = {key: entry.to(device) for key, entry in (kept or {}).items()}
        del kept
        borders = {start + n for n in borders_to_keep(index - start + 1, reverse.snapshots - len(self._snapshots))}
        for position in range(start, index):
            call, chunk, x, _ = item = items[position]
            shared = position == start or (position in borders and self._keep(position, cache))
            with execute.running(call, reverse.advance), self._mode.casting(), _drawing(item):
                part = call.request.take(x, chunk)
                cache = execute.run_chunk(call, reverse.advance, chunk._replace(last=False), part, cache, not shared)[1]
        return cache

    def _keep(self, border: int, cache: Any) -> bool:
        place = "cpu" if self._call.request.offload and self._call.request.device.type != "meta" else None
        self._snapshots[border] = {key: entry.to(place) for key, entry in cache.items()}
        return True


class _Seeds:
    """Hands out the gradient of each chunk's output, from the last chunk on, and checks the output's values."""

    def __init__(self, grad: Tensor | None, sample: Tensor | None, end: int | None) -> None:
        self._grad, self._sample, self._end = grad, sample, end
        """`end` is the number of frames before cropping. None if there is one chunk."""

    def __call__(self, y: Tensor) -> Tensor | None:
        grad, sample = self._grad, self._sample
        if grad is None or sample is None:
            return None
        if y.ndim == 5 and self._end is not None:
            self._end -= y.shape[2]
            grad, sample = (t[:, :, self._end : self._end + y.shape[2]] for t in (grad, sample))
        inside = tuple(slice(size) for size in grad.shape)
        tolerance = 1e-3 if y.itemsize >= 4 and y.is_cpu else 0.1
        if (
            not y.is_meta
            and not sample.is_meta
            and (_sample(y[inside]).to(sample.device) - sample).norm() > tolerance * sample.norm()
        ):
            raise _cannot_rerun("it now gives other values than in the forward pass")
        if grad.shape == y.shape:
            return grad.to(y)
        whole = torch.zeros_like(y)
        whole[inside] = grad
        return whole


class _Attached(torch.autograd.Function):
    """Gives `results`, which were computed without autograd, the function `backward` as their derivative."""

    @staticmethod
    def forward(ctx: Any, backward: Callable[..., Any], results: list[Tensor], *inputs: Tensor) -> tuple[Tensor, ...]:
        ctx.go_back = backward
        ctx.set_materialize_grads(False)
        return tuple(result.detach() for result in results)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, None, *ctx.go_back(ctx.needs_input_grad[2:], *grads)


def _accumulate(totals: dict[int, Tensor], leaves: Sequence[Tensor], grads: Sequence[Tensor | None]) -> None:
    for leaf, grad in zip(leaves, grads):
        if grad is not None:  # The first is copied, since autograd may give two leaves the same tensor, or a view.
            totals[id(leaf)] = totals[id(leaf)].add_(grad) if id(leaf) in totals else grad.clone()


def _drawing(item: _Item) -> Any:
    return contextlib.nullcontext() if item.random_state is None else item.random_state.restored()


@contextlib.contextmanager
def _copied_buffers(call: Call) -> Iterator[None]:
    """A batch norm in training mode has already updated its statistics. It may update copies now."""
    owners = (module for _, module in call.layers.modules() if module.training)
    buffers = [(module, name, value) for module in owners for name, value in module.named_buffers(recurse=False)]
    for module, name, value in buffers:
        setattr(module, name, value.clone())
    try:
        yield
    finally:
        for module, name, value in buffers:
            setattr(module, name, value)


def _sample(y: Tensor) -> Tensor:
    rows, columns = (max(1, side // SAMPLED_SIDE) for side in y.shape[-2:])
    return y.detach()[:, :4, ..., rows // 2 :: rows, columns // 2 :: columns].to(torch.float32, copy=True)


def _version(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def _versions(call: Call) -> dict[str, tuple[int, int]]:
    named = (pair for name, root in call.layers.roots.items() for pair in root.named_parameters(name))
    return {name: (id(weight), _version(weight)) for name, weight in named}


_ADVICE = "To have autograd record the call instead, use decode or encode, with no max_memory or a larger one."


def _cannot_rerun(cause: str) -> RerunError:
    return RerunError(f"The backward pass of this call runs the model again, but {cause}. {_ADVICE}")
