"""The calls that every autoencoder has."""

import contextlib
import warnings
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Literal, TypeVar, cast

import torch
from torch import Tensor

from . import _shapes
from ._chunking import Direction
from ._errors import BudgetError, ShapeError, UsageError
from ._kernels.compiling import CompiledSteps
from ._kernels.tensors import is_traced
from ._kernels.torch_private import COMPILER_FOLLOWS_US, hidden_from_old_compilers
from ._latents import Posterior, Statistics, posterior_of, unpacked
from ._ops import Block, packing
from ._run import chunk_stream, explain, passes, temporal_tiles
from ._run.call import STEPS, Call
from ._run.explain import Explanation
from ._run.model import HALVES, Network
from ._run.options import Extras, Options, SharedBudget, parse_bytes
from ._run.region import restricted
from ._run.steps import Steps, step
from ._run.thread_mode import ThreadMode
from ._shapes import Shape

Wrap = Literal["width", "height", "both"] | None
WRAPS = (None, "width", "height", "both")
Budget = int | str | SharedBudget | None
Device = torch.device | str | None
Window = tuple[int, int] | None
Region = Sequence[slice] | None
Timestep = float | Sequence[float] | Tensor | None
Generators = torch.Generator | Sequence[torch.Generator] | None
Self = TypeVar("Self", bound="Autoencoder")


