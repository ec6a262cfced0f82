"""What a family provides, and how a call of it becomes a `Call`. The public calls are in `_autoencoder.py`."""

import math
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._arch import Arch
from .._cache import Cache
from .._chunking import Direction, Timing
from .._errors import UsageError
from .._kernels import devices
from .._kernels.compiling import CompiledSteps
from .._kernels.select import select
from .._kernels.tensors import is_traced
from .._kernels.torch_private import is_transformed
from .._latents import Statistics, require_generators, standard_normal
from .._ops import Carried, FeatureMap
from .._ops.offloading import execution_device
from .._ops.ordinary import base_of, declared_weight, fallback_reason
from .._ops.weights import compute_dtype
from .._shapes import Shape
from .call import NOISE, Call
from .options import Extras, Options
from .request import GradientNeed, Request
from .snapshot import ModuleSnapshot, snapshot_of

HALVES: dict[Direction, tuple[str, str]] = {
    "encode": ("encoder", "quant_conv"),
    "decode": ("decoder", "post_quant_conv"),
}


class StreamPosition(NamedTuple):
    """Where a step stands in its stream."""

    cache: Cache | None
    frames_seen: int
    """The input frames that earlier steps took."""
    ends: bool
    fixed_conditions: Mapping[str, Tensor]
    """The conditions that the stream's first step drew."""


_WHOLE_CLIP = StreamPosition(cache=None, frames_seen=0, ends=True, fixed_conditions={})


