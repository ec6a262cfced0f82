"""Causal convolutions, but group norms over the whole clip. So no cache can stream it, and long clips go by windows."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from torch import nn

from ..._arch import (
    Arch,
    require,
    require_activation,
    require_each,
    require_groups,
    require_layers,
    require_widths,
    scaled,
)
from ..._autoencoder import Autoencoder
from ..._cache import Cache
from ..._chunking import Causal, Direction, Timing
from ..._errors import UsageError
from ..._latents import Statistics
from ..._ops import (
    Block,
    Cell,
    FeatureMap,
    activation_layer,
    checkpointed,
    conv,
    dropout,
    entry_point,
    is_ordinary,
    linear,
    norm,
    repeat_frames,
    run,
    softmax_attention,
    unfold,
)
from .. import layers

DOWN_BLOCK, UP_BLOCK = "HunyuanVideoDownBlock3D", "HunyuanVideoUpBlock3D"


@dataclass(frozen=True)
class WholeClip(Causal):
    """Every frame depends on every other, so a clip is one chunk."""

    free = False

    def sizes(self, direction: Direction, frames: int, first: bool, span: int = 1) -> list[int]:
        return [frames]

    def usable(self, direction: Direction, frames: int, first: bool, ends: bool = False) -> int:
        raise UsageError(
            "HunyuanVideo 1 normalises over the whole clip, so it streams by windows only. Pass window=(16, 12) to "
            "every step for diffusers' windows, or window=(64, 48) for the authors'."
        )


@dataclass(frozen=True)
class HunyuanArch(Arch):
    family = "hunyuan"
    config_class = "AutoencoderKLHunyuanVideo"
    takes_clips = has_frame_axis = True
    usual_window = (16, 12)
    authors_window = (64, 48)
    unknown_statistics: ClassVar[dict[str, Any]] = {"scaling_factor": None}

    in_channels: int = 3
    out_channels: int = 3
    latent_channels: int = 16
    down_block_types: tuple[str, ...] = (DOWN_BLOCK,) * 4
    up_block_types: tuple[str, ...] = (UP_BLOCK,) * 4
    block_out_channels: tuple[int, ...] = (128, 256, 512, 512)
    layers_per_block: int = 2
    act_fn: str = "silu"
    norm_num_groups: int = 32
    scaling_factor: float | None = 0.476986
    spatial_compression_ratio: int = 8
    temporal_compression_ratio: int = 4
    mid_block_add_attention: bool = True

    def check(self) -> None:
        widths = self.block_out_channels
        require_widths(in_channels=self.in_channels, out_channels=self.out_channels, block_out_channels=widths)
        require_widths(latent_channels=self.latent_channels, spatial_compression_ratio=self.spatial_compression_ratio)
        require_layers("layers_per_block", self.layers_per_block)
        require_each("down_block_types", self.down_block_types, len(widths), [DOWN_BLOCK])
        require_each("up_block_types", self.up_block_types, len(widths), [UP_BLOCK])
        require_activation("act_fn", self.act_fn)
        require_groups(self.norm_num_groups, widths)
        require(self.temporal_compression_ratio == 4, "temporal_compression_ratio must be 4")

    def build(self) -> "Hunyuan":
        return Hunyuan(self)

    def cells(self) -> list[Cell]:
        """How each stage resamples. Both halves go by their own running order, so they are not mirror images."""
        stages, spatial = len(self.block_out_channels), self.spatial_compression_ratio.bit_length() - 1
        return [Cell(2 if stages - i in (2, 3) else 1, 2 if i < spatial else 1) for i in range(stages)]

    @property
    def channels(self) -> tuple[int, int, int]:
        return self.in_channels, self.latent_channels, self.out_channels

    @property
    def spatial_factor(self) -> int:
        return 2 ** sum(cell.space > 1 for cell in self.cells())

    @property
    def timing(self) -> Timing:
        return WholeClip(2 ** sum(cell.time > 1 for cell in self.cells()))

    def stage_widths(self, direction: Direction) -> Sequence[int]:
        return self.block_out_channels

    def statistics(self) -> Statistics | None:
        return scaled(self.scaling_factor, None, None, None)


class Conv(layers.CausalConv):
    """Without a cache."""

    def __init__(self, inputs: int, outputs: int, stride: tuple[int, int, int] = (1, 1, 1)) -> None:
        super().__init__(inputs, outputs, stride, border="replicate")

    def forward(self, x: FeatureMap, upsample: bool = False) -> FeatureMap:  # type: ignore[override]
        return super().forward(x, None, upsample)[0]


def _norm(arch: HunyuanArch, width: int) -> nn.GroupNorm:
    return nn.GroupNorm(arch.norm_num_groups, width, eps=1e-6)


class Residual(Block):
    def __init__(self, arch: HunyuanArch, inputs: int, outputs: int) -> None:
        super().__init__()
        self.norm1, self.conv1 = _norm(arch, inputs), Conv(inputs, outputs)
        self.norm2, self.conv2 = _norm(arch, outputs), Conv(outputs, outputs)
        self.nonlinearity, self.dropout = activation_layer(arch.act_fn), nn.Dropout(0.0)
        self.conv_shortcut = layers.Pointwise(inputs, outputs) if inputs != outputs else None

    @checkpointed
    def forward(self, x: FeatureMap) -> FeatureMap:
        h = run(self.conv1, norm(self.norm1, x, self.nonlinearity))
        h = run(self.conv2, dropout(self.dropout, norm(self.norm2, h, self.nonlinearity)))
        return (x if self.conv_shortcut is None else run(self.conv_shortcut, x)) + h


class Attention(Block):
    def __init__(self, arch: HunyuanArch, width: int) -> None:
        super().__init__()
        self.group_norm = _norm(arch, width)
        self.to_q, self.to_k, self.to_v = (nn.Linear(width, width) for _ in range(3))
        self.to_out = nn.ModuleList([nn.Linear(width, width), nn.Dropout(0.0)])

    @checkpointed
    def forward(self, x: FeatureMap) -> FeatureMap:
        u = norm(self.group_norm, x)
        h = softmax_attention(linear(self.to_q, u), linear(self.to_k, u), linear(self.to_v, u), across_frames=True)
        return x + dropout(self.to_out[1], linear(self.to_out[0], h))


class Downsample(Block):
    def __init__(self, width: int, cell: Cell) -> None:
        super().__init__()
        self.conv = Conv(width, width, (cell.time, cell.space, cell.space))

    @checkpointed
    def forward(self, x: FeatureMap) -> FeatureMap:
        return run(self.conv, x)


class Upsample(Block):
    def __init__(self, width: int, cell: Cell) -> None:
        super().__init__()
        self.cell, self.conv = cell, Conv(width, width)

    @checkpointed
    def forward(self, x: FeatureMap) -> FeatureMap:
        x = repeat_frames(x, self.cell.time, first_alone=True)
        if is_ordinary(self.conv, Conv):
            return run(self.conv, x, upsample=self.cell.space > 1)
        return run(self.conv, unfold(x, Cell(space=self.cell.space), x.shape[1]))


class Stage(Block):
    """Residual blocks, perhaps with attention after the first, and perhaps a resampler."""

    def __init__(self, arch: HunyuanArch, inputs: int, outputs: int, blocks: int, **others: Block) -> None:
        super().__init__()
        self.resnets = nn.ModuleList(Residual(arch, outputs if j else inputs, outputs) for j in range(blocks))
        self.attentions, self.downsamplers, self.upsamplers = (
            nn.ModuleList([others[name]]) if name in others else None for name in ("attention", "down", "up")
        )

    def forward(self, x: FeatureMap) -> FeatureMap:
        first, *later = self.resnets
        for block in (first, *(self.attentions or ()), *later, *(self.downsamplers or ()), *(self.upsamplers or ())):
            x = run(block, x)
        return x


def _middle(arch: HunyuanArch, width: int) -> Stage:
    return Stage(
        arch, width, width, 2, **({"attention": Attention(arch, width)} if arch.mid_block_add_attention else {})
    )


class Encoder(Block):
    def __init__(self, arch: HunyuanArch) -> None:
        super().__init__()
        widths = arch.block_out_channels
        self.conv_in = Conv(arch.in_channels, widths[0])
        self.down_blocks = nn.ModuleList(
            Stage(
                arch,
                inputs,
                width,
                arch.layers_per_block,
                **({"down": Downsample(width, cell)} if cell.size > 1 else {}),
            )
            for inputs, width, cell in zip((widths[0], *widths), widths, arch.cells())
        )
        self.mid_block = _middle(arch, widths[-1])
        self.conv_norm_out, self.conv_act = _norm(arch, widths[-1]), nn.SiLU()
        self.conv_out = Conv(widths[-1], 2 * arch.latent_channels)

    @entry_point
    def forward(self, x: FeatureMap) -> FeatureMap:
        for block in (self.conv_in, *self.down_blocks, self.mid_block):
            x = run(block, x)
        return run(self.conv_out, norm(self.conv_norm_out, x, self.conv_act))


class Decoder(Block):
    def __init__(self, arch: HunyuanArch) -> None:
        super().__init__()
        widths = arch.block_out_channels[::-1]
        self.conv_in = Conv(arch.latent_channels, widths[0])
        self.mid_block = _middle(arch, widths[0])
        self.up_blocks = nn.ModuleList(
            Stage(
                arch,
                inputs,
                width,
                arch.layers_per_block + 1,
                **({"up": Upsample(width, cell)} if cell.size > 1 else {}),
            )
            for inputs, width, cell in zip((widths[0], *widths), widths, arch.cells())
        )
        self.conv_norm_out, self.conv_act = _norm(arch, widths[-1]), nn.SiLU()
        self.conv_out = Conv(widths[-1], arch.out_channels)

    @entry_point
    def forward(self, z: FeatureMap) -> FeatureMap:
        for block in (self.conv_in, self.mid_block, *self.up_blocks):
            z = run(block, z)
        return run(self.conv_out, norm(self.conv_norm_out, z, self.conv_act))


class Hunyuan(Autoencoder):
    arch: HunyuanArch

    def __init__(self, arch: HunyuanArch) -> None:
        super().__init__(arch)
        latents = arch.latent_channels
        self.encoder, self.decoder = Encoder(arch), Decoder(arch)
        self.quant_conv, self.post_quant_conv = nn.Conv3d(2 * latents, 2 * latents, 1), nn.Conv3d(latents, latents, 1)

    def _encode_chunk(self, x: FeatureMap, cache: Cache | None, **_: Any) -> tuple[FeatureMap, Cache | None]:
        return conv(self.quant_conv, run(self.encoder, x)), None

    def _decode_chunk(self, z: FeatureMap, cache: Cache | None, **_: Any) -> tuple[FeatureMap, Cache | None]:
        return run(self.decoder, conv(self.post_quant_conv, z)), None
