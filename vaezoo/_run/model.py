"""What a family provides, and how a call of it becomes a `Call`. The public calls are in `_autoencoder.py`."""

import contextlib
import contextvars
import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .. import _progress
from .._arch import Arch
from .._cache import Cache
from .._chunking import Chunk, Direction, Timing
from .._errors import UsageError
from .._kernels.compiling import CompiledSteps
from .._kernels.select import select
from .._kernels.tensors import is_traced, is_transformed
from .._latents import Statistics, require_generators
from .._ops import FeatureMap, mapped
from .._ops.maps import computed, entering
from .._ops.offloading import execution_device
from .._ops.ordinary import base_of, why_called
from .._ops.weights import compute_dtype
from .._shapes import Shape
from .layers import Layers, layers_of
from .request import Options, Request

_most_held = contextvars.ContextVar("vaezoo.most_held", default=math.inf)
HALVES: dict[Direction, tuple[str, str]] = {
    "encode": ("encoder", "quant_conv"),
    "decode": ("decoder", "post_quant_conv"),
}


class Network(nn.Module):
    """An `encoder` and a `decoder`, either of which may be absent, and the steps that run them on one chunk."""

    arch: Arch
    encoder: Any
    decoder: Any
    quant_conv: Any
    post_quant_conv: Any

    def __init__(self, arch: Arch) -> None:
        nn.Module.__init__(self)  # Not super(): in the swap-in, that would build the network of diffusers too.
        self.arch = arch
        self._candidates: tuple[str, ...] = ()
        self._assumed_statistics: dict[str, Any] = {}
        """The config values that are a guess. No file gets them."""
        self._compiled_steps: CompiledSteps | None = None
        self._max_memory: int | None = None
        """The budget of the calls that name none."""
        self._checkpointing = self._offload_borders = False

    def _encode_chunk(self, x: FeatureMap, cache: Cache | None, **keywords: Any) -> tuple[Any, Cache | None]:
        """The encoder's raw output for one chunk, and the encoder's next cache. `keywords` are as in `Call.step`."""
        raise NotImplementedError

    def _decode_chunk(self, z: FeatureMap, cache: Cache | None, **keywords: Any) -> tuple[Any, Cache | None]:
        raise NotImplementedError

    def _first_entry(self, direction: Direction) -> tuple[str, int]:
        """The first entry of a half's cache, and how many of the input's pixels one of its own stands for, on each
        axis.
        """
        raise NotImplementedError

    def _conditions(self, direction: Direction, x: Tensor, fixed: Cache, **given: Any) -> dict[str, Tensor]:
        """The step's further inputs, from the call's `timestep` and `generator`, and the `fixed` ones of a stream."""
        if given.get("timestep") is not None:
            raise UsageError("This model's decoder takes no timestep.")
        return {}

    def _step_settings(self) -> Any:
        """For `Request.settings`."""
        return None

    def _windows(self, direction: Direction, window: Any) -> Any:
        raise NotImplementedError

    def _statistics(self) -> Statistics | None:
        return self.arch.statistics()

    def _store_statistics(self, mean: Tensor, std: Tensor) -> None:
        """For a family that keeps its statistics among the weights."""
        raise NotImplementedError

    def _without_assumed_statistics(self) -> dict[str, Any]:
        """What to write over the config before it is stored. Empty once the user has set other statistics."""
        config, assumed = self._config(), self._assumed_statistics
        is_guess = assumed and all(config.get(key) == value for key, value in assumed.items())
        return self.arch.without_statistics() if is_guess else {}

    def _timing(self) -> Timing:
        return self.arch.timing

    def _config(self) -> dict[str, Any]:
        return self.arch.to_config()

    def _channels(self, direction: Direction) -> tuple[int, int]:
        """Of the input and of the raw output. Users replace the end layers, so those count before the config."""
        (pixels, latents, output), patch = self.arch.channels, self.arch.stem_factor**2
        first, last = self._end_layers(direction)
        inputs, outputs = _weight_size(first, 1), _weight_size(last, 0)
        if direction == "encode":
            return inputs // patch or pixels, outputs or latents * (1 + self.arch.variational)
        return inputs or latents, outputs // patch or output

    def _end_layers(self, direction: Direction) -> tuple[nn.Module | None, nn.Module | None]:
        """The first and the last layer of a pass, or the blocks that begin and end with them."""
        half, quant = (getattr(self, name, None) for name in HALVES[direction])
        first, last = getattr(half, "conv_in", None), getattr(half, "conv_out", None)
        if quant is None or not _weight_size(quant, 0):
            return first, last
        return (first, quant) if direction == "encode" else (quant, last)

    def _call(
        self,
        direction: Direction,
        shape: Shape,
        options: Options,
        x: Tensor | None = None,
        *,
        clamp: bool = True,
        size: Shape = (),
        cache: Cache | None = None,
        seen: int = 0,
        ends: bool = True,
        streams: bool = False,
        fixed: Mapping[str, Tensor] | None = None,
        timing: Timing | None = None,
        settings: Any = None,
        **given: Any,
    ) -> "Call":
        """The pass over `x`, which has or is to be padded to `shape`. Without `x` it can only be explained.

        Args:
            size: What the output's last axes are cropped to.
            seen: The frames that earlier steps of the stream took.
        """
        (half, quant), timing, traced = HALVES[direction], timing or self._timing(), is_traced()
        if getattr(self, half) is None:
            raise UsageError(f"This model cannot {direction}: the {half} is absent from its checkpoint.")
        require_generators(given.get("generator"))
        device, dtype = self._placement(direction, x)
        conditions = {} if x is None else self._conditions(direction, x, dict(fixed or {}), **given)
        roots = {name: getattr(self, name) for name in (half, quant) if getattr(self, name, None) is not None}
        layers: Any = None if traced else layers_of(roots)
        gradients: Any = "needed" if torch.is_grad_enabled() and options.output_dtype != torch.uint8 else "none"
        if gradients == "needed" and not traced:
            tensors = (x, *conditions.values(), *(cache or {}).values(), *layers.tensors)
            if not any(t is not None and t.requires_grad for t in tensors) and not is_transformed():
                gradients = "possible" if layers.survey.slow_layers else "none"
        frames = timing.emitted(direction, shape[2], seen, ends) if len(shape) == 5 else 1
        request = Request(
            arch=self.arch,
            direction=direction,
            timing=timing,
            given_shape=shape if x is None else tuple(x.shape),
            shape=shape,
            emitted_frames=frames,
            output_channels=self._channels(direction)[1],
            size=size,
            clamp=clamp and self.arch.clamps and direction == "decode",
            dtype=dtype,
            device=device,
            selection=select(device, dtype),
            options=options,
            gradients=gradients,
            compiled=self._compiled_steps is not None and not traced and not is_transformed(),
            checkpointing=self._checkpointing,
            offload=self._offload_borders,
            cache=None if cache is None else tuple([(key, tuple(entry.shape)) for key, entry in cache.items()]),
            starts=not seen,
            ends=ends,
            streams=streams,
            settings=settings or self._step_settings(),
            most_held=math.inf if traced else _most_held.get(),
        )
        return Call(self, request, conditions, layers)

    def _placement(self, direction: Direction, x: Tensor | None) -> tuple[torch.device, torch.dtype]:
        """Where the first layer computes, and in what dtype."""
        half = getattr(self, HALVES[direction][0])
        entry = _convolutions(self._end_layers(direction)[0]) or _convolutions(half)
        given = (torch.device("cpu"), torch.float32) if x is None else (x.device, x.dtype)
        if not entry:
            return given
        layer, hooked = entry[0], [entry[0], half, self]
        device = None if is_traced() else next(filter(None, map(execution_device, hooked)), None)
        if device is None:  # Where an unknown hook may move the weights, only the input tells the device.
            moves = x is not None and (why_called(layer) or "forward" in half.__dict__ or half._forward_pre_hooks)
            device = given[0] if moves else layer.weight.device
        dtype = given[1] if x is not None else getattr(self, "dtype", torch.float32)
        return device, compute_dtype(layer, dtype if dtype.itemsize > 1 else torch.float32, device)