class Network(nn.Module):
    """An `encoder` and a `decoder`, either of which may be absent, and the steps that run them on one chunk."""

    arch: Arch
    # torch types a child of a module as a tensor or any module, and these may be None too.
    encoder: Any
    decoder: Any
    quant_conv: Any
    post_quant_conv: Any

    def __init__(self, arch: Arch) -> None:
        nn.Module.__init__(self)  # Not super(): in the swap-in, that would build the network of diffusers too.
        self.arch = arch
        self._candidates: tuple[str, ...] = ()
        self._assumed_statistics: dict[str, object] = {}
        """The config values that are a guess. No file gets them."""
        self._comfyui_settings: dict[str, Tensor] = {}
        """The tensors of `Family.comfyui_settings` that the model's file had."""
        self._passed_on: dict[str, Tensor] = {}
        """The tensors of `Family.passed_on` that the model's file had."""
        self._compiled_steps: CompiledSteps | None = None
        self._max_memory: int | None = None
        """The budget of the calls that name none."""
        self._checkpointing = self._offload_borders = False

    def _encode_chunk(self, x: FeatureMap, cache: Cache | None, **keywords: object) -> Carried:
        """The encoder's raw output for one chunk, and the encoder's next cache. `keywords` are as in `Call.step`."""
        raise NotImplementedError

    def _decode_chunk(self, z: FeatureMap, cache: Cache | None, **keywords: object) -> Carried:
        raise NotImplementedError

    def _first_entry(self, direction: Direction) -> tuple[str, int]:
        """The key of the first entry in a half's cache, and the input's side over that entry's side."""
        raise NotImplementedError

    def _conditions(self, direction: Direction, x: Tensor, fixed: Cache, **given: object) -> dict[str, Tensor]:
        """The step's further inputs, from the call's `timestep` and `generator`, and the `fixed` ones of a stream."""
        if given.get("timestep") is not None:
            raise UsageError("This model's decoder takes no timestep.")
        return {}

    def _step_settings(self) -> Hashable:
        """The usual value of `Request.settings`."""
        return None

    def _settings_for(self, steps: object) -> Hashable:
        """`Request.settings` for a caller's `steps`. None stands for the usual ones."""
        if steps is not None:
            raise UsageError("This model's decoder is no diffusion model, and takes no steps=.")
        return None

    def _statistics(self) -> Statistics | None:
        return self.arch.statistics()

    def _store_statistics(self, mean: Tensor, std: Tensor) -> None:
        """For a family that keeps its statistics among the weights."""
        raise NotImplementedError

    def _without_assumed_statistics(self) -> dict[str, object]:
        """What to write over the config before it is stored. Empty once the user has set other statistics."""
        config, assumed = self._config(), self._assumed_statistics
        is_guess = assumed and all(config.get(key) == value for key, value in assumed.items())
        return self.arch.without_statistics() if is_guess else {}

    def _timing(self) -> Timing:
        return self.arch.timing

    def _config(self) -> dict[str, Any]:
        return self.arch.to_config()

    def _channels(self, direction: Direction) -> tuple[int, int]:
        """The channels of the input and of the raw output. Users replace the end layers, so those count first."""
        pixels, latents, output = self.arch.channels
        patch = self.arch.stem_factor**2
        first, last = self._end_layers(direction)
        inputs, outputs = _input_channels(first), _output_channels(last)
        if direction == "encode":
            return inputs // patch or pixels, outputs or latents * (1 + self.arch.variational)
        return inputs or latents, outputs // patch or output

    def _end_layers(self, direction: Direction) -> tuple[nn.Module | None, nn.Module | None]:
        """The first and the last layer of a pass, or the blocks that begin and end with them."""
        half, quant = (getattr(self, name, None) for name in HALVES[direction])
        first, last = getattr(half, "conv_in", None), getattr(half, "conv_out", None)
        if quant is None or not _output_channels(quant):
            return first, last
        return (first, quant) if direction == "encode" else (quant, last)

    def _roots(self, direction: Direction) -> dict[str, nn.Module]:
        """The modules that a pass runs, by path."""
        return {name: getattr(self, name) for name in HALVES[direction] if getattr(self, name, None) is not None}

    def _call(
        self,
        direction: Direction,
        shape: Shape,
        options: Options,
        x: Tensor | None = None,
        *,
        extras: Extras = Extras(),  # noqa: B008
        size: Shape = (),
        position: StreamPosition = _WHOLE_CLIP,
        streams: bool = False,
    ) -> Call:
        """The pass over `x`, which has or is to be padded to `shape`. Without `x` the call can only be explained.

        `size` and `streams` are as in `Request`.
        """
        half = HALVES[direction][0]
        if getattr(self, half) is None:
            raise UsageError(f"This model cannot {direction}: the {half} is absent from its checkpoint.")
        require_generators(extras.generator)
        device, dtype = self._placement(direction, x)
        timing = extras.timing or self._timing()
        cache = position.cache
        conditions: dict[str, Tensor] = {}
        inputs: list[Tensor] = []
        noise_shape = self.arch.noise_shape(direction, shape)
        if x is not None:
            fixed = dict(position.fixed_conditions)
            conditions = self._conditions(direction, x, fixed, timestep=extras.timestep, generator=extras.generator)
            if noise_shape:
                conditions[NOISE] = _noise(noise_shape, dtype, device, extras)
            inputs = [x, *conditions.values(), *(cache or {}).values()]
        snapshot = None if is_traced() else snapshot_of(self._roots(direction))
        frames = timing.emitted(direction, shape[2], position.frames_seen, position.ends) if len(shape) == 5 else 1
        request = Request(
            arch=self.arch,
            direction=direction,
            timing=timing,
            given_shape=shape if x is None else tuple(x.shape),
            shape=shape,
            emitted_frames=frames,
            output_channels=self._channels(direction)[1],
            size=size,
            clamp=extras.clamp and self.arch.clamps and direction == "decode",
            dtype=dtype,
            device=device,
            selection=select(device, dtype),
            options=options,
            gradients=_gradient_need(options, inputs, snapshot),
            compiled=self._runs_compiled_steps(),
            checkpointing=self._checkpointing,
            offload=self._offload_borders,
            cache=_shapes_of(cache),
            starts=not position.frames_seen,
            ends=position.ends,
            streams=streams,
            settings=extras.settings or self._step_settings(),
            may_park=may_park(device, options),
            parked_entries=_parked_entries(cache, device),
            noise_bytes=math.prod(noise_shape) * dtype.itemsize if noise_shape else 0,
        )
        return Call(self, request, conditions, snapshot)

    def _runs_compiled_steps(self) -> bool:
        return self._compiled_steps is not None and not is_traced() and not is_transformed()

    def _placement(self, direction: Direction, x: Tensor | None) -> tuple[torch.device, torch.dtype]:
        """The device on which the first layer computes, and its dtype."""
        half = getattr(self, HALVES[direction][0])
        layers = _weighted_layers(self._end_layers(direction)[0]) or _weighted_layers(half)
        if not layers:
            return (torch.device("cpu"), torch.float32) if x is None else (x.device, x.dtype)
        layer = layers[0]
        device = self._device_of(layer, half, x)
        input_dtype = getattr(self, "dtype", torch.float32) if x is None else x.dtype
        if input_dtype.itemsize == 1:  # A format for storage only.
            input_dtype = torch.float32
        return device, compute_dtype(layer, input_dtype, device)

    def _device_of(self, layer: nn.Module, half: nn.Module, x: Tensor | None) -> torch.device:
        if not is_traced():
            for module in (layer, half, self):
                if (device := execution_device(module)) is not None:
                    return device
        # Where an unknown hook may move the weights, only the input tells the device.
        if x is not None and (fallback_reason(layer) or "forward" in half.__dict__ or half._forward_pre_hooks):
            return x.device
        return declared_weight(layer).device


