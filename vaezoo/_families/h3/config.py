"""The configs of the three models."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from ..._arch import Arch, require, require_each, require_groups, require_layers, require_widths
from ..._chunking import Direction, Timing
from ..._latents import Statistics
from ..framewise import Style
from .records import MEAN, STD
from .timing import Windows, require_usual_clips


@dataclass(frozen=True)
class _Common(Arch):
    family = "h3"
    tiled = True
    least_latent_side = 2  # One line cannot be mirrored.
    unknown_statistics: ClassVar[dict[str, Any]] = {"latents_mean": None, "latents_std": None}
    rotary_axes: ClassVar[int] = 3
    picture_time: ClassVar[float | None] = None
    """The time coordinate of every latent token, in a model for pictures that has one."""

    in_channels: int = 3
    out_channels: int = 3
    latent_channels: int = 24
    block_out_channels: tuple[int, ...] = (128, 256, 256, 512, 512, 1024)
    layers_per_block: int = 2
    spatial_downsample_factors: tuple[int, ...] = (2, 2, 2, 2, 1, 1)
    temporal_downsample_factors: tuple[int, ...] = (1, 2, 2, 1, 1, 1)
    norm_num_groups: int = 32
    norm_eps: float = 1e-6
    spatial_padding_mode: str = "reflect"
    decoder_num_layers: int = 36
    decoder_num_attention_heads: int = 32
    decoder_attention_head_dim: int = 64
    decoder_num_register_tokens: int = 4
    decoder_ffn_mult: int = 4
    decoder_rope_theta: float = 100.0
    decoder_rope_dim_ratio: float = 0.75
    decoder_norm_eps: float = 1e-5
    latents_mean: tuple[float, ...] | None = MEAN
    latents_std: tuple[float, ...] | None = STD

    def check(self) -> None:
        widths, rotated = self.block_out_channels, self.rotated_channels
        require(self.in_channels == self.out_channels == 3, "in_channels and out_channels must be 3")
        require_widths(block_out_channels=widths, latent_channels=self.latent_channels)
        require_widths(**{"the decoder's width": self.width, "decoder_ffn_mult": self.decoder_ffn_mult})
        require_widths(decoder_num_attention_heads=self.decoder_num_attention_heads)
        require_layers("layers_per_block and decoder_num_layers", self.layers_per_block, self.decoder_num_layers)
        require_layers("decoder_num_register_tokens", self.decoder_num_register_tokens)
        require_groups(self.norm_num_groups, widths)
        for name in ("spatial_downsample_factors", "temporal_downsample_factors"):
            require_each(name, getattr(self, name), len(widths), [1, 2])
        strides = zip(self.spatial_downsample_factors, self.temporal_downsample_factors)
        require(all(space >= time for space, time in strides), "a stage that halves the frames must halve the sides")
        require_each("spatial_padding_mode", [self.spatial_padding_mode], 1, ["reflect", "replicate", "circular"])
        fits = 0 < rotated <= self.decoder_attention_head_dim and rotated % (2 * self.rotary_axes) == 0
        require(
            fits and self.decoder_rope_theta > 0,
            f"{rotated} channels of a head cannot rotate by {self.rotary_axes} axes",
        )

    def build(self) -> Any:
        from .model import H3

        return H3(self)

    def style(self) -> Style:
        return Style(self.norm_num_groups, self.norm_eps, "silu", self.spatial_padding_mode, "zeros")

    @property
    def width(self) -> int:
        """Of the decoder's tokens."""
        return self.decoder_num_attention_heads * self.decoder_attention_head_dim

    @property
    def rotated_channels(self) -> int:
        return int(self.decoder_attention_head_dim * self.decoder_rope_dim_ratio)

    @property
    def channels(self) -> tuple[int, int, int]:
        return self.in_channels, self.latent_channels, self.out_channels

    @property
    def spatial_factor(self) -> int:
        return math.prod(self.spatial_downsample_factors)

    def stage_widths(self, direction: Direction) -> Sequence[int]:
        return self.block_out_channels if direction == "encode" else [self.width]

    def traits(self, direction: Direction) -> tuple[Any, ...]:
        return super().traits(direction) if direction == "encode" else (self.width, self.config_class)

    def in_diffusers(self, direction: Direction, call: Callable[..., Any], shape: Sequence[int]) -> Any:
        from .model import with_other_pixels

        if direction == "encode":
            return lambda x: call(with_other_pixels(x, to_network=True))
        return None if self.takes_clips and shape[2] < 3 else lambda z: with_other_pixels(call(z), to_network=False)

    def statistics(self) -> Statistics | None:
        if self.latents_mean is None or self.latents_std is None:
            return None
        return Statistics(self.latents_mean, self.latents_std)


@dataclass(frozen=True)
class H3Arch(_Common):
    config_class = "AutoencoderKLMiniMaxH3"
    takes_clips = has_frame_axis = True
    extensions = ("direct_picture_frame",)

    clip_length: int = 17
    token_drop: int = 3
    direct_picture_frame: int | None = None
    """For weights that are tuned to decode one latent frame alone: which of its four frames is the picture."""

    def check(self) -> None:
        super().check()
        require_usual_clips(self.clip_length, self.token_drop, math.prod(self.temporal_downsample_factors))
        require_each("direct_picture_frame", [self.direct_picture_frame], 1, [None, 0, 1, 2, 3])

    @property
    def timing(self) -> Timing:
        return Windows(4)


@dataclass(frozen=True)
class H3ImageArch(_Common):
    config_class = "AutoencoderKLMiniMaxH3Image"
    rotary_axes = 2

    decoder_num_layers: int = 24
    decoder_num_attention_heads: int = 16
    decoder_rope_dim_ratio: float = 0.5


@dataclass(frozen=True)
class PH3ImageArch(_Common):
    config_class = "AutoencoderKLPH3Image"
    has_frame_axis = True
    picture_time = -6 / 7
