"""A causal convolutional encoder and a transformer decoder. Tiles and windows are part of their definition."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..._autoencoder import Autoencoder
from ..._cache import Cache
from ..._chunking import Direction
from ..._kernels.tensors import per_channel, wide_dtype
from ..._latents import on_device
from ..._ops import (
    Block,
    Carried,
    Carry,
    FeatureMap,
    concat,
    conv,
    entry_point,
    mapped,
    norm,
    run,
    run_with_cache,
    scope,
    section,
    with_history,
)
from ..._ops.blocks import recompute
from ..._ops.maps import computed
from ..._run.temporal_tiles import blended
from ..framewise import Downsample, Stage
from .tiles import Pixels, Tiles, over_tiles
from .timing import CLIP, CLIP_LATENTS, TAIL, TAIL_LATENTS, WINDOW
from .transformer import Decoder

_MEAN, _STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
"""The network's pixels are those in [0, 1], normalised by these."""
_LEAD = 3
"""The unused frames that the decoder gives before the one that a clip's first latent frame stands for."""


class Settings(NamedTuple):
    tiles: Tiles = Tiles()
    maps_pixels: bool = True
    """False if the caller takes and gives the network's own pixels, as in diffusers."""


class Encoder(Block):
    def __init__(self, arch: Any) -> None:
        super().__init__()
        style, widths = arch.style(), arch.block_out_channels
        self.conv_in, self.down_blocks = style.conv(arch.in_channels, widths[0]), nn.ModuleList()
        strides = zip(arch.spatial_downsample_factors, arch.temporal_downsample_factors)
        for inputs, width, (space, time) in zip((widths[0], *widths), widths, strides):
            down = Downsample(style, width, 3, time) if space > 1 else None
            self.down_blocks.append(Stage(style, inputs, width, arch.layers_per_block, down=down))
        self.norm_out, self.conv_act = style.norm(widths[-1]), nn.SiLU()
        self.conv_out = style.conv(widths[-1], 2 * arch.latent_channels)

    @entry_point
    def forward(self, x: FeatureMap, cache: Cache | None = None) -> Carried:
        carry = Carry(self, cache)
        x = carry.block(self.down_blocks, carry.conv(self.conv_in, x))
        return carry.conv(self.conv_out, norm(self.norm_out, x, self.conv_act)), carry.cache


