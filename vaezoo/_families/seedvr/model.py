"""A strictly causal autoencoder whose norms and attention see one frame at a time."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from ..._arch import Arch, require, require_activation, require_groups, require_layers, require_widths, scaled
from ..._autoencoder import Autoencoder
from ..._cache import Cache
from ..._chunking import Causal, Direction, Timing
from ..._latents import Statistics
from ..._ops import Block, Carried, Carry, FeatureMap, entry_point, norm, run, run_with_cache
from ..framewise import Downsample, Residual, Stage, Style
from ..kl.model import Attention
from .upsampler import Upsample


@dataclass(frozen=True)
class Settling(Causal):
    """An upsampler's entry has another shape after the clip's first frame than after a later one."""

    decoding_span: int = field(default=1, kw_only=True)
    """An upscaler's frames are large enough to keep a GPU busy."""

    def settling(self, direction: Direction) -> int:
        return 1 if direction == "decode" else 0


@dataclass(frozen=True)
class SeedVRArch(Arch):
    """The keys are those of the authors' YAML."""

    family = "seedvr"
    config_class = "VideoAutoencoderKLWrapper"
    takes_clips = has_frame_axis = True

    in_channels: int = 3
    out_channels: int = 3
    latent_channels: int = 16
    block_out_channels: tuple[int, ...] = (128, 256, 512, 512)
    layers_per_block: int = 2
    temporal_scale_num: int = 2
    norm_num_groups: int = 32
    act_fn: str = "silu"
    use_quant_conv: bool = False
    use_post_quant_conv: bool = False
    time_receptive_field: str = "full"
    scaling_factor: float | None = 0.9152

    def check(self) -> None:
        widths = self.block_out_channels
        require_widths(in_channels=self.in_channels, out_channels=self.out_channels)
        require_widths(block_out_channels=widths, latent_channels=self.latent_channels)
        require_layers("layers_per_block", self.layers_per_block)
        require_activation("act_fn", self.act_fn)
        require_groups(self.norm_num_groups, widths)
        require(0 <= self.temporal_scale_num < len(widths), "temporal_scale_num must be below the number of stages")
        require(not (self.use_quant_conv or self.use_post_quant_conv), "quant convs are not supported")
        require(self.time_receptive_field == "full", "time_receptive_field must be 'full'")

    def build(self) -> "SeedVR":
        return SeedVR(self)

    def style(self) -> Style:
        return Style(self.norm_num_groups, 1e-6, self.act_fn, "zeros", "copies")

    @property
    def channels(self) -> tuple[int, int, int]:
        return self.in_channels, self.latent_channels, self.out_channels

    @property
    def spatial_factor(self) -> int:
        return 2 ** (len(self.block_out_channels) - 1)

    @property
    def timing(self) -> Timing:
        return Settling(2**self.temporal_scale_num)

    def stage_widths(self, direction: Direction) -> Sequence[int]:
        return self.block_out_channels

    def statistics(self) -> Statistics | None:
        return scaled(self.scaling_factor, None, None, None)


class Middle(Block):
    def __init__(self, arch: Any, width: int) -> None:
        super().__init__()
        self.resnets = nn.ModuleList(Residual(arch.style(), width, width) for _ in range(2))
        self.attentions = nn.ModuleList([Attention(arch, width)])
        self.attentions[0].group_norm = arch.style().norm(width)

    def forward(self, x: FeatureMap, cache: Cache | None = None) -> Carried:
        carry = Carry(self, cache)
        x = run(self.attentions[0], carry.block(self.resnets, x, only=0))
        return carry.block(self.resnets, x, only=1), carry.cache


class Encoder(Block):
    def __init__(self, arch: SeedVRArch) -> None:
        super().__init__()
        style, widths = arch.style(), arch.block_out_channels
        self.conv_in, self.down_blocks = style.conv(arch.in_channels, widths[0]), nn.ModuleList()
        for i, (inputs, width) in enumerate(zip((widths[0], *widths), widths)):
            later = len(widths) - 1 - i  # The stages after this one.
            temporal = later <= arch.temporal_scale_num
            down = Downsample(style, width, 3 if temporal else 1, 1 + temporal) if later else None
            self.down_blocks.append(Stage(style, inputs, width, arch.layers_per_block, down=down))
        self.mid_block = Middle(arch, widths[-1])
        self.conv_norm_out, self.conv_act = style.norm(widths[-1]), nn.SiLU()
        self.conv_out = style.conv(widths[-1], 2 * arch.latent_channels)

    @entry_point
    def forward(self, x: FeatureMap, cache: Cache | None = None) -> Carried:
        carry = Carry(self, cache, "copies")
        x = carry.block(self.mid_block, carry.block(self.down_blocks, carry.conv(self.conv_in, x)))
        return carry.conv(self.conv_out, norm(self.conv_norm_out, x, self.conv_act)), carry.cache


class Decoder(Block):
    def __init__(self, arch: SeedVRArch) -> None:
        super().__init__()
        style, widths = arch.style(), arch.block_out_channels[::-1]
        self.conv_in, self.mid_block = style.conv(arch.latent_channels, widths[0]), Middle(arch, widths[0])
        self.up_blocks = nn.ModuleList()
        for i, (inputs, width) in enumerate(zip((widths[0], *widths), widths)):
            up = Upsample(style, width, i < arch.temporal_scale_num) if i < len(widths) - 1 else None
            self.up_blocks.append(Stage(style, inputs, width, arch.layers_per_block + 1, up=up))
        self.conv_norm_out, self.conv_act = style.norm(widths[-1]), nn.SiLU()
        self.conv_out = style.conv(widths[-1], arch.out_channels)

    @entry_point
    def forward(self, z: FeatureMap, cache: Cache | None = None) -> Carried:
        carry = Carry(self, cache, "copies")
        x = carry.block(self.up_blocks, carry.block(self.mid_block, carry.conv(self.conv_in, z)))
        return carry.conv(self.conv_out, norm(self.conv_norm_out, x, self.conv_act)), carry.cache


class SeedVR(Autoencoder):
    arch: SeedVRArch

    def __init__(self, arch: SeedVRArch) -> None:
        super().__init__(arch)
        self.encoder, self.decoder = Encoder(arch), Decoder(arch)

    def _encode_chunk(self, x: FeatureMap, cache: Cache | None, **_: Any) -> Carried:
        return run_with_cache(self.encoder, x, cache=cache)

    def _decode_chunk(self, z: FeatureMap, cache: Cache | None, **_: Any) -> Carried:
        return run_with_cache(self.decoder, z, cache=cache)

    def _first_entry(self, direction: Direction) -> tuple[str, int]:
        return "conv_in", 1
