"""The encoder, which is causal, and the decoder, which looks ahead and may take a timestep and add noise."""

import math
import numbers
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from ..._autoencoder import Autoencoder
from ..._cache import Cache
from ..._chunking import Direction, Timing
from ..._errors import ShapeError, UsageError
from ..._latents import Statistics, standard_normal, unrounded
from ..._ops import (
    Block,
    Carried,
    Carry,
    Cell,
    FeatureMap,
    entry_point,
    fold,
    mapped,
    no_frames,
    norm,
    run_with_cache,
    unfold,
)
from ..._ops.calling import invoke
from ..._run.steps import FIXED
from .blocks import Conv, Downsample, Embedder, Residual, Upsample, modulations, pixel_norm
from .config import CELLS, DecoderStage, EncoderStage
from .timing import TO_THE_END, Lookahead

AS_CONFIGURED: Any = object()
"""The default of `flush_lookahead`, for a half that is called by itself: a whole clip, as the config says."""


class DownStage(Block):
    def __init__(self, arch: Any, spec: EncoderStage) -> None:
        super().__init__()
        width, border, folds = spec.width, arch.border("encode"), spec.downsampler in CELLS
        self.resnets = nn.ModuleList(Residual(arch, width, width, border) for _ in range(spec.blocks))
        self.downsamplers = None
        if spec.downsampler is not None:
            sampler = (
                Downsample(width, spec.outputs, spec.cell, border) if folds else Conv(width, width, (2, 2, 2), border)
            )
            self.downsamplers = nn.ModuleList([sampler])
        self.conv_out = Residual(arch, width, spec.outputs, border) if width != spec.outputs and not folds else None

    def forward(self, x: FeatureMap, cache: Cache | None = None, flush_lookahead: int | None = None) -> Carried:
        carry = Carry(self, cache)
        for child in (self.resnets, self.downsamplers, self.conv_out):
            x = carry.block(child, x, flush_lookahead=flush_lookahead)
        return x, carry.cache


class UpStage(Block):
    def __init__(self, arch: Any, inputs: int, spec: DecoderStage) -> None:
        super().__init__()
        width, wide, border, timed = (
            spec.width,
            spec.width * spec.factor,
            arch.border("decode"),
            arch.timestep_conditioning,
        )
        self.time_embedder = Embedder(4 * width) if timed else None
        self.conv_in = Residual(arch, inputs, wide, border, noisy=spec.noise) if inputs != wide else None
        self.upsamplers = (
            nn.ModuleList([Upsample(wide, width, spec.cell, spec.residual, border)]) if spec.upsampler else None
        )
        self.resnets = nn.ModuleList(
            Residual(arch, width, width, border, timed, spec.noise) for _ in range(spec.blocks)
        )

    def forward(
        self,
        x: FeatureMap,
        timestep: Tensor | None = None,
        noise: Any = (),
        cache: Cache | None = None,
        flush_lookahead: int | None = None,
    ) -> Carried:
        carry = Carry(self, cache)
        embedding = None if timestep is None or self.time_embedder is None else invoke(self.time_embedder, timestep)
        x = carry.block(self.conv_in, x, None, noise, flush_lookahead=flush_lookahead)
        x = carry.block(self.upsamplers, x, flush_lookahead=flush_lookahead)
        for number in range(len(self.resnets)):  # One at a time, so that the upsampler's result is freed.
            x = carry.block(self.resnets, x, embedding, noise, only=number, flush_lookahead=flush_lookahead)
        return x, carry.cache


def _patch(arch: Any) -> Cell:
    """The column offset is the slower index, the opposite of the resamplers' cells."""
    return Cell(space=arch.patch_size, order="c t w h")


class Encoder(Block):
    def __init__(self, arch: Any) -> None:
        super().__init__()
        stages, middle, _ = arch.structure()
        border, width = arch.border("encode"), stages[-1].outputs
        self.patch, self.is_causal = _patch(arch), arch.encoder_causal
        self.conv_in = Conv(arch.in_channels * self.patch.size, stages[0].width, border=border)
        self.down_blocks = nn.ModuleList(DownStage(arch, spec) for spec in stages)
        self.mid_block = DownStage(arch, EncoderStage(width, middle, None, width))
        self.norm_out, self.conv_act = pixel_norm(), nn.SiLU()
        self.conv_out = Conv(width, arch.latent_channels + 1, border=border)

    @entry_point
    def forward(
        self, x: FeatureMap, cache: Cache | None = None, flush_lookahead: int | None = AS_CONFIGURED
    ) -> Carried:
        carry, x = Carry(self, cache), fold(x, self.patch)
        flush_lookahead = (
            flush_lookahead if flush_lookahead is not AS_CONFIGURED else None if self.is_causal else TO_THE_END
        )
        for child in (self.conv_in, self.down_blocks, self.mid_block):
            x = carry.block(child, x, flush_lookahead=flush_lookahead)
        y = carry.block(self.conv_out, norm(self.norm_out, x, self.conv_act), flush_lookahead=flush_lookahead)
        latents = y.shape[1] - 1

        def moments(band: Tensor) -> Tensor:
            """The last channel is the log-variance of all the others."""
            return torch.cat([band[:, :latents], band[:, latents:].expand(-1, latents, -1, -1, -1)], 1)

        return mapped(moments, y, shape=(y.shape[0], 2 * latents, *y.shape[2:]), copies=0.5), carry.cache


