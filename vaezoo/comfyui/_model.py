"""What takes the place of ComfyUI's inner model."""

import contextlib
import dataclasses
import functools
import logging
import math
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from .._autoencoder import Autoencoder
from .._checkpoints import files, recognize
from .._checkpoints.checkpoint import Checkpoint
from .._checkpoints.settings import Claims
from .._chunking import Direction
from .._errors import BudgetError, CheckpointError
from .._kernels import devices
from .._kernels.select import select
from .._progress import TOTAL, progress
from .._run.call import Call
from .._run.explain import explain
from .._run.limits import HEADROOM
from .._run.options import Options
from .._run.plan import choose
from ._weights import Weights

COMFORT = 1.5
"""ComfyUI is asked for this many times the least memory that a call needs. Close to the least, bands get slow."""


class Served(Weights):
    """Holds the weights. Our network gets views of them for the length of each call, so it keeps none on a GPU."""

    def __init__(self, original: Any, ceiling: int | None) -> None:
        super().__init__()
        stock, self.original, self._ceiling = original.first_stage_model, original, ceiling
        tensors = {name: value.to(original.patcher.offload_device) for name, value in stock.state_dict().items()}
        container = files.of_mapping(tensors)
        self._conventions = recognize.select(container.tensors)[0].in_comfyui(stock)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # They are about latent statistics, which ComfyUI keeps elsewhere.
            self._checkpoint = Checkpoint(container, Claims(described=self._conventions.config()))
        self._checkpoint.model.eval().requires_grad_(False).to(original.vae_dtype)
        self._blanks = self._checkpoint.model.state_dict(keep_vars=True)
        self._packing = math.isqrt(original.latent_channels // self._vae.latent_channels)
        factor = self._vae.spatial_factor * self._packing
        if self._conventions.knows_its_compression and factor != original.spacial_compression_decode():
            raise CheckpointError("has the weights of one that we know, but other latents")
        self.hold(tensors)
        for name in self._conventions.attributes:
            setattr(*self.owner_of(name), functools.reduce(getattr, name.split("."), stock))
        self.comfy_has_chunked_io = self._vae.causal
        self._black, self._white = original.process_input(torch.tensor([0.0, 1.0])).flatten()[[0, -1]].tolist()
        # The range that its model gives may differ from the one that it takes. No clamp reaches these two values.
        at_zero, at_half = original.process_output(torch.tensor([0.0, 0.5])).flatten()[[0, -1]].tolist()
        self._gives = [(level - at_zero) / (2 * (at_half - at_zero)) for level in (0, 1)]

    @property
    def _vae(self) -> Autoencoder:
        return self._checkpoint.model

    def encode(self, x: Tensor, device: Any = None, **_: Any) -> Tensor:
        """The posterior's mode. A clip may lie on the CPU."""
        x = x[:, :, : self._conventions.frames(self._vae, x.shape[2])] if x.ndim == 5 else x
        if (self._black, self._white) != (-1, 1):
            x = (x - self._black) * (2 / (self._white - self._black)) - 1
        options = self._options("encode", self._padded(x.shape))
        with self._running() as vae:
            z = self._conventions.to_theirs(vae, vae.encode(x, pad=True, **options).mode())
        return z[:, :, : self._conventions.latent_frames(vae, x.shape[2])] if x.ndim == 5 else z

    def decode(self, z: Tensor, output_buffer: Tensor | None = None, **_: Any) -> Tensor:
        """With `output_buffer`, only one chunk of frames at a time lies on the device."""
        z, how = self._conventions.decoding(self, self._vae, z)
        options = self._options("decode", self._unpacked(z.shape))
        with self._running() as vae:
            z, done = self._conventions.to_ours(vae, z), 0
            if output_buffer is None:
                return self._in_their_range(vae.decode(z, **how, **options))
            for piece in vae.decode_stream(z, **how, **options):
                output_buffer[:, :, done : done + piece.shape[2]] = self._in_their_range(piece)
                done += piece.shape[2]
        return output_buffer

    encode_tiled, decode_tiled = encode, decode

    def decode_output_shape(self, shape: Sequence[int]) -> torch.Size:
        return self._vae.pixel_shape(self._unpacked(shape))

    def memory_used(self, direction: Direction, shape: Sequence[int], dtype: torch.dtype | None = None) -> int:
        """The bytes that ComfyUI should free for one sample. The call uses more only if more is free."""
        shape = (1, *shape[1:])
        shape = self._padded(shape) if direction == "encode" else self._unpacked(shape)
        pixels = shape if direction == "encode" else self._vae.pixel_shape(shape)
        window = self._options(direction, shape)["window"]
        budget = min(int(COMFORT * self._least(direction, shape, window)), self._ceiling or 1 << 62)
        working = self._peak(direction, shape, budget, window)
        frames = min(pixels[2], 2 * self._vae.temporal_factor + 1) if len(pixels) == 5 else 1
        if direction == "decode" and window is None:  # At its leanest, a stream gives a short clip in one piece.
            call = self._call(direction, shape, budget, window)
            frames = max(frames, call.request.most_frames(call.request.chunks(choose(call).span)))
        on_device = 4 * frames * math.prod(pixels[:2]) * math.prod(pixels[-2:])
        return int((working + on_device + self._copied_bytes) / HEADROOM)

    @functools.cached_property
    def _copied_bytes(self) -> int:
        """Of the weights that are no views of ComfyUI's, since it stores them in another order or dtype."""
        held = {name: torch.empty_like(value, device="meta") for name, value in self.state_dict().items()}
        shared = {id(value.untyped_storage()) for value in held.values()}
        return sum(t.nbytes for t in self._ours(held, "meta").values() if id(t.untyped_storage()) not in shared)

    def _ours(self, held: dict[str, Tensor], device: Any) -> dict[str, Tensor]:
        views = self._checkpoint.views(held)
        return {n: views[n].reshape(b.shape).to(device, b.dtype) for n, b in self._blanks.items() if n in views}

    def _options(self, direction: Direction, shape: Sequence[int]) -> dict[str, Any]:
        free, arch = devices.free_memory(self.original.device), self._vae.arch
        ceiling = None if free is not None and free * HEADROOM < (self._ceiling or 0) else self._ceiling
        if (window := arch.authors_window) is not None:
            total = (devices.total_memory(self.original.device) or math.inf) * HEADROOM
            if self._least(direction, (1, *shape[1:]), window) > (self._ceiling or total):
                window = arch.usual_window
                logging.getLogger("vaezoo").info("vaezoo blends windows of %s frames, to fit in memory.", window)
        return {"max_memory": ceiling, "window": window}

    def _least(self, direction: Direction, shape: Sequence[int], window: Any) -> int:
        try:
            return self._peak(direction, shape, 0, window)
        except BudgetError as error:
            return error.minimum

    def _peak(self, direction: Direction, shape: Sequence[int], budget: int, window: Any) -> int:
        return explain(self._call(direction, shape, budget, window), backward=False).peak

    @torch.no_grad()
    def _call(self, direction: Direction, shape: Sequence[int], budget: int, window: Any) -> Call:
        """Between calls the network is on the meta device, so the planner is told the device that it will run on."""
        call, device = self._vae._call_of_shape(direction, shape, Options(budget, window=window)), self.original.device
        request = dataclasses.replace(
            call.request, device=device, selection=select(device, call.request.dtype), streams=direction == "decode"
        )
        return call._replace(request=request)

    def _padded(self, shape: Sequence[int]) -> tuple[int, ...]:
        frames = [self._conventions.frames(self._vae, shape[2])] if len(shape) == 5 else []
        return tuple(self._vae.pixel_shape(self._vae.latent_shape((*shape[:2], *frames, *shape[-2:]), pad=True)))

    def _unpacked(self, shape: Sequence[int]) -> tuple[int, ...]:
        return shape[0], shape[1] // self._packing**2, *shape[2:-2], *(side * self._packing for side in shape[-2:])

    def _in_their_range(self, y: Tensor) -> Tensor:
        black, white = self._gives
        y = y if (black, white) == (-1, 1) else (y + 1) * ((white - black) / 2) + black
        return y.clamp(black, white) if self._conventions.clamps else y

    @contextlib.contextmanager
    def _running(self) -> Iterator[Autoencoder]:
        import comfy.model_management
        import comfy.utils

        bar = comfy.utils.ProgressBar(TOTAL)

        def report(done: int, total: int) -> None:
            comfy.model_management.throw_exception_if_processing_interrupted()
            bar.update_absolute(done, total)

        try:
            self._assign(self._ours(self.state_dict(), self.original.device))
            with torch.no_grad(), progress(report):
                yield self._vae
        finally:
            self._assign(self._blanks)

    def _assign(self, tensors: dict[str, Tensor]) -> None:
        for path, module in self._vae.named_modules():
            for slots in (module._parameters, module._buffers):
                for name in slots:
                    slots[name] = tensors.get(f"{path}.{name}" if path else name, slots[name])  # type: ignore[assignment]
