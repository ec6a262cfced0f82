"""Our network for one of ComfyUI's inner models: it takes and gives what that model does, and plans its memory."""

import contextlib
import dataclasses
import logging
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .. import _shapes
from .._autoencoder import Autoencoder, Window
from .._checkpoints import recognize
from .._checkpoints.settings import Claims
from .._chunking import Direction
from .._errors import BudgetError, CheckpointError, PrecisionError, ShapeError
from .._hosts.binding import Binding
from .._hosts.watch import Watch
from .._kernels import devices
from .._kernels.select import select
from .._progress import TOTAL, progress
from .._run import limits
from .._run.call import Call
from .._run.explain import explain
from .._run.model import HALVES
from .._run.options import UNLIMITED, Options
from .._run.plan import preferred
from . import _changes, _weights

COMFORT = 1.5
"""ComfyUI is asked for this many times the least memory that a call needs. Close to the least, bands get slow."""


class HandBack(Exception):
    """ComfyUI has to do this call. The message says why."""


class _Pass(NamedTuple):
    """One call of the inner model, in our terms."""

    direction: Direction
    shape: tuple[int, ...]
    window: Window
    may_park: bool = True
    """False to ask what the call needs if it keeps nothing in the host's memory."""


class Served:
    """Has the methods of ComfyUI's inner model that its VAE object calls.

    Args:
        vae: ComfyUI's VAE object. It tells the device and the dtype in each call.
        ceiling: The most working memory, in bytes.

    Raises:
        CheckpointError: We lack the model. The message is a predicate.
    """

    def __init__(self, vae: Any, ceiling: int | None) -> None:
        self.stock: nn.Module = vae.first_stage_model
        self.vae, self.ceiling = vae, ceiling
        self.watch = Watch(self.stock, "first_stage_model", _changes.WITHOUT_EFFECT)
        places = list(_weights.places_in(self.stock))
        tensors = {place.name: place.tensor for place in places}
        self._conventions = recognize.select(tensors)[0].in_comfyui(self.stock)
        self._binding = Binding(tensors, Claims(described=self._conventions.config()))
        self._network = self._binding.network
        self._packing = math.isqrt(vae.latent_channels // self._network.latent_channels)
        factor = self._network.spatial_factor * self._packing
        if self._conventions.knows_its_compression and factor != vae.spacial_compression_decode():
            raise CheckpointError("has the weights of one that we know, but other latents")
        self._places_by_direction = {direction: self._read_in(direction, places) for direction in HALVES}
        self.comfy_has_chunked_io = self._network.causal
        self._black, self._white = vae.process_input(torch.tensor([0.0, 1.0])).flatten()[[0, -1]].tolist()
        # The range that its model gives may differ from the one that it takes. No clamp reaches these two values.
        at_zero, at_half = vae.process_output(torch.tensor([0.0, 0.5])).flatten()[[0, -1]].tolist()
        self._gives = [(level - at_zero) / (2 * (at_half - at_zero)) for level in (0, 1)]

    def __getattr__(self, name: str) -> Any:
        """Whatever else a VAE object asks its inner model for, ComfyUI's own answers."""
        if name.startswith("_") or name == "stock":
            raise AttributeError(name)
        return getattr(self.stock, name)

    def _read_in(self, direction: Direction, places: list[_weights.Place]) -> list[_weights.Place]:
        """All that the network reads, except the other half."""
        idle = HALVES["decode" if direction == "encode" else "encode"]

        def is_read(place: _weights.Place) -> bool:
            names = self._binding.in_our_terms({place.name: torch.empty(place.tensor.shape, device="meta")})
            return any(name.partition(".")[0] not in idle for name in names)

        return list(filter(is_read, places))

    def encode(self, x: Tensor, device: Any = None, **unknown: Any) -> Tensor:
        """The posterior's mode. A clip may lie on the CPU."""
        _hand_back_if_any(unknown)
        frames = x.shape[2]
        if x.ndim == 5:
            x = x[:, :, : self._conventions.frames(self._network, frames)]
        if (self._black, self._white) != (-1, 1):
            x = (x - self._black) * (2 / (self._white - self._black)) - 1
        with self._running("encode", x.shape, streams=False) as options:
            z = self._network.encode(x, pad=True, **options).mode()
            z = self._conventions.to_theirs(self._network, z)
        return z[:, :, : self._conventions.latent_frames(self._network, frames)] if x.ndim == 5 else z

    def decode(self, z: Tensor, output_buffer: Tensor | None = None, **unknown: Any) -> Tensor:
        """With `output_buffer`, only one chunk of frames at a time lies on the device."""
        _hand_back_if_any(unknown)
        with self._running("decode", z.shape, streams=output_buffer is not None) as options:
            z, keywords = self._conventions.decoding(self._network, z)
            z = self._conventions.to_ours(self._network, z)
            if output_buffer is None:
                return self._in_their_range(self._network.decode(z, **keywords, **options))
            done = 0
            for piece in self._network.decode_stream(z, **keywords, **options):
                output_buffer[:, :, done : done + piece.shape[2]] = self._in_their_range(piece)
                done += piece.shape[2]
        return output_buffer

    def decode_output_shape(self, shape: Sequence[int]) -> torch.Size:
        return self._network.pixel_shape(self._pass_of("decode", shape).shape)

    def memory_used(self, direction: Direction, shape: Sequence[int]) -> int:
        """The bytes that ComfyUI should free for one sample. The call uses more only if more is free."""
        one = self._pass_of(direction, (1, *shape[1:]))
        if self._can_ever_fit_on_device(one):  # Unloading other models costs less than passing through the host.
            one = one._replace(may_park=False)
        least = self._least(one)
        if least > (self.ceiling or UNLIMITED):
            raise HandBack(f"it needs at least {limits.in_gib(least)}, which is above max_memory_gib")
        budget = min(int(COMFORT * least), self.ceiling or UNLIMITED)
        beside = self._pixel_bytes(one, budget, streams=True) + self._copied_bytes(direction, are_loaded=False)
        return int((self._peak(one, budget) + beside) / limits.HEADROOM)

    @contextlib.contextmanager
    def _running(self, direction: Direction, shape: Sequence[int], streams: bool) -> Iterator[dict[str, Any]]:
        """The network has ComfyUI's weights inside. This gives the keywords for its call."""
        import comfy.model_management
        import comfy.utils

        one = self._pass_of(direction, shape)
        budget = self._budget(one, streams)
        bar = comfy.utils.ProgressBar(TOTAL)

        def report(done: int, total: int) -> None:
            comfy.model_management.throw_exception_if_processing_interrupted()
            bar.update_absolute(done, total)

        if one.window != self._network.arch.authors_window:
            logging.getLogger("vaezoo").info("vaezoo blends windows of %s frames, to fit in memory.", one.window)
        try:
            tensors = _weights.fetched(self._places_by_direction[direction], self._device, self.vae.vae_dtype)
            with self._binding.borrowing(tensors), torch.no_grad(), progress(report):
                yield {"max_memory": budget, "window": one.window}
        except limits.NoRoomError as error:
            raise HandBack(f"it lacks memory ({error})") from None
        except BudgetError as error:
            raise HandBack(
                f"it needs at least {limits.in_gib(error.minimum)}, and has {limits.in_gib(budget or 0)}"
            ) from None
        except PrecisionError:
            raise HandBack("it overflowed float16") from None
        except RuntimeError as error:
            if not devices.is_out_of_memory(error):
                raise
            raise HandBack("it ran out of memory") from None

    def _budget(self, one: _Pass, streams: bool) -> int | None:
        """The ceiling, or what ComfyUI counts as free if that is less. That includes what it can page out."""
        import comfy.model_management

        if self._device.type == "cpu":
            return self.ceiling
        free = self.vae.patcher.get_free_memory(self._device) - comfy.model_management.extra_reserved_memory()
        beside = self._pixel_bytes(one, None, streams) + self._copied_bytes(one.direction, are_loaded=True)
        room = limits.rounded_down(max(0, int(free * limits.HEADROOM) - beside))
        return min(room, self.ceiling or UNLIMITED)

    @property
    def _device(self) -> torch.device:
        return devices.with_index(torch.device(self.vae.device))

    def _pass_of(self, direction: Direction, shape: Sequence[int]) -> _Pass:
        """Raises `HandBack` for a shape that ComfyUI has rules of its own for."""
        network = self._network
        if reason := self._conventions.left_to_comfyui(direction, shape):
            raise HandBack(reason)
        try:
            if direction == "encode":
                frames = [self._conventions.frames(network, shape[2])] if len(shape) == 5 else []
                cut = *shape[:2], *frames, *shape[-2:]
                ours = _shapes.valid_pixels(network.arch, cut, network.pixel_channels, pad=True)
            else:
                sides = [side * self._packing for side in shape[-2:]]
                ours = shape[0], shape[1] // self._packing**2, *shape[2:-2], *sides
                network.pixel_shape(ours)
        except ShapeError as error:
            raise HandBack(f"it does not take this input ({error})") from None
        one = _Pass(direction, ours, network.arch.authors_window)
        if one.window is None or self._can_ever_fit_on_device(one):
            return one
        return one._replace(window=network.arch.usual_window)

    def _can_ever_fit_on_device(self, one: _Pass) -> bool:
        total = (devices.total_memory(self._device) or math.inf) * limits.HEADROOM
        return self._least(one._replace(shape=(1, *one.shape[1:]), may_park=False)) <= (self.ceiling or total)

    def _pixel_bytes(self, one: _Pass, budget: int | None, streams: bool) -> int:
        """Of the pixels that lie on the device beside the working memory, in float32."""
        pixels = one.shape if one.direction == "encode" else self._network.pixel_shape(one.shape)
        frames = pixels[2] if len(pixels) == 5 else 1
        if streams or one.direction == "encode":
            frames = min(frames, 2 * self._network.temporal_factor + 1)
        if one.direction == "decode" and one.window is None and budget is not None:
            call = self._call(one, budget)  # At its leanest, a stream gives a short clip in one piece.
            frames = max(frames, call.request.most_frames(call.request.chunks(preferred(call).span)))
        return 4 * frames * math.prod(pixels[:2]) * math.prod(pixels[-2:])

    def _copied_bytes(self, direction: Direction, are_loaded: bool) -> int:
        """Of the weights that we copy for a call. Before ComfyUI has loaded them, their device does not tell."""
        places, dtype = self._places_by_direction[direction], self.vae.vae_dtype
        rearranged = sum(place.tensor.numel() for place in places if place.name in self._binding.rearranged)
        device = self._device if are_loaded or not places else places[0].tensor.device
        return _weights.bytes_to_fetch(places, device, dtype) + rearranged * dtype.itemsize

    def _least(self, one: _Pass) -> int:
        try:
            return self._peak(one, 0)
        except BudgetError as error:
            return error.minimum

    def _peak(self, one: _Pass, budget: int) -> int:
        return explain(self._call(one, budget), backward=False).peak

    @torch.no_grad()
    def _call(self, one: _Pass, budget: int) -> Call:
        """Between calls the network is on the meta device, so the planner is told the device that it will run on."""
        network: Autoencoder = self._network
        if network.dtype != self.vae.vae_dtype:
            network.to(self.vae.vae_dtype)
        call = network._call_of_shape(one.direction, one.shape, Options(budget, window=one.window))
        selection = select(self._device, call.request.dtype)
        request = dataclasses.replace(
            call.request,
            device=self._device,
            selection=selection,
            streams=one.direction == "decode",
            may_park=one.may_park and devices.can_park(self._device),
        )
        return call._replace(request=request)

    def _in_their_range(self, y: Tensor) -> Tensor:
        black, white = self._gives
        y = y if (black, white) == (-1, 1) else (y + 1) * ((white - black) / 2) + black
        return y.clamp(black, white) if self._conventions.clamps else y


def _hand_back_if_any(unknown: dict[str, Any]) -> None:
    if unknown:
        raise HandBack(f"it was given {', '.join(unknown)} for ComfyUI's model")