class Decoder(Block):
    own_weights = ("timestep_scale_multiplier", "scale_shift_table")

    def __init__(self, arch: Any) -> None:
        super().__init__()
        stages, border, timed = arch.structure().decoder, arch.border("decode"), arch.timestep_conditioning
        width = stages[-1].width
        self.patch, self.is_causal = _patch(arch), arch.decoder_causal
        self.conv_in = Conv(arch.latent_channels, stages[0].width, border=border)
        self.mid_block = UpStage(arch, stages[0].width, stages[0])
        self.up_blocks = nn.ModuleList(UpStage(arch, stages[i].width, spec) for i, spec in enumerate(stages[1:]))
        self.norm_out, self.conv_act = pixel_norm(), nn.SiLU()
        self.conv_out = Conv(width, arch.out_channels * self.patch.size, border=border)
        self.timestep_scale_multiplier = nn.Parameter(torch.tensor(1000.0)) if timed else None
        self.time_embedder = Embedder(2 * width) if timed else None
        self.scale_shift_table = nn.Parameter(torch.randn(2, width) / width**0.5) if timed else None
        self.noise_scales: list[int] = []
        """For each map of noise in running order, its side over that of the latents."""
        self._number_layers(math.prod(stage.cell.time for stage in stages))

    def _number_layers(self, frames_per_latent: int) -> None:
        delay, rate, scale = 0, frames_per_latent, 1
        for module in self._in_running_order():
            for layer in (layer for layer in module.modules() if isinstance(layer, Conv)):
                layer.delay = delay = delay + rate
            if isinstance(module, Upsample):
                rate, scale = rate // module.cell.time, scale * module.cell.space
            elif isinstance(module, Residual) and module.per_channel_scale1 is not None:
                module.noise_number = len(self.noise_scales)
                self.noise_scales += [scale, scale]

    def _in_running_order(self) -> Iterator[nn.Module]:
        yield self.conv_in
        for stage in (self.mid_block, *self.up_blocks):
            yield from (*[stage.conv_in] * (stage.conv_in is not None), *(stage.upsamplers or ()), *stage.resnets)  # type: ignore[misc,list-item]
        yield self.conv_out

    def drawn_noise(self, sides: Sequence[int], like: Tensor, generator: Any = None) -> list[Tensor]:
        """Each map is shared by all samples, channels and frames."""
        shapes = [(sides[0] * scale, sides[1] * scale) for scale in self.noise_scales]
        return [standard_normal(like.new_empty(1, *shape), generator)[None, None] for shape in shapes]

    @entry_point
    def forward(
        self,
        z: FeatureMap,
        timestep: Tensor | None = None,
        noise: Any = (),
        cache: Cache | None = None,
        flush_lookahead: int | None = AS_CONFIGURED,
    ) -> Carried:
        carry, embedding = Carry(self, cache), None
        flush_lookahead = (
            flush_lookahead if flush_lookahead is not AS_CONFIGURED else None if self.is_causal else TO_THE_END
        )
        if timestep is not None and self.time_embedder is not None and self.timestep_scale_multiplier is not None:
            timestep = timestep * self.timestep_scale_multiplier.to(timestep)
            embedding = invoke(self.time_embedder, timestep)
        x = carry.block(self.conv_in, z, flush_lookahead=flush_lookahead)
        for child in (self.mid_block, self.up_blocks):
            x = carry.block(child, x, timestep, noise, flush_lookahead=flush_lookahead)
        x = (
            norm(self.norm_out, x, self.conv_act, **modulations(self.scale_shift_table, embedding)[0])
            if x.shape[2]
            else x
        )
        y = carry.block(self.conv_out, x, flush_lookahead=flush_lookahead)
        return unfold(y, self.patch) if y.shape[2] else no_frames(
            y, y.shape[1] // self.patch.size, self.patch.space
        ), carry.cache