class Call(NamedTuple):
    """A request, with the model and the tensors that it is for."""

    model: Network
    request: Request
    conditions: dict[str, Tensor]
    """More inputs of the step, such as a timestep. Their first axis is the batch, or has the length 1."""
    layers: Layers
    """None while a compiler or an exporter traces the call."""

    def step(
        self, x: Any, cache: Cache | None, chunk: Chunk, compiled: bool = False, tiles: int | None = None
    ) -> tuple[Any, Cache | None]:
        """The network on one chunk: its output, or None if that has no frames, and the next cache."""
        steps: Any = self.model._compiled_steps if compiled else STEPS
        keywords: dict[str, Any] = {"conditions": self.conditions} if self.conditions else {}
        if chunk.flush_lookahead is not None:
            keywords["flush_lookahead"] = chunk.flush_lookahead
        if self.request.arch.tiled:
            keywords |= {"settings": self.request.settings, "tiles": tiles}
        return steps[self.request.direction](self.model, self.request.clamp, x, cache, **keywords)

    def of_samples(self, start: int, count: int) -> "Call":
        count = min(count, self.request.shape[0] - start)
        conditions = {name: v if len(v) == 1 else v[start : start + count] for name, v in self.conditions.items()}
        return self._replace(request=self.request.of_samples(count), conditions=conditions)


