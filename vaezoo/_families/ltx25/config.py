"""diffusers' config of the decoder, with keys of ours for the encoder that the authors' file also has."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from ..._arch import MAX_WIDTH, Arch, require, require_each, require_layers, require_widths
from ..._chunking import Direction, Timing
from ..._latents import Statistics
from ..ltx.config import LTX2Arch
from .timing import WholeClips

STAGES = 5
STRIDES = ((1, 2, 2), (2, 1, 1), (2, 2, 2), (2, 2, 2))
"""Of the upsamplers after the first four stages, in frames, rows and columns."""
FACTOR = 8
"""What the strides multiply to on each axis."""
INNER_WIDTH = 4
"""That of a feed-forward layer, in widths of its stage."""
MAX_WINDOW = 31
MAX_STEPS = 64


@dataclass(frozen=True)
class LTX25Arch(Arch):
    family = "ltx25"
    config_class = "LTX2VideoDiffusionDecoderModel"
    takes_clips = has_frame_axis = True
    stored_statistics = ("latents_mean", "latents_std")
    statistics_keys = ("scaling_factor",)
    absent_in_diffusers = ("encoder",)
    extensions = (
        "encoder_block_out_channels",
        "encoder_layers_per_block",
        "encoder_spatial_padding_mode",
        "encoder_logvar",
    )

    out_channels: int = 3
    latent_channels: int = 128
    patch_size: int = 4
    scaling_factor: float = 1.0
    decoder_head_dim: int = 64
    decoder_stage_channels: tuple[int, ...] = (2048, 1024, 512, 512, 256)
    decoder_stage_depths: tuple[int, ...] = (4, 6, 4, 2, 8)
    decoder_stage_kernels: tuple[tuple[int, ...], ...] = ((3, 7, 7), (3, 7, 7), (3, 5, 5), (3, 5, 5))
    decoder_upsample_strides: tuple[tuple[int, ...], ...] = STRIDES
    decoder_upsample_channel_reductions: tuple[int, ...] = (2, 2, 1, 2)
    decoder_stage5_kernel: tuple[int, ...] = (11, 11, 11)
    decoder_t_emb_dim: int = 384
    decoder_timestep_scale_multiplier: float = 1000.0
    decoder_model_output_type: str = "x0"
    decoder_num_inference_steps: int = 1
    spatial_compression_ratio: int = 32
    temporal_compression_ratio: int = 8
    decoder_keyframe_type_embedding: bool = False
    """True if the model has the tensor `type_emb`, which only diffusers' decoding with key frames reads."""
    encoder_block_out_channels: tuple[int, ...] = ()
    """Empty for the usual widths, so that a config of the decoder alone is valid with any latents."""
    encoder_layers_per_block: tuple[int, ...] = (4, 6, 4, 2, 2)
    encoder_spatial_padding_mode: str = "zeros"
    encoder_logvar: float | None = -7.824
    """The posterior's log-variance everywhere. None takes the one that the encoder gives."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.encoder_block_out_channels == self._usual_encoder_widths:  # One network has one config.
            object.__setattr__(self, "encoder_block_out_channels", ())

    def check(self) -> None:
        widths, head = self.decoder_stage_channels, self.decoder_head_dim
        require_widths(out_channels=self.out_channels, latent_channels=self.latent_channels, patch_size=self.patch_size)
        require_widths(decoder_stage_channels=widths, decoder_head_dim=head, decoder_t_emb_dim=self.decoder_t_emb_dim)
        require(max(widths) <= MAX_WIDTH // INNER_WIDTH, f"decoder_stage_channels must be at most {MAX_WIDTH // 4}")
        require_each("decoder_stage_channels", widths, STAGES)
        require_each("decoder_stage_depths", self.decoder_stage_depths, STAGES)
        require_layers("decoder_stage_depths", *self.decoder_stage_depths)
        fits_heads = head % 16 == 0 and not any(width % head for width in widths)
        require(fits_heads, f"decoder_head_dim {head} must be a multiple of 16 that divides {widths}")
        require_each("decoder_stage_kernels", self.decoder_stage_kernels, STAGES - 1)
        for window in self.windows:
            require_each("a stage's kernel", window, 3, range(1, MAX_WINDOW + 1, 2))
        require(self.decoder_upsample_strides == STRIDES, f"decoder_upsample_strides must be {STRIDES}")
        reductions = self.decoder_upsample_channel_reductions
        require_each("decoder_upsample_channel_reductions", reductions, STAGES - 1)
        reduces = all(wide == narrow * factor for wide, narrow, factor in zip(widths, widths[1:], reductions))
        require(reduces, f"decoder_upsample_channel_reductions {reductions} do not lead through the widths {widths}")
        require_each("decoder_model_output_type", [self.decoder_model_output_type], 1, ["x0", "v"])
        require_each("decoder_num_inference_steps", [self.decoder_num_inference_steps], 1, range(1, MAX_STEPS + 1))
        ratios = self.spatial_compression_ratio, self.temporal_compression_ratio
        derived = FACTOR * self.patch_size, FACTOR
        require(ratios == derived, f"the two compression ratios are {derived} with this patch_size, and not {ratios}")
        require_each("encoder_block_out_channels", self._encoder_widths, len(STRIDES))

    def build(self) -> Any:
        from .model import LTX25

        return LTX25(self)

    def of_encoder(self) -> LTX2Arch:
        """A config of LTX-2 that has this encoder."""
        return LTX2Arch(
            in_channels=self.out_channels,
            latent_channels=self.latent_channels,
            patch_size=self.patch_size,
            block_out_channels=self._encoder_widths,
            layers_per_block=self.encoder_layers_per_block,
            encoder_spatial_padding_mode=self.encoder_spatial_padding_mode,
        )

    @property
    def _usual_encoder_widths(self) -> tuple[int, ...]:
        """The published multiples of the latents' width. The first stage folds four pixels into its channels."""
        latents = self.latent_channels
        return math.lcm(2 * latents, 4), 4 * latents, 8 * latents, 8 * latents

    @property
    def _encoder_widths(self) -> tuple[int, ...]:
        return self.encoder_block_out_channels or self._usual_encoder_widths

    @property
    def windows(self) -> tuple[tuple[int, ...], ...]:
        """Of all five stages."""
        return *self.decoder_stage_kernels, self.decoder_stage5_kernel

    @property
    def repeated_frames(self) -> int:
        """The copies of the last latent frame that the first stage gets. Their frames are dropped again."""
        return self.windows[0][0] - 1

    def computed_latents(self, direction: Direction, sizes: Sequence[int]) -> tuple[int, ...]:
        """Latents that would give a stage a smaller grid than its window are padded."""
        if direction == "encode":
            return tuple(sizes)
        frames, height, width = sizes
        time = space = 1
        for stage, (window, stride) in enumerate(zip(self.windows, (*STRIDES, (1, 1, 1)))):
            repeated = self.repeated_frames if stage < STAGES - 1 else 0
            frames = max(frames, math.ceil((window[0] - 1) / time) + 1 - repeated)
            height = max(height, math.ceil(window[1] / space))
            width = max(width, math.ceil(window[2] / space))
            time, space = time * stride[0], space * stride[1]
        return frames, height, width

    def noise_shape(self, direction: Direction, shape: Sequence[int]) -> tuple[int, ...]:
        if direction == "encode" or not shape[2]:
            return ()
        frames, height, width = self.computed_latents(direction, shape[2:])
        sides = height * self.spatial_factor, width * self.spatial_factor
        return shape[0], self.out_channels, self.timing.total(direction, frames), *sides

    def why_not_across_edges(self, direction: Direction) -> str | None:
        return "This decoder's windows slide inward at every edge" if direction == "decode" else None

    @property
    def channels(self) -> tuple[int, int, int]:
        return self.out_channels, self.latent_channels, self.out_channels

    @property
    def stem_factor(self) -> int:
        return self.patch_size

    @property
    def spatial_factor(self) -> int:
        return FACTOR * self.patch_size

    @property
    def timing(self) -> Timing:
        return WholeClips(FACTOR)

    def stage_widths(self, direction: Direction) -> Sequence[int]:
        if direction == "encode":
            return self.latent_channels, *self._encoder_widths
        return self.decoder_stage_channels[::-1]

    def values_per_pixel(self, direction: Direction) -> float:
        if direction == "encode":
            return super().values_per_pixel(direction)
        return INNER_WIDTH * self.decoder_stage_channels[-1] / self.patch_size**2

    def in_diffusers(self, direction: Direction, call: Callable[..., Any], shape: Sequence[int]) -> Any:
        return None  # diffusers has no encoder, and its decoder needs NATTEN for any clip.

    def statistics(self) -> Statistics | None:
        return None  # They are among the weights.