def may_park(device: torch.device, options: Options) -> bool:
    """Ranks do not park: if one of their hosts refused, the other ranks would wait for it."""
    return not is_traced() and options.group is None and devices.can_park(device)


def _noise(shape: Shape, dtype: torch.dtype, device: torch.device, extras: Extras) -> Tensor:
    if extras.noise is not None:
        return extras.noise.to(device, dtype)
    return standard_normal(torch.empty((), dtype=dtype, device=device).expand(shape), extras.generator)


def _parked_entries(cache: Cache | None, device: torch.device) -> tuple[str, ...]:
    if not cache or device.type == "cpu":
        return ()
    return tuple([key for key, entry in cache.items() if entry.is_cpu])


def _gradient_need(options: Options, inputs: list[Tensor], snapshot: ModuleSnapshot | None) -> GradientNeed:
    if not torch.is_grad_enabled() or options.output_dtype == torch.uint8:
        return "none"
    if snapshot is None or is_transformed():
        return "needed"
    if any(tensor.requires_grad for tensor in (*inputs, *snapshot.tensors)):
        return "needed"
    return "possible" if snapshot.survey.slow_layers else "none"


def _shapes_of(cache: Cache | None) -> tuple[tuple[str, Shape], ...] | None:
    return None if cache is None else tuple([(key, tuple(entry.shape)) for key, entry in cache.items()])


def _weighted_layers(module: nn.Module | None) -> list[nn.Conv2d | nn.Conv3d | nn.Linear]:
    """The convolutions and the linear layers in `module`, without the adapters of a LoRA."""
    if module is None:
        return []
    base = base_of(module)
    if isinstance(base, nn.Conv2d | nn.Conv3d | nn.Linear):
        return [base]
    return [layer for child in module.children() for layer in _weighted_layers(child)]


def _input_channels(module: nn.Module | None) -> int:
    """The inputs of the first such layer in `module`, or 0 if it has none."""
    layers = _weighted_layers(module)
    return declared_weight(layers[0]).shape[1] * getattr(layers[0], "groups", 1) if layers else 0


def _output_channels(module: nn.Module | None) -> int:
    """The outputs of the last such layer in `module`, or 0 if it has none."""
    layers = _weighted_layers(module)
    return declared_weight(layers[-1]).shape[0] if layers else 0