@contextlib.contextmanager
def holding_at_most(size: float) -> Iterator[None]:
    """For a call that is made of several passes within one budget: `Request.most_held` of the passes inside."""
    token = _most_held.set(min(size, _most_held.get()))
    try:
        yield
    finally:
        _most_held.reset(token)


@contextlib.contextmanager
def _as_part(index: int, count: int) -> Iterator[None]:
    with _progress.in_part(index, count), holding_at_most(0):
        yield


def as_part(index: int, count: int) -> contextlib.AbstractContextManager[None]:
    """For a call that is made of `count` passes, such as slices or tiles. They share its budget and its progress."""
    return contextlib.nullcontext() if count == 1 or is_traced() else _as_part(index, count)


def _convolutions(module: nn.Module | None) -> list[Any]:
    """Those in `module`, without the adapters of a LoRA."""
    if module is None or isinstance(base_of(module), nn.Conv2d | nn.Conv3d):
        return [] if module is None else [base_of(module)]
    return [layer for child in module.children() for layer in _convolutions(child)]


def _weight_size(module: nn.Module | None, axis: int) -> int:
    """The inputs (1) of the first convolution in `module`, or the outputs (0) of the last. 0 if there is none."""
    if not (layers := _convolutions(module)):
        return 0
    return layers[0].weight.shape[1] * layers[0].groups if axis else layers[-1].weight.shape[0]


def _encode_step(model: Network, clamp: bool, x: Any, cache: Cache | None, **keywords: Any) -> tuple[Any, Cache | None]:
    y, cache = model._encode_chunk(entering(x), cache, **keywords)
    return computed(y), cache


def _decode_step(model: Network, clamp: bool, z: Any, cache: Cache | None, **keywords: Any) -> tuple[Any, Cache | None]:
    y, cache = model._decode_chunk(entering(z), cache, **keywords)
    if y.ndim == 5 and not y.shape[2]:
        return None, cache
    return computed(mapped(lambda band: band.clamp(-1, 1), y) if clamp else y), cache


STEPS: dict[str, Any] = {"encode": _encode_step, "decode": _decode_step}
