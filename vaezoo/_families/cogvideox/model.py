"""The causal autoencoder of CogVideoX. Its norms and resamplers see one chunk, so its result depends on the cuts."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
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
from ..._chunking import Direction, Timing
from ..._errors import ShapeError
from ..._latents import Statistics
from ..._ops import (
    Block,
    Carried,
    Carry,
    Cell,
    FeatureMap,
    activate,
    activation_layer,
    checkpointed,
    conv,
    dropout,
    entry_point,
    fold,
    is_ordinary,
    norm,
    repeat_frames,
    run,
    run_with_cache,
)
from ..layers import CausalConv, Pointwise

DOWN_BLOCK, UP_BLOCK = "CogVideoXDownBlock3D", "CogVideoXUpBlock3D"


@dataclass(frozen=True)
class Scheduled(Timing):
    """Chunks of a fixed length, the first taking the remainder. The cuts are part of the model's definition."""

    encode_length: int = 8
    decode_length: int = 2

    def later(self, direction: Direction) -> int:
        return self.encode_length if direction == "encode" else self.decode_length

    def sizes(self, direction: Direction, frames: int, first: bool, span: int = 1) -> list[int]:
        length = self.later(direction)
        return [frames] if frames < 2 * length else [length + frames % length] + [length] * (frames // length - 1)

    def output(self, direction: Direction, frames: int, first: bool) -> int:
        if direction == "encode":
            return -(-frames // self.factor)
        return (frames - frames % 2) * self.factor + frames % 2

    def usable(self, direction: Direction, frames: int, first: bool, ends: bool = False) -> int:
        length = self.later(direction)
        if not first and frames % length:
            raise ShapeError(
                f"This model's result depends on its chunks: after the first, each step must {direction} a multiple "
                f"of {length} frames, not {frames}. Give the remainder to the first step."
            )
        return frames

    def can_continue(self, direction: Direction, frames: int) -> bool:
        return frames >= self.later(direction)


@dataclass(frozen=True)
class CogVideoXArch(Arch):
    family = "cogvideox"
    config_class = "AutoencoderKLCogVideoX"
    takes_clips = has_frame_axis = True
    statistics_keys = (*Arch.statistics_keys, "invert_scale_latents")
    unknown_statistics: ClassVar[dict[str, Any]] = {"scaling_factor": None}

    in_channels: int = 3
    out_channels: int = 3
    down_block_types: tuple[str, ...] = (DOWN_BLOCK,) * 4
    up_block_types: tuple[str, ...] = (UP_BLOCK,) * 4
    block_out_channels: tuple[int, ...] = (128, 256, 256, 512)
    latent_channels: int = 16
    layers_per_block: int = 3
    act_fn: str = "silu"
    norm_eps: float = 1e-6
    norm_num_groups: int = 32
    temporal_compression_ratio: float = 4
    sample_height: int = 480
    sample_width: int = 720
    scaling_factor: float | None = 1.15258426
    shift_factor: float | None = None
    latents_mean: tuple[float, ...] | None = None
    latents_std: tuple[float, ...] | None = None
    force_upcast: bool = True
    use_quant_conv: bool = False
    use_post_quant_conv: bool = False
    invert_scale_latents: bool = False

    def check(self) -> None:
        widths = self.block_out_channels
        require_widths(in_channels=self.in_channels, out_channels=self.out_channels)
        require_widths(block_out_channels=widths, latent_channels=self.latent_channels)
        require_layers("layers_per_block", self.layers_per_block)
        require_each("down_block_types", self.down_block_types, len(widths), [DOWN_BLOCK])
        require_each("up_block_types", self.up_block_types, len(widths), [UP_BLOCK])
        require_activation("act_fn", self.act_fn)
        require_groups(self.norm_num_groups, widths)
        ratio = self.temporal_compression_ratio
        require(ratio >= 1 and self.temporal_stages <= 3, f"chunks of 8 frames cannot be compressed by {ratio}")

    @property
    def temporal_stages(self) -> int:
        """The encoder's finest and the decoder's coarsest stages resample time too."""
        return min(int(self.temporal_compression_ratio).bit_length(), len(self.block_out_channels)) - 1

    def build(self) -> "CogVideoX":
        return CogVideoX(self)

    @property
    def channels(self) -> tuple[int, int, int]:
        return self.in_channels, self.latent_channels, self.out_channels

    @property
    def spatial_factor(self) -> int:
        return 2 ** (len(self.block_out_channels) - 1)

    @property
    def timing(self) -> Timing:
        return Scheduled(2**self.temporal_stages)

    def stage_widths(self, direction: Direction) -> Sequence[int]:
        return self.block_out_channels

    def statistics(self) -> Statistics | None:
        return scaled(self.scaling_factor, self.shift_factor, self.latents_mean, self.latents_std)

    def for_conditioning(self, statistics: Statistics) -> Statistics:
        return replace(statistics, scale=1 / statistics.scale) if self.invert_scale_latents else statistics


class SpatialNorm(Block):
    """A group norm, scaled and shifted by maps of the latents. They are computed at the latents' size."""

    def __init__(self, arch: CogVideoXArch, width: int) -> None:
        super().__init__()
        self.norm_layer = nn.GroupNorm(arch.norm_num_groups, width, eps=1e-6)
        self.conv_y, self.conv_b = (Pointwise(arch.latent_channels, width) for _ in range(2))

    def forward(self, x: FeatureMap, z: FeatureMap, activation: nn.Module | None = None) -> FeatureMap:
        frames, latents = x.shape[2], z.shape[2]
        alone = frames % 2  # An odd chunk's first frame has the first latent frame to itself.
        z = repeat_frames(z, (frames - alone) // max(latents - alone, 1), bool(alone))
        return norm(self.norm_layer, x, activation, scale=run(self.conv_y, z), shift=run(self.conv_b, z))


def _normed(layer: nn.Module, x: FeatureMap, z: FeatureMap | None, activation: nn.Module) -> FeatureMap:
    if z is None:
        return norm(layer, x, activation)
    # Whoever hooks or replaces the norm must see its result before the activation.
    return run(layer, x, z, activation) if is_ordinary(layer, SpatialNorm) else activate(activation, run(layer, x, z))


class Residual(Block):
    """With group norms in the encoder, and with spatial norms, which need the latents, in the decoder."""

    def __init__(self, arch: CogVideoXArch, inputs: int, outputs: int, spatial: bool) -> None:
        super().__init__()
        self.norm1, self.norm2 = (
            SpatialNorm(arch, width) if spatial else nn.GroupNorm(arch.norm_num_groups, width, eps=arch.norm_eps)
            for width in (inputs, outputs)
        )
        self.conv1 = CausalConv(inputs, outputs)
        self.conv2 = CausalConv(outputs, outputs)
        self.nonlinearity, self.dropout = activation_layer(arch.act_fn), nn.Dropout(0.0)
        self.conv_shortcut = nn.Conv3d(inputs, outputs, 1) if inputs != outputs else None

    @checkpointed
    def forward(self, x: FeatureMap, z: FeatureMap | None = None, cache: Cache | None = None) -> Carried:
        carry = Carry(self, cache)
        h = carry.block(self.conv1, _normed(self.norm1, x, z, self.nonlinearity))
        h = carry.block(self.conv2, dropout(self.dropout, _normed(self.norm2, h, z, self.nonlinearity)))
        return conv(self.conv_shortcut, x) + h, carry.cache


class Downsample(Block):
    def __init__(self, width: int, temporal: bool) -> None:
        super().__init__()
        self.temporal = temporal
        self.conv = nn.Conv2d(width, width, 3, stride=2)

    @checkpointed
    def forward(self, x: FeatureMap) -> FeatureMap:
        if self.temporal and x.shape[2] > 1:  # The mean of each two frames. An odd chunk keeps its first.
            x = fold(x, Cell(time=2), x.shape[1], lead=x.shape[2] % 2, history="copies")
        return conv(self.conv, x, pad=(0, 1))


class Upsample(Block):
    def __init__(self, width: int, temporal: bool) -> None:
        super().__init__()
        self.temporal = temporal
        self.conv = nn.Conv2d(width, width, 3, padding=1)

    @checkpointed
    def forward(self, x: FeatureMap) -> FeatureMap:
        # The convolution acts on each frame alone, so frames are repeated after it. An odd chunk's first is not.
        y = conv(self.conv, x, upsample=True)
        return repeat_frames(y, 2, x.shape[2] % 2 == 1) if self.temporal else y


class Stage(Block):
    def __init__(
        self,
        arch: CogVideoXArch,
        inputs: int,
        outputs: int,
        blocks: int,
        spatial: bool,
        down: Block | None = None,
        up: Block | None = None,
    ) -> None:
        super().__init__()
        self.resnets = nn.ModuleList(Residual(arch, outputs if j else inputs, outputs, spatial) for j in range(blocks))
        self.downsamplers = nn.ModuleList([down]) if down else None
        self.upsamplers = nn.ModuleList([up]) if up else None

    def forward(self, x: FeatureMap, *z: FeatureMap, cache: Cache | None = None) -> Carried:
        carry = Carry(self, cache)
        x = carry.block(self.resnets, x, *z)
        for resampler in (*(self.downsamplers or ()), *(self.upsamplers or ())):
            x = run(resampler, x)
        return x, carry.cache


class Encoder(Block):
    def __init__(self, arch: CogVideoXArch) -> None:
        super().__init__()
        widths = arch.block_out_channels
        self.conv_in = CausalConv(arch.in_channels, widths[0])
        self.down_blocks = nn.ModuleList()
        for i, width in enumerate(widths):
            down = Downsample(width, i < arch.temporal_stages) if i < len(widths) - 1 else None
            self.down_blocks.append(Stage(arch, widths[max(i - 1, 0)], width, arch.layers_per_block, False, down=down))
        self.mid_block = Stage(arch, widths[-1], widths[-1], 2, False)
        self.norm_out = nn.GroupNorm(arch.norm_num_groups, widths[-1], eps=1e-6)
        self.conv_act = nn.SiLU()
        self.conv_out = CausalConv(widths[-1], 2 * arch.latent_channels)

    @entry_point
    def forward(self, x: FeatureMap, cache: Cache | None = None) -> Carried:
        carry = Carry(self, cache)
        x = carry.block(self.mid_block, carry.block(self.down_blocks, carry.block(self.conv_in, x)))
        return carry.block(self.conv_out, norm(self.norm_out, x, self.conv_act)), carry.cache


class Decoder(Block):
    def __init__(self, arch: CogVideoXArch) -> None:
        super().__init__()
        widths, blocks = arch.block_out_channels[::-1], arch.layers_per_block + 1
        self.conv_in = CausalConv(arch.latent_channels, widths[0])
        self.mid_block = Stage(arch, widths[0], widths[0], 2, True)
        self.up_blocks = nn.ModuleList()
        for i, width in enumerate(widths):
            up = Upsample(width, i < arch.temporal_stages) if i < len(widths) - 1 else None
            self.up_blocks.append(Stage(arch, widths[max(i - 1, 0)], width, blocks, True, up=up))
        self.norm_out = SpatialNorm(arch, widths[-1])
        self.conv_act = nn.SiLU()
        self.conv_out = CausalConv(widths[-1], arch.out_channels)

    @entry_point
    def forward(self, z: FeatureMap, cache: Cache | None = None) -> Carried:
        carry = Carry(self, cache)
        x = carry.block(self.up_blocks, carry.block(self.mid_block, carry.block(self.conv_in, z), z), z)
        return carry.block(self.conv_out, _normed(self.norm_out, x, z, self.conv_act)), carry.cache


class CogVideoX(Autoencoder):
    arch: CogVideoXArch
    _halves: ClassVar[tuple[Any, Any]] = (Encoder, Decoder)

    def __init__(self, arch: CogVideoXArch) -> None:
        super().__init__(arch)
        latents = arch.latent_channels
        self.encoder, self.decoder = (half(arch) for half in self._halves)
        self.quant_conv = nn.Conv3d(2 * latents, 2 * latents, 1) if arch.use_quant_conv else None
        self.post_quant_conv = nn.Conv3d(latents, latents, 1) if arch.use_post_quant_conv else None

    def _encode_chunk(self, x: FeatureMap, cache: Cache | None, **_: Any) -> Carried:
        h, cache = run_with_cache(self.encoder, x, cache=cache)
        return conv(self.quant_conv, h), cache

    def _decode_chunk(self, z: FeatureMap, cache: Cache | None, **_: Any) -> Carried:
        return run_with_cache(self.decoder, conv(self.post_quant_conv, z), cache=cache)

    def _first_entry(self, direction: Direction) -> tuple[str, int]:
        return "conv_in.conv", 1