class WithLTXLatents(Autoencoder):
    """A model whose encoder is an `Encoder`, and whose latent statistics are among its weights."""

    arch: Any
    latents_mean: Tensor
    latents_std: Tensor
    _keeps_statistics_wide = True

    def __init__(self, arch: Any) -> None:
        super().__init__(arch)
        self.register_buffer("latents_mean", torch.zeros(arch.latent_channels))
        self.register_buffer("latents_std", torch.ones(arch.latent_channels))

    def _first_entry(self, direction: Direction) -> tuple[str, int]:
        return "conv_in.conv", self.arch.patch_size if direction == "encode" else 1

    def _channels(self, direction: Direction) -> tuple[int, int]:
        inputs, outputs = super()._channels(direction)
        has_layer = direction == "encode" and self.encoder is not None
        return inputs, 2 * (outputs - 1) if has_layer else outputs

    def _statistics(self) -> Statistics | None:
        return (
            None
            if self.latents_std is None
            else Statistics(self.latents_mean, self.latents_std, self.arch.scaling_factor)
        )

    def _store_statistics(self, mean: Tensor, std: Tensor) -> None:
        self.latents_mean.copy_(mean)
        self.latents_std.copy_(std)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "WithLTXLatents":
        """Casting the model does not round its latent statistics."""
        kept = {
            name: value for name, value in self._buffers.items() if value is not None and self._keeps_statistics_wide
        }
        super()._apply(fn, recurse)
        self._buffers.update({name: unrounded(fn)(value) for name, value in kept.items()})
        return self


class LTX(WithLTXLatents):
    _halves: ClassVar[tuple[Any, Any]] = (Encoder, Decoder)

    def __init__(self, arch: Any) -> None:
        super().__init__(arch)
        self.encoder, self.decoder = (half(arch) for half in self._halves)
        self._centred_delay = arch.structure().delay()

    def _encode_chunk(  # type: ignore[override]
        self, x: FeatureMap, cache: Cache | None, flush_lookahead: int | None = None, **_: Any
    ) -> Carried:
        return run_with_cache(self.encoder, x, cache=cache, flush_lookahead=flush_lookahead)

    def _decode_chunk(  # type: ignore[override]
        self, z: FeatureMap, cache: Cache | None, flush_lookahead: int | None = None, conditions: Any = None, **_: Any
    ) -> Carried:
        conditions = conditions or {}
        noise = [conditions[f"{FIXED}noise.{i}"] for i in range(len(conditions) - ("timestep" in conditions))]
        return run_with_cache(
            self.decoder, z, conditions.get("timestep"), noise=noise, cache=cache, flush_lookahead=flush_lookahead
        )

    def _timing(self) -> Timing:
        """Users switch a half's `is_causal`, so that counts before the config."""
        encoder, decoder = (getattr(self.encoder, "is_causal", True), getattr(self.decoder, "is_causal", True))
        return self._lookahead(encoder, decoder)

    def _lookahead(self, causal_encoder: bool, causal_decoder: bool) -> Timing:
        return Lookahead(self.arch.timing.factor, 0 if causal_decoder else self._centred_delay, not causal_encoder)

    def _conditions(self, direction: Direction, x: Tensor, fixed: Cache, **given: Any) -> dict[str, Tensor]:
        if direction == "encode":
            return {}
        device, dtype = self._placement(direction, x)
        if self.arch.timestep_conditioning:
            conditions = {"timestep": timesteps(given.get("timestep"), x.shape[0], device, dtype)}
        else:
            conditions = super()._conditions(direction, x, fixed, **given)
        if not fixed and getattr(self.decoder, "noise_scales", None):
            generator = given.get("generator")
            generator = generator[0] if isinstance(generator, list | tuple) else generator
            noise = self.decoder.drawn_noise(x.shape[-2:], torch.empty(0, device=device, dtype=dtype), generator)
            fixed = {f"{FIXED}noise.{i}": values for i, values in enumerate(noise)}
        return conditions | fixed


def timesteps(timestep: Any, batch: int, device: torch.device, dtype: torch.dtype) -> Tensor:
    """One for each sample, in at least float32. None is 0, which says that the latents have no noise."""
    wide = torch.promote_types(dtype, torch.float32)
    if timestep is None or isinstance(timestep, int | float | numbers.Real):
        return torch.full((batch,), float(timestep or 0), dtype=wide, device=device)
    try:
        values = torch.as_tensor(timestep, dtype=wide, device=device).flatten()
    except (TypeError, ValueError, RuntimeError):
        raise UsageError(f"timestep must be a number, or one for each sample, not {timestep!r:.80}.") from None
    if len(values) not in (1, batch):
        raise ShapeError(f"Got {len(values)} timesteps for a batch of {batch}.")
    return values.expand(batch)
