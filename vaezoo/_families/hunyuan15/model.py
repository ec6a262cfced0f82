"""Strictly causal. Its attention sees all earlier frames, so its cache grows with the clip."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from torch import nn

from ..._arch import Arch, require, require_layers, require_widths, scaled
from ..._autoencoder import Autoencoder
from ..._cache import Cache
from ..._chunking import Causal, Direction, Timing
from ..._latents import Statistics
from ..._ops import (
    Block,
    Carried,
    Carry,
    Cell,
    FeatureMap,
    PixelNorm,
    checkpointed,
    concat,
    conv,
    entry_point,
    fold,
    norm,
    run_with_cache,
    section,
    softmax_attention,
    unfold,
)
from ..layers import CausalConv

SQUARE, CUBE = Cell(1, 2, "t h w c"), Cell(2, 2, "t h w c")
"""The offsets within a cell are the slower indices, unlike in a pixel unshuffle."""


@dataclass(frozen=True)
class Growing(Causal):
    growing_entries = (".to_k", ".to_v")


class StageSpec(NamedTuple):
    inputs: int
    width: int
    cell: Cell | None
    """Of its resampler, if it has one."""
    outputs: int


@dataclass(frozen=True)
class Hunyuan15Arch(Arch):
    family = "hunyuan15"
    config_class = "AutoencoderKLHunyuanVideo15"
    takes_clips = has_frame_axis = True
    unknown_statistics: ClassVar[dict[str, Any]] = {"scaling_factor": None}

    in_channels: int = 3
    out_channels: int = 3
    latent_channels: int = 32
    block_out_channels: tuple[int, ...] = (128, 256, 512, 1024, 1024)
    layers_per_block: int = 2
    spatial_compression_ratio: int = 16
    temporal_compression_ratio: int = 4
    downsample_match_channel: bool = True
    upsample_match_channel: bool = True
    scaling_factor: float | None = 1.03682

    def stages(self, direction: Direction) -> list[StageSpec]:
        """In running order. The encoder's last resamplers are the temporal ones, and the decoder's first."""
        encodes, found = direction == "encode", list[StageSpec]()
        widths = self.block_out_channels if encodes else self.block_out_channels[::-1]
        spatial, temporal = (
            n.bit_length() - 1 for n in (self.spatial_compression_ratio, self.temporal_compression_ratio)
        )
        matches = self.downsample_match_channel if encodes else self.upsample_match_channel
        for i, width in enumerate(widths):
            cell = None if i >= spatial else CUBE if (spatial - 1 - i if encodes else i) < temporal else SQUARE
            found.append(
                StageSpec(found[-1].outputs if i else width, width, cell, widths[i + 1] if cell and matches else width)
            )
        return found

    def check(self) -> None:
        widths, space, time = self.block_out_channels, self.spatial_compression_ratio, self.temporal_compression_ratio
        require_widths(in_channels=self.in_channels, out_channels=self.out_channels, block_out_channels=widths)
        require_widths(latent_channels=self.latent_channels)
        require_layers("layers_per_block", self.layers_per_block)
        powers = [2**i for i in range(len(widths))]
        require(
            space in powers and time in powers and time <= space,
            f"{len(widths)} stages cannot compress by {time}x{space}x{space}",
        )
        require(widths[-1] % (2 * self.latent_channels) == 0, f"2 × latent_channels must divide {widths[-1]}")
        for _, width, cell, outputs in self.stages("encode"):
            fits = cell is None or (outputs % cell.size == 0 and 4 * width % outputs == 0)
            require(fits, f"a downsampler cannot go from {width} channels to {outputs}")
        for _, width, cell, outputs in self.stages("decode"):
            require(
                cell is None or 4 * outputs % width == 0, f"an upsampler cannot go from {width} channels to {outputs}"
            )

    def build(self) -> "Hunyuan15":
        return Hunyuan15(self)

    @property
    def channels(self) -> tuple[int, int, int]:
        return self.in_channels, self.latent_channels, self.out_channels

    @property
    def spatial_factor(self) -> int:
        return self.spatial_compression_ratio

    @property
    def timing(self) -> Timing:
        return Growing(self.temporal_compression_ratio)

    def stage_widths(self, direction: Direction) -> Sequence[int]:
        return self.block_out_channels

    def statistics(self) -> Statistics | None:
        return scaled(self.scaling_factor, None, None, None)


def _conv(inputs: int, outputs: int) -> CausalConv:
    return CausalConv(inputs, outputs, border="replicate")


class Residual(Block):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.norm1, self.conv1 = PixelNorm(inputs), _conv(inputs, outputs)
        self.norm2, self.conv2 = PixelNorm(outputs), _conv(outputs, outputs)
        self.nonlinearity = nn.SiLU()
        self.conv_shortcut = nn.Conv3d(inputs, outputs, 1) if inputs != outputs else None

    @checkpointed
    def forward(self, x: FeatureMap, cache: Cache | None = None) -> Carried:
        carry = Carry(self, cache)
        h = carry.block(self.conv1, norm(self.norm1, x, self.nonlinearity))
        h = carry.block(self.conv2, norm(self.norm2, h, self.nonlinearity))
        return conv(self.conv_shortcut, x) + h, carry.cache


class Attention(Block):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = PixelNorm(width)
        self.to_q, self.to_k, self.to_v, self.proj_out = (nn.Conv3d(width, width, 1) for _ in range(4))

    @checkpointed
    def forward(self, x: FeatureMap, cache: Cache | None = None) -> Carried:
        carry, u = Carry(self, cache), norm(self.norm, x)
        keys, values = (carry.all_frames(layer, conv(layer, u)) for layer in (self.to_k, self.to_v))
        return x + conv(
            self.proj_out, softmax_attention(conv(self.to_q, u), keys, values, across_frames=True)
        ), carry.cache


class Resampler(Block):
    """A convolution of stride 1, and a shortcut without weights.

    In time, a clip's first frame has a rule of its own.
    """

    def __init__(self, inputs: int, conv_outputs: int, cell: Cell) -> None:
        super().__init__()
        self.cell, self.conv = cell, _conv(inputs, conv_outputs)

    @checkpointed
    def forward(self, x: FeatureMap, cache: Cache | None = None) -> Carried:
        carry, frames = Carry(self, cache), x.shape[2]
        h = carry.block(self.conv, x)
        if self.cell.time == 1 or not carry.first:
            return self.resampled(h, x), carry.cache
        parts = [self.first_frame(section(h, 2, 0, 1), section(x, 2, 0, 1))]
        parts += [self.resampled(section(h, 2, 1, frames), section(x, 2, 1, frames))] if frames > 1 else []
        return concat(parts, 2), carry.cache

    def resampled(self, h: FeatureMap, x: FeatureMap) -> FeatureMap:
        raise NotImplementedError

    def first_frame(self, h: FeatureMap, x: FeatureMap) -> FeatureMap:
        raise NotImplementedError


class Downsample(Resampler):
    def resampled(self, h: FeatureMap, x: FeatureMap) -> FeatureMap:
        return fold(h + fold(x, Cell(), h.shape[1]), self.cell)

    def first_frame(self, h: FeatureMap, x: FeatureMap) -> FeatureMap:
        return fold(h, CUBE, lead=1, history="copies") + fold(fold(x, Cell(), 2 * h.shape[1]), SQUARE)


class Upsample(Resampler):
    def resampled(self, h: FeatureMap, x: FeatureMap) -> FeatureMap:
        return unfold(h, self.cell) + unfold(x, self.cell, h.shape[1] // self.cell.size)

    def first_frame(self, h: FeatureMap, x: FeatureMap) -> FeatureMap:
        width = h.shape[1] // CUBE.size
        return section(unfold(h, SQUARE), 1, 0, width) + unfold(x, SQUARE, width)


class Stage(Block):
    def __init__(self, spec: StageSpec, blocks: int, direction: Direction) -> None:
        super().__init__()
        inputs, width, cell, outputs = spec
        self.resnets = nn.ModuleList(Residual(width if j else inputs, width) for j in range(blocks))
        down, up = cell and direction == "encode", cell and direction == "decode"
        self.downsamplers = nn.ModuleList([Downsample(width, outputs // cell.size, cell)]) if cell and down else None
        self.upsamplers = nn.ModuleList([Upsample(width, outputs * cell.size, cell)]) if cell and up else None

    def forward(self, x: FeatureMap, cache: Cache | None = None) -> Carried:
        carry = Carry(self, cache)
        return carry.block(self.downsamplers or self.upsamplers, carry.block(self.resnets, x)), carry.cache


class Middle(Block):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.attentions = nn.ModuleList([Attention(width)])
        self.resnets = nn.ModuleList(Residual(width, width) for _ in range(2))

    def forward(self, x: FeatureMap, cache: Cache | None = None) -> Carried:
        carry = Carry(self, cache)
        x = carry.block(self.attentions, carry.block(self.resnets, x, only=0))
        return carry.block(self.resnets, x, only=1), carry.cache


class Encoder(Block):
    def __init__(self, arch: Hunyuan15Arch) -> None:
        super().__init__()
        widths = arch.block_out_channels
        self.conv_in = _conv(arch.in_channels, widths[0])
        self.down_blocks = nn.ModuleList(Stage(spec, arch.layers_per_block, "encode") for spec in arch.stages("encode"))
        self.mid_block = Middle(widths[-1])
        self.norm_out, self.conv_act = PixelNorm(widths[-1]), nn.SiLU()
        self.conv_out = _conv(widths[-1], 2 * arch.latent_channels)

    @entry_point
    def forward(self, x: FeatureMap, cache: Cache | None = None) -> Carried:
        carry = Carry(self, cache)
        x = carry.block(self.mid_block, carry.block(self.down_blocks, carry.block(self.conv_in, x)))
        y = carry.block(self.conv_out, norm(self.norm_out, x, self.conv_act))
        return y + fold(x, Cell(), y.shape[1]), carry.cache


class Decoder(Block):
    def __init__(self, arch: Hunyuan15Arch) -> None:
        super().__init__()
        widths = arch.block_out_channels[::-1]
        self.conv_in = _conv(arch.latent_channels, widths[0])
        self.mid_block = Middle(widths[0])
        self.up_blocks = nn.ModuleList(
            Stage(spec, arch.layers_per_block + 1, "decode") for spec in arch.stages("decode")
        )
        self.norm_out, self.conv_act = PixelNorm(widths[-1]), nn.SiLU()
        self.conv_out = _conv(widths[-1], arch.out_channels)

    @entry_point
    def forward(self, z: FeatureMap, cache: Cache | None = None) -> Carried:
        carry = Carry(self, cache)
        x = carry.block(self.conv_in, z)
        x = carry.block(self.up_blocks, carry.block(self.mid_block, x + unfold(z, Cell(), x.shape[1])))
        return carry.block(self.conv_out, norm(self.norm_out, x, self.conv_act)), carry.cache


class Hunyuan15(Autoencoder):
    arch: Hunyuan15Arch
    _halves: ClassVar[tuple[Any, Any]] = (Encoder, Decoder)

    def __init__(self, arch: Hunyuan15Arch) -> None:
        super().__init__(arch)
        self.encoder, self.decoder = (half(arch) for half in self._halves)

    def _encode_chunk(self, x: FeatureMap, cache: Cache | None, **_: Any) -> Carried:
        return run_with_cache(self.encoder, x, cache=cache)

    def _decode_chunk(self, z: FeatureMap, cache: Cache | None, **_: Any) -> Carried:
        return run_with_cache(self.decoder, z, cache=cache)

    def _first_entry(self, direction: Direction) -> tuple[str, int]:
        return "conv_in.conv", 1
