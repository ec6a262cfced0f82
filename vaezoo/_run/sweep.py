"""Gradients of a scan that autograd did not record: the backward pass goes through its chunks from the last on.

Each chunk runs again from the cache before it, and hands that cache's gradient to the chunk before. In autograd's
graph, each result that the caller gets is one node, a `_Piece`. A stream's pieces are chained, so autograd reaches
them from the last to the first.
"""

import contextlib
import warnings
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._cache import Cache
from .._chunking import Chunk
from .._errors import RerunError, UsageError, cannot_rerun
from .._kernels import torch_private
from .._kernels.devices import RandomState
from .._kernels.tensors import overlap
from .._ops.witness import Witness
from . import backward, backward_plans, execute, limits, rerun
from .cache_snapshots import CacheSnapshots
from .call import Call
from .execute import Result
from .output import position_in_result
from .request import BackwardPlan, Plan
from .schedule import borders_to_keep
from .thread_mode import ThreadMode

USUAL_PIXEL = 0.25
"""A grey region has values near 0, but the rounding errors of pixels of this size."""


class _NotedChunk(NamedTuple):
    """What it takes to run one chunk of some samples again."""

    call: Call
    chunk: Chunk
    x: Tensor
    """The whole input of those samples."""
    random_state: RandomState | None

    def drawing_again(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext() if self.random_state is None else self.random_state.restored()


@dataclass(eq=False)
class _Piece:
    """One result that the caller got. Its node's inputs are `sources`, the given cache, `weights` and a link."""

    call: Call
    chunks: range
    """The numbers of the noted chunks that made it."""
    sources: list[Tensor]
    """The input and the conditions."""
    given_cache: Cache
    versions: list[int]
    """The versions of `sources` and of the given cache's entries."""
    weights: list[Tensor]
    """The trainable tensors that no earlier piece has as inputs."""
    next_cache_keys: list[str]
    output_sample: Tensor | None
    is_first: bool
    """False if the piece has a link to an earlier one."""


class _Attached(NamedTuple):
    """What the pieces so far cover, and the link from the latest one."""

    chunk_count: int
    weight_count: int
    link: Tensor | None


class Sweep:
    """For one call, or for all the pieces of a stream. The scan notes each chunk here, and has its results attached."""

    def __init__(self, call: Call, plan: Plan, given_cache: Cache | None) -> None:
        if call.request.options.group is not None and given_cache is not None:
            raise UsageError("A step that is split over a group records no gradient. Call it under torch.no_grad().")
        self._layers = call.layers
        self._request = call.request
        self._forward_plan = plan
        self._backward_plan = plan.backward
        self._mode = ThreadMode.current(call.request.device)
        self._model_as_it_was = rerun.ModelAsItWas(call.layers)
        self._witness = Witness(rerun.watched_modules(call.layers))
        self._obstacle: str | None = None
        """Why no backward pass can be right."""

        self._chunks: list[_NotedChunk] = []
        self._snapshots = CacheSnapshots(call.request, None if given_cache is None else _detached(given_cache))
        self._snapshot_borders = self._borders_of_forward_pass()
        self._weights = {id(tensor): tensor for tensor in call.layers.tensors if tensor.requires_grad}
        """The model's trainable weights, and then those that other people's code has brought in."""

        self._attached = _Attached(chunk_count=0, weight_count=0, link=None)
        self._live_pieces = weakref.WeakSet[_Piece]()
        self._is_closed = False
        self._is_freed = False

        self._cache_grads: Cache = {}
        """During a backward pass: the gradient of the cache after the chunk that comes next."""
        self._leaf_grads: dict[int, Tensor] = {}
        """During a backward pass: the sums so far for the weights and the sources, by their ids."""
        self._frees_at_the_end = False

    # The forward pass

    def begin_scan(self, call: Call, plan: Plan, x: Tensor, given_cache: Cache | None) -> Witness:
        """The chunks of `x` follow. Gives the witness under which they must run."""
        survey = call.survey
        if survey.random_layer is not None and plan.bands is not None:
            self._obstacle = f"{survey.random_layer} drops values at random, and the forward pass ran in bands"
        if survey.slow_layers:
            weights = [] if self._chunks else list(self._weights.values())
            self._witness.follows_from([x, *call.conditions.values(), *(given_cache or {}).values(), *weights])
        return self._witness

    def note_chunk(self, call: Call, chunk: Chunk, x: Tensor, cache: Cache | None) -> bool:
        """Notes a chunk that is about to run. True if `cache` is now a snapshot, which must not be written over."""
        survey = call.survey
        if path := rerun.changed_module(self._layers.survey, survey):
            self._obstacle = f"the layers, hooks, adapters or training mode of {path} were changed during the stream"
            self._witness.paths |= rerun.watched_modules(call.layers)
            self._witness.follows_from([x, *self._weights.values()])
        may_draw = survey.random_layer is not None or bool(survey.slow_layers)
        random_state = RandomState.of(call.request.device) if may_draw else None
        number = len(self._chunks)
        self._chunks.append(_NotedChunk(self._compact(call), chunk, x.detach(), random_state))
        if cache is None or number not in self._snapshot_borders:
            return False
        self._snapshots.keep(number, cache)
        return True

    def attach(
        self, call: Call, x: Tensor, given_cache: Cache | None, y: Tensor | None, next_cache: Cache | None
    ) -> Result:
        """`y` and `next_cache`, which the chunks since the last piece gave, with a gradient."""
        before = self._attached
        self._weights |= self._witness.trainables
        sources = [x, *call.conditions.values()]
        given_cache = given_cache or {}
        new_weights = list(self._weights.values())[before.weight_count :]
        link = [] if before.link is None else [before.link]
        inputs = [*sources, *given_cache.values(), *new_weights, *link]
        self._attached = _Attached(len(self._chunks), len(self._weights), before.link)
        if not any(tensor.requires_grad for tensor in inputs):
            return y, next_cache

        piece = _Piece(
            call=self._compact(call),
            chunks=range(before.chunk_count, len(self._chunks)),
            sources=[source.detach() for source in sources],
            given_cache=_detached(given_cache),
            versions=[torch_private.version_of(tensor) for tensor in (*sources, *given_cache.values())],
            weights=new_weights,
            next_cache_keys=list(next_cache or ()),
            output_sample=None if y is None else rerun.output_sample(y),
            is_first=not link,
        )
        self._live_pieces.add(piece)
        results = [_empty_link(), x.new_empty(0) if y is None else y, *(next_cache or {}).values()]
        new_link, output, *entries = _PieceNode.apply(self, piece, results, *inputs)
        self._attached = self._attached._replace(link=new_link)
        attached_cache = None if next_cache is None else dict(zip(next_cache, entries))
        return None if y is None else output, attached_cache

    @contextlib.contextmanager
    def forgetting_on_failure(self) -> Iterator[None]:
        """If the scan inside fails, its chunks and pieces are forgotten, so that it can be tried again."""
        before = self._attached
        try:
            yield
        except RuntimeError:
            del self._chunks[before.chunk_count :]
            self._attached = before
            raise

    def close(self) -> None:
        """No piece follows. The last piece's node refers to this object, which must not refer to the node in turn."""
        self._attached = self._attached._replace(link=None)
        self._witness.end_forward_pass()
        self._is_closed = True

    def _borders_of_forward_pass(self) -> set[int]:
        plan = self._backward_plan
        if plan is None or not plan.forward_keeps_snapshots:
            return set()
        count = len(self._request.chunks(self._forward_plan.span))
        return {*borders_to_keep(count, plan.snapshots), count - 1} - {0}

    def _compact(self, call: Call) -> Call:
        """`call`, sharing its large parts with the chunk before. A stream may have many thousands of chunks."""
        request = call.request
        if self._chunks and self._chunks[-1].call.request == request:
            request = self._chunks[-1].call.request
        return Call(call.model, request, _detached(call.conditions), self._layers)

    # The backward pass

    def go_back(self, piece: _Piece, needs_grad: Sequence[bool], grads: Sequence[Tensor | None]) -> list[Tensor | None]:
        """The gradients of the inputs of the piece's node, from those of its link, its output and its next cache."""
        link_grad, output_grad, *next_cache_grads = grads
        self._check_piece(piece)
        if link_grad is None:  # No later piece has a gradient, so the backward pass begins here.
            self._begin_backward_pass(piece, dict(zip(piece.next_cache_keys, next_cache_grads)))
        sources = [source.detach().requires_grad_(need) for source, need in zip(piece.sources, needs_grad)]
        result = self._through_piece(piece, sources, output_grad)
        for key, entry in piece.given_cache.items():
            result.append(self._cache_grads[key].to(entry.device) if key in self._cache_grads else None)
        result += [self._leaf_grads.pop(id(weight), None) for weight in piece.weights]
        if piece.is_first:
            self._end_backward_pass()
        else:
            result.append(_empty_link())
        return result

    def _check_piece(self, piece: _Piece) -> None:
        if self._is_freed:
            raise RerunError(
                "Trying to backward through the graph a second time, but the first backward pass has freed the "
                "call's input. Pass retain_graph=True to the first one."
            )
        tensors = (*piece.sources, *piece.given_cache.values())
        if [torch_private.version_of(tensor) for tensor in tensors] != piece.versions:
            raise cannot_rerun("its input was changed in place after the forward pass")

    def _begin_backward_pass(self, piece: _Piece, next_cache_grads: dict[str, Tensor | None]) -> None:
        if obstacle := self._obstacle or self._obstacle_now():
            raise cannot_rerun(obstacle)
        self._model_as_it_was.check()
        device = self._request.device  # A cache may have been parked on the host, and its gradients then come there.
        self._cache_grads = {key: grad.to(device) for key, grad in next_cache_grads.items() if grad is not None}
        self._leaf_grads = {}
        # A stream's later pieces may get backward passes of their own, which go through the earlier ones again.
        is_last = self._is_closed and all(other.chunks.stop <= piece.chunks.stop for other in self._live_pieces)
        self._frees_at_the_end = is_last and not torch_private.backward_retains_graph()

    def _obstacle_now(self) -> str | None:
        if torch.is_grad_enabled():
            return "a rerun has no second derivative"
        if path := self._witness.user_of_other_activations:
            return f"the code on {path} uses an activation of another layer, or of an earlier chunk"
        if (path := self._witness.user_of_outer_graph) and torch_private.backward_names_its_inputs():
            # The gradient goes straight to that tensor's leaves, past any tensor between that the caller has named.
            return f"the code on {path} uses a computed tensor, which only a plain backward() can go through"
        if hooked := [weight for weight in self._weights.values() if weight._backward_hooks]:
            names = (name for name, weight in rerun.named_weights(self._layers).items() if weight is hooked[0])
            name = next(names, f"a tensor that is used by the code on {' or '.join(self._witness.paths.values())}")
            return f"{name} has a gradient hook, which would then run twice"
        return None

    def _end_backward_pass(self) -> None:
        self._cache_grads = {}
        self._leaf_grads = {}
        self._snapshots.clear()
        if not self._frees_at_the_end:
            return
        self._is_freed = True
        self._chunks = []
        self._snapshots.first_cache = None
        for piece in self._live_pieces:
            piece.call = piece.call._replace(conditions={})
            piece.sources = []
            piece.given_cache = {}

    def _through_piece(self, piece: _Piece, sources: list[Tensor], output_grad: Tensor | None) -> list[Tensor | None]:
        """Gives the gradients of `sources`, adds to those of the weights, and moves the cache's gradient back."""
        plan = self._planned(piece.call)
        conditions = dict(zip(piece.call.conditions, sources[1:]))
        call = piece.call._replace(request=piece.call.request.without_group(), conditions=conditions)
        # A computed weight's own graph is gone through only once, by the caller's backward pass.
        stand_ins = {key: w.detach().requires_grad_() for key, w in self._weights.items() if not w.is_leaf}
        leaves = {id(source): source for source in sources if source.requires_grad} | self._weights | stand_ins
        group_size = plan.step.samples or call.request.batch
        with rerun.with_stand_ins(self._layers, stand_ins):
            for first in range(0, call.request.batch, group_size):
                samples = slice(first, first + group_size)
                with torch.enable_grad():
                    samples_call = call.of_samples(first, group_size)
                    x = sources[0][samples] if group_size < call.request.batch else sources[0]
                chunks, numbers = self._chunks_to_rerun(piece, samples_call, x, group=first // group_size)
                output_grads = _OutputGrads(piece, output_grad, samples, chunk_count=len(numbers))
                for number in reversed(numbers):
                    self._through_chunk(samples_call, x, chunks, number, output_grads=output_grads, leaves=leaves)
        return [self._leaf_grads.pop(id(source), None) for source in sources]

    def _through_chunk(
        self,
        call: Call,
        x: Tensor,
        chunks: list[_NotedChunk],
        number: int,
        *,
        output_grads: "_OutputGrads",
        leaves: dict[int, Tensor],
    ) -> None:
        cache = self._cache_before(chunks, number)
        with chunks[number].drawing_again():
            grads = backward.differentiate(
                call,
                self._planned(call).step,
                chunks[number].chunk,
                x,
                cache=cache,
                next_cache_grads=self._cache_grads,
                output_grad=output_grads.for_chunk,
                leaves=list(leaves.values()),
                autocasting=self._mode.autocasting,
                witness=self._witness,
            )
        self._cache_grads = grads.of_cache
        for key, grad in zip(leaves, grads.of_leaves):
            if grad is None:
                continue
            if key in self._leaf_grads:
                self._leaf_grads[key].add_(grad)
            else:  # Autograd may give two leaves the same tensor, or a view.
                self._leaf_grads[key] = grad.clone()

    def _planned(self, call: Call) -> BackwardPlan:
        if self._backward_plan is not None:
            return self._backward_plan
        keeps_chunks = call.request.streams or call.survey.random_layer is not None
        if call.request.streams:  # A stream's latest steps have its largest cache.
            call = max((noted.call for noted in self._chunks[-3:]), key=lambda call: call.request.shape)
        fixed = backward_plans.FixedChunks(self._forward_plan, len(self._chunks)) if keeps_chunks else None
        with self._mode.entered():
            plan = backward_plans.best_sweep(call, limits.room_of(call.request), fixed)
        budget = call.request.options.max_memory
        if budget is not None and plan.peak > budget:
            problem = limits.too_small(budget, plan.peak, call.request, backward=True)
            warnings.warn(f"{problem} The backward pass takes that much.", RuntimeWarning, stacklevel=2)
        self._backward_plan = plan
        return plan

    def _chunks_to_rerun(self, piece: _Piece, call: Call, x: Tensor, group: int) -> tuple[list[_NotedChunk], range]:
        """All chunks up to the piece's last for one group of samples, and the numbers of the piece's own.

        Outside a stream, the backward pass may cut the clip otherwise than the forward pass, if that drew no numbers.
        """
        if call.request.streams:
            return self._chunks, piece.chunks
        chunks = call.request.chunks(self._planned(call).step.span)
        states = [noted.random_state for noted in self._chunks[group * len(chunks) :]]
        states += [None] * len(chunks)
        return [_NotedChunk(call, chunk, x.detach(), state) for chunk, state in zip(chunks, states)], range(len(chunks))

    def _cache_before(self, chunks: list[_NotedChunk], number: int) -> Cache | None:
        if self._snapshots.first_cache is None and len(chunks) == 1:
            return None
        plan = self._planned(chunks[number].call)

        def advance(position: int, cache: Cache, owns_cache: bool) -> Cache:
            call, chunk, x, _ = chunks[position]
            with (
                execute.running(call, plan.advance, witness=self._witness, is_rerun=True),
                self._mode.autocasting(),
                chunks[position].drawing_again(),
            ):
                chunk = chunk._replace(last=False)
                return execute.run_chunk(call, plan.advance, chunk, x, cache=cache, owns_cache=owns_cache) or {}

        return self._snapshots.cache_before(number, plan.snapshots, advance)


class _OutputGrads:
    """Hands out the gradient of each chunk's output, from a piece's last chunk on, and checks the output's values."""

    def __init__(self, piece: _Piece, grad: Tensor | None, samples: slice, chunk_count: int) -> None:
        self._grad = None if grad is None else grad[samples]
        self._sample = None if piece.output_sample is None else piece.output_sample[samples]
        self._has_several_chunks = chunk_count > 1
        self._request = piece.call.request
        self._frames_left = piece.call.request.emitted_frames

    def for_chunk(self, y: Tensor) -> Tensor | None:
        grad, sample = self._grad, self._sample
        if grad is None or sample is None:
            return None
        first_frame = 0
        if self._has_several_chunks:
            self._frames_left -= y.shape[2]
            first_frame = self._frames_left
        in_chunk, in_result = overlap(y.shape, grad.shape, position_in_result(self._request, frame=first_frame))
        grad = grad[in_result]
        if not grad.numel():
            return None
        sample = sample[:, :, in_result[2]] if y.ndim == 5 else sample
        rerun.check_output(y[in_chunk], sample, least_scale=USUAL_PIXEL if self._request.origin else 0)
        if grad.shape == y.shape:
            return grad.to(y)
        whole = torch.zeros_like(y)
        whole[in_chunk] = grad
        return whole


class _PieceNode(torch.autograd.Function):
    """Gives `results`, which were computed without autograd, the sweep as their derivative."""

    @staticmethod
    def forward(ctx: Any, sweep: Sweep, piece: _Piece, results: list[Tensor], *inputs: Tensor) -> tuple[Tensor, ...]:
        ctx.sweep = sweep
        ctx.piece = piece
        ctx.set_materialize_grads(False)
        return tuple(result.detach() for result in results)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, None, None, *ctx.sweep.go_back(ctx.piece, ctx.needs_input_grad[3:], grads)


def _empty_link() -> Tensor:
    """What chains a stream's pieces in autograd's graph, and also its gradient."""
    return torch.empty(0, device="cpu")


def _detached(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name: tensor.detach() for name, tensor in tensors.items()}
