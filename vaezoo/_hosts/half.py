"""What takes the place of `forward` in a host's encoder or decoder."""

import inspect
import warnings
from typing import Any

import torch
from torch import Tensor, nn

from .._autoencoder import Autoencoder
from .._cache import Cache
from .._chunking import Direction
from .._errors import PrecisionError, UsageError
from .._kernels.tensors import is_traced
from .._run import steps
from .._run.model import HALVES
from .._run.options import Extras, Options
from . import slots
from .slots import Slots
from .watch import Watch

_WITHOUT_EFFECT = r".*gradient_checkpointing.*|cache_device|cpu_cache|spatial_chunk_size|last_z_shape"
"""Attributes that hosts change, and that only say how much memory a layer takes, or what it saw last."""


def signature_of(half: nn.Module) -> inspect.Signature:
    """That of the host's own `forward`, without `self`."""
    return inspect.signature(type(half).forward.__get__(half))


class Forward:
    """Computes a call through our network, or leaves it to the host's own method.

    It is an object, and no closure, so that a deep copy of the half gets a copy of it.

    Args:
        half: The host's encoder or decoder.
        network: Ours, which shares the weights of `half`.
    """

    def __init__(self, half: nn.Module, direction: Direction, network: Autoencoder) -> None:
        self.max_memory: int | None = None
        self._half = half
        self._direction: Direction = direction
        self._network = network
        self._watch = Watch(half, HALVES[direction][0], _WITHOUT_EFFECT)
        self._parameters = list(self.__signature__.parameters)
        self._reported: set[str] = set()

    @property
    def __signature__(self) -> inspect.Signature:
        return signature_of(self._half)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not is_traced():
            return self._served_or_handed_back(args, kwargs)
        if self.max_memory is None and not self._continues_our_stream(self._by_name(args, kwargs)):
            return type(self._half).forward(self._half, *args, **kwargs)  # The user asked to compile the host's code.
        return torch.compiler.disable(self._served_or_handed_back)(args, kwargs)

    def _served_or_handed_back(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        arguments = self._by_name(args, kwargs)
        change = self._watch.change()
        if self._continues_our_stream(arguments):
            if change is not None:
                raise UsageError(
                    f"{change}, in the middle of a stream that vaezoo began. The host's code cannot go on from "
                    "vaezoo's cache: make that change before the first frame."
                )
            return self.compute(arguments)
        if change is not None:
            self._report(change)
        elif len(arguments) == len(args) + len(kwargs) and self._can_compute(arguments):
            try:
                return self.compute(arguments)
            except PrecisionError:  # Hosts look for NaN themselves, and some then try again in float32.
                self._report(f"{HALVES[self._direction][0]} overflowed float16")
        return type(self._half).forward(self._half, *args, **kwargs)

    def compute(self, arguments: dict[str, Any]) -> Any:
        """Our result. `arguments` has the input as `x`, and the other arguments by the host's names."""
        x = arguments["x"]
        self._follow_switches()
        options = Options(self.max_memory)
        return self._network._pass(self._direction, x, tuple(x.shape), options, extras=Extras(clamp=False))

    def _can_compute(self, arguments: dict[str, Any]) -> bool:
        has_more = any(value is not None for name, value in arguments.items() if name != "x")
        if has_more or not self._fits(arguments.get("x")):
            return False
        x = arguments["x"]
        return self._direction == "decode" or x.ndim == 4 or self._network.arch.timing.is_safe(x.shape[2])

    def _continues_our_stream(self, arguments: dict[str, Any]) -> bool:
        return False

    def _fits(self, x: object) -> bool:
        """False for an input on which the host fails, or for which it has rules of its own."""
        arch = self._network.arch
        if type(x) not in (Tensor, nn.Parameter) or not isinstance(x, Tensor) or not x.is_floating_point():
            return False
        if x.ndim != 4 + arch.has_frame_axis or not x.numel():
            return False
        if x.shape[1] != self._network._channels(self._direction)[0]:
            return False
        if self._direction == "decode":
            return True
        folds_pixels = arch.family == "hunyuan15" or getattr(arch, "is_residual", False)
        multiple = arch.spatial_factor if folds_pixels else 1
        return all(side >= arch.spatial_factor and side % multiple == 0 for side in x.shape[-2:])

    def _follow_switches(self) -> None:
        checkpointing = bool(getattr(self._half, "gradient_checkpointing", False))
        if checkpointing != self._network._checkpointing:
            self._network.set_checkpointing(checkpointing)

    def _by_name(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        arguments = dict(zip(self._parameters, args)) | kwargs
        if self._parameters[0] in arguments:
            arguments["x"] = arguments.pop(self._parameters[0])
        return arguments

    def _report(self, reason: str) -> None:
        if reason not in self._reported:
            self._reported.add(reason)
            message = f"vaezoo leaves the work to the host's own code, without max_memory, because {reason}."
            warnings.warn(message, RuntimeWarning, stacklevel=2)


class StreamingForward(Forward):
    """For Wan's halves, which the host calls on one chunk at a time, with a list for the cache."""

    returns_lists = False
    """True if the host's half gives `feat_cache` and `feat_idx` back after its output."""
    takes_lone_frames = True
    """False if the host's half fails on one frame without a list, or computes something else."""

    def compute(self, arguments: dict[str, Any]) -> Any:
        feat_cache = arguments.get("feat_cache")
        y = super().compute(arguments) if feat_cache is None else self._step(arguments, feat_cache)
        return (y, feat_cache, arguments.get("feat_idx", [0])) if self.returns_lists else y

    def _step(self, arguments: dict[str, Any], feat_cache: Slots) -> Tensor:
        x, starts = arguments["x"], slots.starts(feat_cache)
        if self._direction == "encode":
            slots.require_whole_latent_frames(x.shape[2], self._network.temporal_factor, starts)
        if self._is_told_the_first_chunk() and bool(arguments.get("first_chunk")) != starts:
            raise UsageError("first_chunk must be True for the first latent frame of a stream, and for no other.")
        self._follow_switches()
        stream = steps.Steps(self._network, self._direction, Options(self.max_memory), Extras(clamp=False))
        resting_place = "cpu" if getattr(self._half, "cpu_cache", False) else getattr(self._half, "cache_device", None)

        def step(cache: Cache, may_overwrite: bool) -> tuple[Tensor, Cache]:
            y, next_cache = steps.step(stream._replace(overwrites_cache=may_overwrite), x, cache, last=False)
            if resting_place is not None:
                next_cache = {key: entry.to(resting_place) for key, entry in next_cache.items()}
            return y, next_cache

        return slots.advance(feat_cache, step, may_overwrite=True)

    def _can_compute(self, arguments: dict[str, Any]) -> bool:
        """On several frames at the start of a stream, hosts skip the resampling in time, or fail."""
        if arguments.keys() - {"x", "feat_cache", "feat_idx", "first_chunk"}:
            return False
        if not self._fits(arguments.get("x")) or arguments["x"].shape[2] != 1:
            return False
        if self._is_told_the_first_chunk() and not arguments.get("first_chunk"):
            return False
        feat_cache = arguments.get("feat_cache")
        if feat_cache is None:
            return self.takes_lone_frames
        return isinstance(feat_cache, list) and len(feat_cache) > 0 and slots.is_fresh(feat_cache)

    def _continues_our_stream(self, arguments: dict[str, Any]) -> bool:
        feat_cache = arguments.get("feat_cache")
        return isinstance(feat_cache, list) and slots.is_ours(feat_cache)

    def _is_told_the_first_chunk(self) -> bool:
        """Wan 2.2's decoder has to be."""
        return self._direction == "decode" and getattr(self._network.arch, "is_residual", False)