class H3(Autoencoder):
    arch: Any
    _encoder_kind: Any = Encoder

    def __init__(self, arch: Any) -> None:
        super().__init__(arch)
        latents = arch.latent_channels
        self.encoder, self.quant_conv = self._encoder_kind(arch), nn.Conv3d(2 * latents, 2 * latents, 1)
        self.post_quant_conv = (nn.Conv3d if arch.has_frame_axis else nn.Conv2d)(latents, latents, 1)
        self.decoder = Decoder(arch)

    def _step_settings(self) -> Settings:
        return Settings()

    def _first_entry(self, direction: Direction) -> tuple[str, int]:
        return "latents", self.arch.spatial_factor if direction == "encode" else 1

    def _encode_chunk(  # type: ignore[override]
        self, x: FeatureMap, cache: Cache | None, settings: Settings, tiles: int | None = None, **_: Any
    ) -> Carried:
        """One clip, which sees none before it."""
        x = mapped(functools.partial(with_other_pixels, to_network=True), x, copies=2) if settings.maps_pixels else x
        network = functools.partial(self._encode_tiles, lean=tiles == 1)
        moments, carry = self._over_tiles("encode", network, x, settings, tiles), Carry(self, cache)
        carry.keep("latents", moments, 1)  # It only tells that the stream has begun.
        return moments, carry.cache

    def _encode_tiles(self, x: FeatureMap, lean: bool) -> FeatureMap:
        if x.ndim == 4:
            clip = mapped(lambda band: band[:, :, None], x, shape=(*x.shape[:2], 1, *x.shape[2:]))
            y = self._encode_tiles(clip, lean)
            return mapped(lambda band: band[:, :, 0], y, shape=(*y.shape[:2], *y.shape[3:]))
        # The first frame follows zeros, so 2-D kernels do for it. The later ones go four at a time if memory is short.
        frames, parts = x.shape[2], []
        is_one_piece = frames == 1 or (torch.is_grad_enabled() and not lean)
        ends = [frames] if is_one_piece else range(1, frames + 1, 4 if lean else frames - 1)
        cache: Cache | None = {} if len(ends) > 1 else None
        for start, end in zip([0, *ends], ends):
            y, cache = run_with_cache(self.encoder, section(x, 2, start, end), cache=cache)
            parts.append(y)
        return conv(self.quant_conv, concat(parts, 2))

    def _decode_chunk(  # type: ignore[override]
        self,
        z: FeatureMap,
        cache: Cache | None,
        settings: Settings,
        tiles: int | None = None,
        flush_lookahead: int | None = None,
        wanted_pixels: Pixels = None,
        **_: Any,
    ) -> Carried:
        """One window. It gives a clip, and with `flush_lookahead` also the frames that no later window will share."""
        carry, z = Carry(self, cache), computed(z)

        def decoded(latents: FeatureMap, wanted: list[range] | None = None) -> FeatureMap:
            network = functools.partial(self._decode_tiles, wanted=wanted)
            return computed(self._over_tiles("decode", network, latents, settings, tiles, wanted_pixels))

        if not self.arch.takes_clips:
            y = decoded(z)
        elif carry.first and z.shape[2] == 1:
            frame = self.arch.direct_picture_frame
            copies, frame = (CLIP_LATENTS, _LEAD) if frame is None else (1, frame)
            y = decoded(with_history(z, "copies", 0, copies - 1), [range(frame, frame + 1)])
            carry.keep("latents", with_history(z, "copies", 1), TAIL_LATENTS)
            carry.keep("overlap", with_history(y, "copies", TAIL - 1) if cache is not None else y, TAIL)
        else:
            y = self._window(z, carry, decoded, ends=flush_lookahead is not None)
        y = mapped(functools.partial(with_other_pixels, to_network=False), y, copies=2) if settings.maps_pixels else y
        return y, carry.cache

    def _window(self, z: Any, carry: Carry, decoded: Callable[..., Any], ends: bool) -> FeatureMap:
        past, shared = carry.past("latents", z), carry.past("overlap", z)
        if not z.shape[2]:
            return mapped(torch.clone, shared)  # type: ignore[arg-type]
        window = z if past is None else concat([past, z], 2)
        window = with_history(window, "copies", 0, WINDOW - window.shape[2])
        y = decoded(window, [range(_LEAD, _LEAD + CLIP), range(2 * _LEAD + CLIP, 2 * _LEAD + CLIP + TAIL)])
        frames = self.arch.timing.output("decode", z.shape[2], carry.first) if ends else CLIP
        result = section(y, 2, 0, frames)
        if shared is not None:
            result = mapped(lambda new, old: blended(old.to(new), new, TAIL, -3), result, shared, copies=2)
        carry.keep("latents", window, TAIL_LATENTS)
        carry.keep("overlap", y, TAIL)
        return result

    def _decode_tiles(self, z: FeatureMap, wanted: list[range] | None) -> FeatureMap:
        z = computed(conv(self.post_quant_conv, z))
        if wanted is None:
            return run(self.decoder, z)
        y = run(self.decoder, z, latent_frames=-(-wanted[-1].stop // self.temporal_factor))
        return concat([section(y, 2, frames.start, frames.stop) for frames in wanted], 2)

    def _over_tiles(
        self,
        direction: Direction,
        network: Callable[[Any], Any],
        x: FeatureMap,
        settings: Settings,
        tiles: int | None,
        wanted_pixels: Pixels = None,
    ) -> FeatureMap:
        """Without a number of `tiles` for a batch, autograd or a tracer follows the pass."""
        arch, half = self.arch, self.encoder if direction == "encode" else self.decoder
        if tiles in (None, 1) and torch.is_grad_enabled() and (half.checkpointing or scope.current().checkpoints):
            network, tiles = functools.partial(_recomputed, network), 1
        area = math.prod([min(n, side * arch.spatial_factor) for n, side in zip(settings.tiles.size, x.shape[-2:])])
        per_token = 2 * arch.decoder_ffn_mult * arch.width / arch.spatial_factor**2
        widest = (
            x.shape[0]
            * area
            * (math.prod(x.shape[2:-2]) + 2)
            * (arch.block_out_channels[0] if direction == "encode" else per_token)
        )
        at_once = max(1, min(tiles or 1 << 30, int((2**31 - 1) / (1.02 * widest))))  # Kernels index with 32 bits.
        return over_tiles(
            network, x, settings.tiles, arch.spatial_factor, direction == "encode", at_once, wanted_pixels
        )


def _recomputed(network: Callable[[Any], Any], x: Any) -> Any:
    return recompute(network, x) if isinstance(x, Tensor) else network(x)


def with_other_pixels(x: Tensor, to_network: bool) -> Tensor:
    """From [-1, 1] to the network's pixels, or back."""
    scales = tuple(0.5 / std if to_network else 2 * std for std in _STD)
    shifts = tuple((0.5 - mean) / std if to_network else 2 * mean - 1 for mean, std in zip(_MEAN, _STD))
    scale, shift = (per_channel(on_device(values, wide_dtype(x.dtype), x), x) for values in (scales, shifts))
    return torch.addcmul(shift, x, scale).to(x.dtype)