class Autoencoder(Network):
    """An image or video autoencoder. Get one from `load` or `create`.

    Pixels lie in [-1, 1] and have the axes (B, C, H, W); video models also take clips, (B, C, T, H, W). Inputs are
    moved to the model's device and dtype. Latents are raw unless they come from `normalize`. No call stores anything
    on the model, so threads and streams can share one.

    Every encoding and decoding call takes these keywords:

    - `max_memory`: bytes, or text such as `"1GiB"`. The same values, within that much working memory. It bounds
      the backward pass too.
    - `wrap`: `"width"`, `"height"` or `"both"`. Pad from the opposite edge, for panoramas and textures.
    - `group`: a `torch.distributed` process group. Its ranks pass the same input, each computes a share of the
      rows, and all get the whole result.
    - `output_device`: where the result is written, such as `"cpu"` for a long clip.
    - `window`: for HunyuanVideo 1, the length and the stride in frames of overlapping windows that are blended. None
      runs the whole clip at once. diffusers uses (16, 12), and the authors' sampler (64, 48).

    Every decoding call also takes these:

    - `output_dtype`: `torch.uint8` gives 0 to 255, converted chunk by chunk on the device, and no gradient. NaN raises.
    - `timestep`: for LTX-Video from 0.9.1 on, how noisy the latents are: a number, or one for each sample. None is 0.
    - `generator`: seeds the noise of the decoders of LTX-Video 0.9.1 and LTX-2.5. Other decoders draw nothing.
    - `steps`: for LTX-2.5, the steps of its diffusion decoder. None takes those of its config.
    """

    @property
    def latent_channels(self) -> int:
        """The channels of raw latents."""
        if self.decoder is None:
            return self._channels("encode")[1] // (1 + self.arch.variational)
        return self._channels("decode")[0]

    @property
    def pixel_channels(self) -> int:
        """The channels of the pictures that `encode` takes."""
        return self._channels("encode")[0]

    @property
    def spatial_factor(self) -> int:
        """Pixels per latent pixel, on each axis."""
        return self.arch.spatial_factor

    @property
    def temporal_factor(self) -> int:
        """Frames per latent frame after the first; 1 for image models."""
        return self.arch.timing.factor

    @property
    def causal(self) -> bool:
        """Whether the model takes clips."""
        return self.arch.takes_clips

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of the first weight."""
        return next(self.parameters()).dtype

    @property
    def device(self) -> torch.device:
        """The device of the first weight."""
        return next(self.parameters()).device

    @hidden_from_old_compilers
    def encode(
        self,
        x: Tensor,
        *,
        pad: bool = False,
        max_memory: Budget = None,
        wrap: Wrap = None,
        group: Any = None,
        output_device: Device = None,
        window: Window = None,
    ) -> Posterior:
        """The posterior over raw latents, with as many axes as `x`.

        Args:
            x: Pixels.
            pad: Reach a valid size by repeating the last row, column and frame, instead of raising a `ShapeError`.
        """
        _shapes.check_tensor(x, "pixels")
        shape = _shapes.valid_pixels(self.arch, tuple(x.shape), self.pixel_channels, pad)
        options = self._options(max_memory, wrap, group, output_device, window)
        moments = self._pass("encode", x, shape, options, extras=Extras())
        return posterior_of(moments, self.arch.variational)

    @hidden_from_old_compilers
    def decode(
        self,
        z: Tensor,
        *,
        size: Sequence[int] | None = None,
        region: Region = None,
        clamp: bool = True,
        max_memory: Budget = None,
        wrap: Wrap = None,
        group: Any = None,
        output_device: Device = None,
        window: Window = None,
        timestep: Timestep = None,
        generator: Generators = None,
        steps: int | None = None,
        output_dtype: torch.dtype | None = None,
    ) -> Tensor:
        """Pixels, with as many axes as `z`.

        Args:
            z: Raw latents.
            size: Crop to (H, W) or (T, H, W), to undo `pad=True`.
            region: One slice, without a step, for each axis after the channels. The result and its gradients equal
                those of `decode(z)[(..., *region)]`, but little more than that part is computed.
            clamp: False leaves out the clamp to [-1, 1] of Wan, Qwen-Image and TAEHV, which stops gradients.
        """
        options = self._options(max_memory, wrap, group, output_device, window, output_dtype)
        extras = Extras(clamp, timestep, generator, settings=self._settings_for(steps))
        if region is not None and size is not None:
            raise UsageError("Pass either region= or size=, and not both. A region can crop as size does.")
        return self._pass("decode", z, self._latents(z), options, extras=extras, size=size, region=region)

    @hidden_from_old_compilers
    def forward(
        self,
        x: Tensor | None = None,
        sample_posterior: bool = False,
        generator: Generators = None,
        *,
        latents: Tensor | None = None,
        region: Region = None,
        pad: bool = False,
        clamp: bool = True,
        max_memory: Budget = None,
        wrap: Wrap = None,
        group: Any = None,
        output_device: Device = None,
        window: Window = None,
        timestep: Timestep = None,
        steps: int | None = None,
    ) -> tuple[Tensor, Posterior | None]:
        """The reconstruction and the posterior: all that a loss needs, in one call through DDP or FSDP.

        Args:
            x: Pixels. The reconstruction has their size.
            sample_posterior: Decode a sample instead of the mode.
            generator: For that sample.
            latents: Instead of `x`: decode these raw latents. The posterior is then None.
            region: With `latents`, as for `decode`.
        """
        decoding: dict[str, Any] = {"max_memory": max_memory, "wrap": wrap, "group": group, "window": window}
        decoding |= {"clamp": clamp, "output_device": output_device, "timestep": timestep, "generator": generator}
        decoding |= {"steps": steps}
        if x is None and latents is not None:
            return self._tied_to_encoder(Autoencoder.decode(self, latents, region=region, **decoding)), None
        if x is None or latents is not None:
            raise UsageError("Pass either pixels or latents=, and not both.")
        if region is not None:
            raise UsageError("region= goes with latents=. To reconstruct a part of the pixels, crop them.")
        shared = self._shared_with_decoder(x, self._options(max_memory, wrap, group, None, window), steps)
        posterior = self.encode(x, pad=pad, max_memory=shared or max_memory, wrap=wrap, group=group, window=window)
        z = posterior.sample(generator) if sample_posterior else posterior.mode()
        return self.decode(z, size=x.shape[2:], **decoding), posterior

    @hidden_from_old_compilers
    def encode_step(
        self,
        x: Tensor,
        cache: dict[str, Tensor],
        *,
        last: bool = False,
        max_memory: Budget = None,
        wrap: Wrap = None,
        group: Any = None,
        output_device: Device = None,
        window: Window = None,
    ) -> tuple[Posterior, dict[str, Tensor]]:
        """Encode the next frames of a stream, and return the next cache. `{}` starts a stream; `cache` is not changed.

        Any cut gives the same latents: frames that do not yet fill a latent frame wait in the cache, so a posterior
        may have no frames. Only CogVideoX differs: it takes at least 8 frames first, usually 9, and then multiples of
        8.

        `last=True` ends the stream. Waiting frames are padded by repeating the last one, and the cache comes back
        empty.
        """
        _shapes.valid_pixels(self.arch, self._frame_of(x, "pixels"), self.pixel_channels, False)
        options = self._options(max_memory, wrap, group, output_device, window)
        moments, cache = step(Steps(self, "encode", options), x, cache, last)
        return posterior_of(moments, self.arch.variational), cache

    @hidden_from_old_compilers
    def decode_step(
        self,
        z: Tensor,
        cache: dict[str, Tensor],
        *,
        last: bool = False,
        clamp: bool = True,
        max_memory: Budget = None,
        wrap: Wrap = None,
        group: Any = None,
        output_device: Device = None,
        window: Window = None,
        timestep: Timestep = None,
        generator: Generators = None,
        steps: int | None = None,
        output_dtype: torch.dtype | None = None,
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """Decode the next latent frames of a stream, and return the next cache. `cache` is not changed.

        Any cut gives the same frames. Only CogVideoX differs: it takes at least 2 latent frames first, usually 3, and
        then multiples of 2.

        `last=True` ends the stream, and the cache comes back empty. LTX's decoder looks ahead and windows overlap, so
        they hold frames back until then. LTX-2.5 holds all of them back. The `z` of that step may have no frames.
        """
        self._checked_chunk(z)
        options = self._options(max_memory, wrap, group, output_device, window, output_dtype)
        extras = Extras(clamp, timestep, generator, settings=self._settings_for(steps))
        return step(Steps(self, "decode", options, extras), z, cache, last)

    def decode_stream(
        self,
        z: Tensor | Iterable[Tensor],
        *,
        size: Sequence[int] | None = None,
        clamp: bool = True,
        max_memory: Budget = None,
        wrap: Wrap = None,
        group: Any = None,
        output_device: Device = None,
        window: Window = None,
        timestep: Timestep = None,
        generator: Generators = None,
        steps: int | None = None,
        output_dtype: torch.dtype | None = None,
    ) -> Iterator[Tensor]:
        """As `decode`, but yield frames as they are done. An image comes in one piece.

        `z` may also be an iterable of latents, such as a generator: the chunks of one clip, cut as for `decode_step`.
        """
        options = self._options(max_memory, wrap, group, output_device, window, output_dtype)
        extras = Extras(clamp, timestep, generator, settings=self._settings_for(steps))
        if isinstance(z, Iterable) and not hasattr(z, "shape") and not isinstance(z, Posterior):
            chunks = map(self._checked_chunk, z)
            pieces = chunk_stream.decode_chunks(Steps(self, "decode", options, extras), chunks, size)
            return ThreadMode.current(self.device).kept_for(pieces)
        z = cast(Tensor, z)
        call, clip = self._clip_call("decode", z, self._latents(z), options, extras=extras, size=size, streams=True)
        pieces = passes.stream(call, clip) if window is None else temporal_tiles.stream(call, clip)
        return pieces if clip is z else (y.squeeze(2) for y in pieces)

    def normalize(self, z: Tensor, *, conditioning: bool = False) -> Tensor:
        """Raw latents to what the diffusion model sees. FLUX.2 also packs 2×2 patches into channels.

        Args:
            z: Raw latents.
            conditioning: They condition an image-to-video model. CogVideoX 1.5 divides those by its scale instead
                (`invert_scale_latents`); for the other models this changes nothing.
        """
        self._latents(z)
        return self._known_statistics(conditioning).normalize(z)

    def denormalize(self, z: Tensor, *, conditioning: bool = False, size: Sequence[int] | None = None) -> Tensor:
        """The inverse of `normalize`: what the diffusion model gives, to raw latents.

        Args:
            z: Normalised latents. With `size`, they may be (B, tokens, C), as LTX's and FLUX's pipelines give.
            conditioning: As for `normalize`.
            size: That of the pixels which packed latents stand for: (H, W) or (T, H, W).
        """
        _shapes.check_tensor(z, "latents")
        statistics = self._known_statistics(conditioning)
        rows, columns = statistics.patch
        channels = self.latent_channels * rows * columns
        if z.ndim == 3 and (size is not None or z.shape[2] in (channels, 4 * channels)):
            if size is None:
                raise ShapeError(
                    f"Latents of the shape {tuple(z.shape)} are packed into tokens. Pass the pixels' size, as "
                    f"size=({'frames, ' * self.causal}height, width)."
                )
            *frames, height, width = self.latent_shape((1, self.pixel_channels, *size))[2:]
            z = unpacked(z, channels, (*frames, height // rows, width // columns))
        _shapes.check_axes(self.arch, tuple(z.shape), channels, "normalised latents")
        return statistics.denormalize(z)

    def latent_shape(self, shape: Sequence[int], *, pad: bool = False) -> torch.Size:
        """The shape of the latents that `encode` gives for pixels of `shape`."""
        valid = _shapes.valid_pixels(self.arch, tuple(shape), self.pixel_channels, pad)
        channels = self._channels("encode")[1] // (1 + self.arch.variational)
        return torch.Size(_shapes.output_shape(self.arch, self._timing(), "encode", valid, channels))

    def pixel_shape(self, shape: Sequence[int]) -> torch.Size:
        """The shape that `decode` gives for latents of `shape`."""
        _shapes.check_axes(self.arch, tuple(shape), self.latent_channels, "latents")
        return torch.Size(
            _shapes.output_shape(self.arch, self._timing(), "decode", tuple(shape), self._channels("decode")[1])
        )

    def estimate_memory(
        self,
        direction: Literal["encode", "decode"],
        shape: Sequence[int],
        max_memory: Budget = None,
        *,
        wrap: Wrap = None,
        group: Any = None,
        window: Window = None,
        region: Region = None,
        steps: int | None = None,
        backward: bool = False,
    ) -> int:
        """The peak bytes of that call without gradients, above the weights, the input and the output.

        With `backward`, it is the peak of both passes, for the input and for the weights that now need gradients.

        Raises:
            BudgetError: `max_memory` is too small.
        """
        keywords: dict[str, Any] = {"wrap": wrap, "group": group, "window": window, "region": region, "steps": steps}
        with torch.no_grad():
            return self.explain(direction, shape, max_memory, **keywords, backward=backward).peak

    def explain(
        self,
        direction: Literal["encode", "decode"],
        shape: Sequence[int],
        max_memory: Budget = None,
        *,
        wrap: Wrap = None,
        group: Any = None,
        window: Window = None,
        region: Region = None,
        steps: int | None = None,
        backward: bool = False,
    ) -> Explanation:
        """How that call would run here, in this grad mode and with this backend, and why. It runs nothing.

        With `backward`, it is the plan of both passes, as for `estimate_memory`.
        """
        call = self._call_of_shape(direction, shape, self._options(max_memory, wrap, group, None, window), steps)
        if region is not None and direction != "decode":
            raise UsageError("region= is for decoding. To encode a part of the pixels, crop them.")
        if backward:  # Where a region is cut depends on whether there are gradients.
            call = call.with_request(gradients="needed")
        return explain.explain(self._in_region(call, tuple(shape), region), backward)

    def prepack(self: Self, enabled: bool = True) -> Self:
        """For serving: transform each convolution's weights for its kernel once, instead of in every call.

        A layer is packed when it first runs without gradients, and again for a size that takes another kernel. That
        costs memory beside the weights, which no budget counts: up to four times their size on a CPU in float32, and
        otherwise about their size. The `state_dict` does not change.

        Loading weights, casting, moving and in-place edits drop what was packed. torch keeps no record of an edit made
        through `.data` or NumPy, as PEFT's merging is. On a CPU a sample of the values is compared, which shows most of
        them; after any such edit, call `prepack()` again.

        Args:
            enabled: False frees what was packed, and stops packing.
        """
        packing.set_packing((m for m in self.modules() if isinstance(m, torch.nn.Conv2d | torch.nn.Conv3d)), enabled)
        return self

    def set_checkpointing(self: Self, enabled: bool = True, *, offload: bool = False) -> Self:
        """Recompute activations in the backward pass, by block and by chunk, in training and in eval mode.

        Args:
            enabled: On or off.
            offload: Keep what is left, the borders between a clip's chunks, on the CPU.
        """
        self._checkpointing, self._offload_borders = enabled, offload
        for module in self.modules():
            if isinstance(module, Block):
                module.checkpointing = enabled
        return self

    def compile(self: Self, *args: Any, **kwargs: Any) -> Self:  # type: ignore[override]
        """Compile what every encoding and decoding call runs, with the arguments of `torch.compile`."""
        if not COMPILER_FOLLOWS_US:
            warnings.warn("vaezoo compiles nothing before torch 2.11. The model runs as it is.", stacklevel=2)
            return self
        self._compiled_steps = CompiledSteps(STEPS, args, kwargs)
        return self

    def _options(self, max_memory: Budget, *others: Any) -> Options:
        return checked_options(self._max_memory if max_memory is None else max_memory, *others)

    @hidden_from_old_compilers
    def _pass(
        self,
        direction: Direction,
        x: Tensor,
        shape: Shape,
        options: Options,
        *,
        extras: Extras,
        size: Sequence[int] | None = None,
        region: Region = None,
    ) -> Tensor:
        """The raw output for `x`, which has or is to be padded to `shape`."""
        call, clip = self._clip_call(direction, x, shape, options, extras=extras, size=size, streams=False)
        call = self._in_region(call, shape, region)
        y = passes.run(call, clip)[0] if options.window is None else temporal_tiles.run(call, clip)
        assert y is not None
        return y if clip is x else y.squeeze(2)

    def _clip_call(
        self,
        direction: Direction,
        x: Tensor,
        shape: Shape,
        options: Options,
        *,
        extras: Extras,
        size: Sequence[int] | None,
        streams: bool,
    ) -> tuple[Call, Tensor]:
        """The call and its input. To a video model, an image is a clip of one frame."""
        if size is not None:
            size = _shapes.checked_size(size, _shapes.output_shape(self.arch, self._timing(), direction, shape, 0))
        if self.arch.has_frame_axis and x.ndim == 4:
            x, shape = x.unsqueeze(2), (*shape[:2], 1, *shape[2:])
        return self._call(direction, shape, options, x, extras=extras, size=tuple(size or ()), streams=streams), x

    def _in_region(self, call: Call, latent_shape: Shape, region: Region) -> Call:
        if region is None:
            return call
        pixel_shape = _shapes.output_shape(self.arch, call.request.timing, "decode", latent_shape, 0)
        ranges = _shapes.checked_region(region, pixel_shape)
        is_image_as_clip = call.request.is_clip and len(ranges) == 2
        return restricted(call, (range(1), *ranges) if is_image_as_clip else ranges)

    def _call_of_shape(
        self, direction: Direction, shape: Sequence[int], options: Options, steps: object = None
    ) -> Call:
        if direction not in HALVES:
            raise UsageError(f"direction must be 'encode' or 'decode', not {direction!r}.")
        (self.latent_shape if direction == "encode" else self.pixel_shape)(shape)
        shape = (*shape[:2], 1, *shape[2:]) if self.arch.has_frame_axis and len(shape) == 4 else tuple(shape)
        return self._call(direction, shape, options, extras=Extras(settings=self._settings_for(steps)))

    def _shared_with_decoder(self, x: Tensor, options: Options, steps: object = None) -> SharedBudget | None:
        """The budget for encoding `x`, if a decoding follows: what the encoder keeps must leave the decoder room."""
        budget = options.max_memory
        if budget is None or not torch.is_grad_enabled() or is_traced() or not isinstance(x, Tensor):
            return None
        call = self._call_of_shape("decode", self.latent_shape(x.shape, pad=True), options, steps)
        decoder_peak = budget
        if x.requires_grad or any(weight.requires_grad for weight in self.parameters()):
            with contextlib.suppress(BudgetError):
                decoder_peak = explain.explain(call, backward=True).peak
        return SharedBudget(budget, saved_activation_limit=budget - decoder_peak)

    def _checked_chunk(self, z: Tensor) -> Tensor:
        _shapes.check_axes(self.arch, self._frame_of(z, "latents"), self.latent_channels, "latents")
        return z

    def _latents(self, z: Tensor) -> tuple[int, ...]:
        _shapes.check_tensor(z, "latents")
        _shapes.check_axes(self.arch, tuple(z.shape), self.latent_channels, "latents")
        return tuple(z.shape)

    def _frame_of(self, x: Tensor, name: str) -> tuple[int, ...]:
        """The shape of one frame of a step's input, which may have any number of them, or none."""
        if not self.arch.takes_clips:
            raise UsageError(f"{self.arch.family} is an image model and has no steps. Use encode and decode.")
        _shapes.check_tensor(x, name)
        if x.ndim != 5:
            raise ShapeError(f"A step takes {name} with the axes (B, C, T, H, W), but got the shape {tuple(x.shape)}.")
        return (*x.shape[:2], *x.shape[3:])

    def _known_statistics(self, conditioning: bool) -> Statistics:
        statistics = self._statistics()
        if statistics is None:
            names = ", ".join(self._candidates)
            how = f"load it with like= one of: {names}" if names else "give them in its config"
            raise UsageError(f"This model's latent statistics are unknown, and shapes cannot tell them: {how}.")
        channels = self.latent_channels * statistics.patch[0] * statistics.patch[1]
        if {len(statistics.mean), len(statistics.std)} - {1, channels}:
            raise UsageError(
                f"The config has {len(statistics.mean)} latents_mean and {len(statistics.std)} latents_std "
                f"for {channels} latent channels."
            )
        return self.arch.for_conditioning(statistics) if conditioning else statistics

    def _tied_to_encoder(self, y: Tensor) -> Tensor:
        """DDP waits for a gradient of every trainable weight, so the idle encoder gets zeros."""
        if not (torch.is_grad_enabled() and torch.distributed.is_available() and torch.distributed.is_initialized()):
            return y
        idle = [m for m in (getattr(self, name, None) for name in HALVES["encode"]) if m is not None]
        weights = [p for m in idle for p in m.parameters() if p.requires_grad and not hasattr(p, "device_mesh")]
        return y + torch.stack([p[:0].sum().float() for p in weights]).sum().to(y) if weights else y


def checked_options(
    max_memory: Budget,
    wrap: Wrap = None,
    group: Any = None,
    output_device: Device = None,
    window: Window = None,
    output_dtype: torch.dtype | None = None,
) -> Options:
    if wrap not in WRAPS:
        raise UsageError(f"wrap must be one of {WRAPS}, not {wrap!r}.")
    if output_dtype not in (None, torch.uint8) and not getattr(output_dtype, "is_floating_point", False):
        raise UsageError(f"output_dtype must be torch.uint8 or a floating-point dtype, not {output_dtype!r}.")
    window = tuple(window) if isinstance(window, list) else window
    options = Options(wrap=wrap, group=group, output_device=output_device, window=window, output_dtype=output_dtype)
    if isinstance(max_memory, SharedBudget):
        return options._replace(**max_memory._asdict())
    return options if max_memory is None else options._replace(max_memory=parse_bytes(max_memory))
