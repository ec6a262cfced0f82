"""The causal autoencoder of Wan 2.1, Wan 2.2 and Qwen-Image."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

from torch import nn

from ..._arch import Arch, require, require_each, require_layers, require_widths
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
    dropout,
    entry_point,
    fold,
    norm,
    run,
    run_with_cache,
    section,
    softmax_attention,
    unfold,
)
from .records import WAN_MEAN, WAN_STD


@dataclass(frozen=True)
class WanArch(Arch):
    family = "wan"
    config_class = "AutoencoderKLWan"
    takes_clips = has_frame_axis = True
    clamps = True
    norm_axes: ClassVar[int] = 3
    """The axes of length 1 that follow the channels in a norm's weight."""
    unknown_statistics: ClassVar[dict[str, Any]] = {"latents_mean": None, "latents_std": None}

    base_dim: int = 96
    decoder_base_dim: int | None = None
    z_dim: int = 16
    dim_mult: tuple[int, ...] = (1, 2, 4, 4)
    num_res_blocks: int = 2
    attn_scales: tuple[float, ...] = ()
    temperal_downsample: tuple[bool, ...] = (False, True, True)
    dropout: float = 0.0
    latents_mean: tuple[float, ...] | None = WAN_MEAN
    latents_std: tuple[float, ...] | None = WAN_STD
    is_residual: bool = False
    in_channels: int = 3
    out_channels: int = 3
    patch_size: int | None = None
    scale_factor_temporal: int | None = 4
    scale_factor_spatial: int | None = 8

    def check(self) -> None:
        encoder, decoder = self.stage_widths("encode"), self.stage_widths("decode")
        require_widths(base_dim=self.base_dim, dim_mult=self.dim_mult, z_dim=self.z_dim)
        require_widths(in_channels=self.in_channels, out_channels=self.out_channels, patch_size=self.stem_factor)
        require_widths(**{"base_dim × dim_mult": encoder, "decoder_base_dim × dim_mult": decoder})
        require_layers("num_res_blocks", self.num_res_blocks)
        require_each("temperal_downsample", self.temperal_downsample, len(self.dim_mult) - 1)
        require(0 <= self.dropout < 1, f"dropout must lie in [0, 1), not {self.dropout}")
        area = self.stem_factor**2
        require(self.in_channels % area == self.out_channels % area == 0, "patch_size² must divide the channels")
        require(self.is_residual or all(n > 1 for n in decoder[1:]), "the decoder's widths must exceed 1")
        if self.is_residual:
            for i, (before, width) in enumerate(zip((self.base_dim, *encoder), encoder)):
                cell = 1 if i == len(encoder) - 1 else 8 if self.temperal_downsample[i] else 4
                require(before * cell % width == 0, f"stage {i} cannot average {before} channels to {width}")
            for i in range(1, len(decoder)):
                before, cell = decoder[min(i + 1, len(decoder) - 1)], 8 if self.temperal_downsample[i - 1] else 4
                require(decoder[i] * cell % before == 0, f"stage {i} cannot repeat {before} channels to {decoder[i]}")

    def build(self) -> "Wan":
        return Wan(self)

    @property
    def channels(self) -> tuple[int, int, int]:
        return self.in_channels // self.stem_factor**2, self.z_dim, self.out_channels // self.stem_factor**2

    @property
    def stem_factor(self) -> int:
        return self.patch_size or 1

    @property
    def patch(self) -> Cell:
        """The column offset is the slower index, the opposite of a pixel unshuffle."""
        return Cell(space=self.stem_factor, order="c t w h")

    @property
    def spatial_factor(self) -> int:
        return self.stem_factor * 2 ** (len(self.dim_mult) - 1)

    @property
    def timing(self) -> Timing:
        # Longer chunks would take more memory than diffusers does.
        return Causal(2 ** sum(self.temperal_downsample), decoding_span=1)

    def stage_widths(self, direction: Direction) -> Sequence[int]:
        base = (direction == "decode" and self.decoder_base_dim) or self.base_dim
        return [base * m for m in self.dim_mult]

    def convolution(self, inputs: int, outputs: int, frames: int, side: int, time_stride: int = 1) -> nn.Module:
        """One whose kernel spans `frames` × `side` × `side`, and that keeps the sides."""
        return nn.Conv3d(inputs, outputs, (frames, side, side), (time_stride, 1, 1), (0, side // 2, side // 2))

    def statistics(self) -> Statistics | None:
        if self.latents_mean is None or self.latents_std is None:
            return None
        return Statistics(self.latents_mean, self.latents_std)


@dataclass(frozen=True)
class QwenImageArch(WanArch):
    """Wan 2.1's function, with fewer config keys."""

    config_class = "AutoencoderKLQwenImage"

    input_channels: int = 3
    decoder_base_dim: int | None = field(default=None, init=False)
    is_residual: bool = field(default=False, init=False)
    in_channels: int = field(default=3, init=False)
    out_channels: int = field(default=3, init=False)
    patch_size: int | None = field(default=None, init=False)
    scale_factor_temporal: int | None = field(default=None, init=False)
    scale_factor_spatial: int | None = field(default=None, init=False)

    def check(self) -> None:
        for name in ("in_channels", "out_channels"):
            object.__setattr__(self, name, self.input_channels)
        super().check()


class Residual(Block):
    def __init__(self, arch: WanArch, inputs: int, outputs: int) -> None:
        super().__init__()
        self.norm1 = PixelNorm(inputs, arch.norm_axes)
        self.conv1 = arch.convolution(inputs, outputs, 3, 3)
        self.norm2 = PixelNorm(outputs, arch.norm_axes)
        self.conv2 = arch.convolution(outputs, outputs, 3, 3)
        self.nonlinearity, self.dropout = nn.SiLU(), nn.Dropout(arch.dropout)
        self.conv_shortcut = arch.convolution(inputs, outputs, 1, 1) if inputs != outputs else nn.Identity()

    @checkpointed
    def forward(self, x: FeatureMap, cache: Cache | None = None) -> Carried:
        carry = Carry(self, cache)
        h = carry.conv(self.conv1, norm(self.norm1, x, self.nonlinearity))
        h = carry.conv(self.conv2, dropout(self.dropout, norm(self.norm2, h, self.nonlinearity)))
        return conv(self.conv_shortcut, x) + h, carry.cache


class Attention(Block):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = PixelNorm(width, axes=2)
        self.to_qkv = nn.Conv2d(width, 3 * width, 1)
        self.proj = nn.Conv2d(width, width, 1)

    @checkpointed
    def forward(self, x: FeatureMap, cache: Cache | None = None) -> Carried:
        qkv = conv(self.to_qkv, norm(self.norm, x))
        width = qkv.shape[1] // 3
        query, key, value = (section(qkv, 1, i * width, (i + 1) * width) for i in range(3))
        return x + conv(self.proj, softmax_attention(query, key, value)), cache


class Middle(Block):
    def __init__(self, arch: WanArch, width: int) -> None:
        super().__init__()
        self.attentions = nn.ModuleList([Attention(width)])
        self.resnets = nn.ModuleList(Residual(arch, width, width) for _ in range(2))

    def forward(self, x: FeatureMap, cache: Cache | None = None) -> Carried:
        carry = Carry(self, cache)
        x = carry.block(self.resnets, x, only=0)
        x = carry.block(self.attentions, x)
        return carry.block(self.resnets, x, only=1), carry.cache


class Resample(Block, nn.ModuleDict):
    """Halves or doubles the sides. Its convolution has the name "1", as in the checkpoints."""

    def __init__(self, inputs: int, outputs: int, up: bool) -> None:
        super().__init__({"1": nn.Conv2d(inputs, outputs, 3, 1 if up else 2, 1 if up else 0)})
        self.up = up

    def __getitem__(self, key: str | int) -> nn.Module:
        return super().__getitem__(str(key))

    def forward(self, x: FeatureMap) -> FeatureMap:
        return conv(self[1], x, upsample=True) if self.up else conv(self[1], x, pad=(0, 1))


class Downsample(Block):
    """Space, then time. The clip's first frame passes `time_conv` by, and is the history of the rest."""

    def __init__(self, arch: WanArch, width: int, temporal: bool) -> None:
        super().__init__()
        self.resample = Resample(width, width, up=False)
        self.time_conv = arch.convolution(width, width, 3, 1, time_stride=2) if temporal else None

    @checkpointed
    def forward(self, x: FeatureMap, cache: Cache | None = None) -> Carried:
        carry = Carry(self, cache)
        x = run(self.resample, x)
        if self.time_conv is None:
            return x, carry.cache
        past = carry.past(self.time_conv, x)
        clip = x if past is None else concat([past, x], 2)
        carry.keep(self.time_conv, clip, 1)
        if clip.shape[2] == 1:
            return carry.bypass(self.time_conv, x), carry.cache
        y = conv(self.time_conv, clip)
        return (concat([section(x, 2, 0, 1), y], 2) if past is None else y), carry.cache


class Upsample(Block):
    """Time, then space. The clip's first frame passes `time_conv` by, and is no history of the rest."""

    def __init__(self, arch: WanArch, inputs: int, outputs: int, temporal: bool) -> None:
        super().__init__()
        self.resample = Resample(inputs, outputs, up=True)
        self.time_conv = arch.convolution(inputs, 2 * inputs, 3, 1) if temporal else None

    @checkpointed
    def forward(self, x: FeatureMap, cache: Cache | None = None) -> Carried:
        carry = Carry(self, cache)
        if self.time_conv is not None and carry.first and x.shape[2] == 1:
            x = carry.bypass(self.time_conv, x, zeros=2)
        elif self.time_conv is not None:
            pairs = carry.conv(self.time_conv, section(x, 2, 1, x.shape[2]) if carry.first else x)
            doubled = unfold(pairs, Cell(time=2, order="t h w c"))
            x = concat([section(x, 2, 0, 1), doubled], 2) if carry.first else doubled
        return run(self.resample, x), carry.cache


def _residuals(inputs: int, outputs: int, count: int, arch: WanArch) -> nn.ModuleList:
    return nn.ModuleList(Residual(arch, outputs if j else inputs, outputs) for j in range(count))


class ResidualDownStage(Block):
    def __init__(self, arch: WanArch, inputs: int, width: int, temporal: bool | None) -> None:
        super().__init__()
        self.cell = Cell(2 if temporal else 1, 1 if temporal is None else 2)
        self.resnets = _residuals(inputs, width, arch.num_res_blocks, arch)
        self.downsampler = None if temporal is None else Downsample(arch, width, temporal)

    def forward(self, x: FeatureMap, cache: Cache | None = None) -> Carried:
        carry = Carry(self, cache)
        y = carry.block(self.downsampler, carry.block(self.resnets, x))
        # The shortcut averages each cell. A clip's first frame follows one of zeros.
        return y + fold(x, self.cell, y.shape[1], lead=(self.cell.time - 1) * carry.first), carry.cache


class ResidualUpStage(Block):
    def __init__(self, arch: WanArch, inputs: int, width: int, temporal: bool | None) -> None:
        super().__init__()
        self.cell = Cell(2 if temporal else 1, 2)
        self.resnets = _residuals(inputs, width, arch.num_res_blocks + 1, arch)
        self.upsampler = None if temporal is None else Upsample(arch, width, width, temporal)

    def forward(self, x: FeatureMap, cache: Cache | None = None) -> Carried:
        carry = Carry(self, cache)
        y = carry.block(self.upsampler, carry.block(self.resnets, x))
        if (
            self.upsampler is not None
        ):  # The shortcut repeats channels. A clip's first frame gives the later of its two.
            y = y + unfold(x, self.cell, y.shape[1], skip=(self.cell.time - 1) * carry.first)
        return y, carry.cache


class UpStage(Block):
    def __init__(self, arch: WanArch, inputs: int, width: int, temporal: bool | None) -> None:
        super().__init__()
        self.resnets = _residuals(inputs, width, arch.num_res_blocks + 1, arch)
        self.upsamplers = None if temporal is None else nn.ModuleList([Upsample(arch, width, width // 2, temporal)])

    def forward(self, x: FeatureMap, cache: Cache | None = None) -> Carried:
        carry = Carry(self, cache)
        return carry.block(self.upsamplers, carry.block(self.resnets, x)), carry.cache


class Encoder(Block):
    def __init__(self, arch: WanArch) -> None:
        super().__init__()
        widths = arch.stage_widths("encode")
        self.conv_in = arch.convolution(arch.in_channels, arch.base_dim, 3, 3)
        self.down_blocks = nn.ModuleList()
        stages = zip((arch.base_dim, *widths), widths, (*arch.temperal_downsample, None))
        for i, (inputs, width, temporal) in enumerate(stages):
            if arch.is_residual:
                self.down_blocks.append(ResidualDownStage(arch, inputs, width, temporal))
                continue
            for block in _residuals(inputs, width, arch.num_res_blocks, arch):
                self.down_blocks.extend([block, Attention(width)] if 2.0**-i in arch.attn_scales else [block])
            if temporal is not None:
                self.down_blocks.append(Downsample(arch, width, temporal))
        self.mid_block = Middle(arch, widths[-1])
        self.norm_out, self.nonlinearity = PixelNorm(widths[-1], arch.norm_axes), nn.SiLU()
        self.conv_out = arch.convolution(widths[-1], 2 * arch.z_dim, 3, 3)

    @entry_point
    def forward(self, x: FeatureMap, cache: Cache | None = None) -> Carried:
        carry = Carry(self, cache)
        x = carry.block(self.mid_block, carry.block(self.down_blocks, carry.conv(self.conv_in, x)))
        return carry.conv(self.conv_out, norm(self.norm_out, x, self.nonlinearity)), carry.cache


class Decoder(Block):
    def __init__(self, arch: WanArch) -> None:
        super().__init__()
        widths = arch.stage_widths("decode")[::-1]
        self.conv_in = arch.convolution(arch.z_dim, widths[0], 3, 3)
        self.mid_block = Middle(arch, widths[0])
        stage = ResidualUpStage if arch.is_residual else UpStage
        inputs = [widths[0], *(width if arch.is_residual else width // 2 for width in widths)]
        flags = (*arch.temperal_downsample[::-1], None)
        self.up_blocks = nn.ModuleList(stage(arch, *sizes) for sizes in zip(inputs, widths, flags))
        self.norm_out, self.nonlinearity = PixelNorm(widths[-1], arch.norm_axes), nn.SiLU()
        self.conv_out = arch.convolution(widths[-1], arch.out_channels, 3, 3)

    @entry_point
    def forward(self, z: FeatureMap, cache: Cache | None = None) -> Carried:
        carry = Carry(self, cache)
        x = carry.block(self.up_blocks, carry.block(self.mid_block, carry.conv(self.conv_in, z)))
        return carry.conv(self.conv_out, norm(self.norm_out, x, self.nonlinearity)), carry.cache


class Wan(Autoencoder):
    arch: WanArch
    _halves: ClassVar[tuple[Any, Any]] = (Encoder, Decoder)

    def __init__(self, arch: WanArch) -> None:
        super().__init__(arch)
        self.encoder = self._halves[0](arch)
        self.quant_conv = arch.convolution(2 * arch.z_dim, 2 * arch.z_dim, 1, 1)
        self.post_quant_conv = arch.convolution(arch.z_dim, arch.z_dim, 1, 1)
        self.decoder = self._halves[1](arch)

    def _encode_chunk(self, x: FeatureMap, cache: Cache | None, **_: Any) -> Carried:
        h, cache = run_with_cache(self.encoder, fold(x, self.arch.patch), cache=cache)
        return conv(self.quant_conv, h), cache

    def _decode_chunk(self, z: FeatureMap, cache: Cache | None, **_: Any) -> Carried:
        y, cache = run_with_cache(self.decoder, conv(self.post_quant_conv, z), cache=cache)
        return unfold(y, self.arch.patch), cache

    def _first_entry(self, direction: Direction) -> tuple[str, int]:
        return "conv_in", self.arch.stem_factor if direction == "encode" else 1
