"""The deep compression autoencoder (DC-AE) of SANA. It is deterministic."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from torch import nn

from ..._arch import Arch, require, require_activation, require_each, require_layers, require_widths, scaled
from ..._autoencoder import Autoencoder
from ..._cache import Cache
from ..._chunking import Direction
from ..._kernels.torch_private import BatchNorm
from ..._latents import Statistics
from ..._ops import (
    Block,
    Cell,
    Chain,
    FeatureMap,
    RMSNorm,
    activate,
    activation_layer,
    checkpointed,
    conv,
    entry_point,
    fold,
    gate,
    linear,
    linear_attention,
    linear_joined,
    norm,
    run,
    unfold,
)

BLOCKS = ("ResBlock", "EfficientViTBlock")
NORMS = ("rms_norm", "batch_norm")
SQUARE = Cell(space=2)


class StageSpec(NamedTuple):
    width: int
    layers: int
    block: str
    scales: tuple[int, ...]
    norm: str
    activation: str | None


@dataclass(frozen=True)
class DCArch(Arch):
    family = "dc"
    config_class = "AutoencoderDC"
    variational = False
    unknown_statistics: ClassVar[dict[str, Any]] = {"scaling_factor": None}

    in_channels: int = 3
    latent_channels: int = 32
    attention_head_dim: int = 32
    encoder_block_types: str | tuple[str, ...] = "ResBlock"
    decoder_block_types: str | tuple[str, ...] = "ResBlock"
    encoder_block_out_channels: tuple[int, ...] = (128, 256, 512, 512, 1024, 1024)
    decoder_block_out_channels: tuple[int, ...] = (128, 256, 512, 512, 1024, 1024)
    encoder_layers_per_block: tuple[int, ...] = (2, 2, 2, 3, 3, 3)
    decoder_layers_per_block: tuple[int, ...] = (3, 3, 3, 3, 3, 3)
    encoder_qkv_multiscales: tuple[tuple[int, ...], ...] = ((), (), (), (5,), (5,), (5,))
    decoder_qkv_multiscales: tuple[tuple[int, ...], ...] = ((), (), (), (5,), (5,), (5,))
    upsample_block_type: str = "pixel_shuffle"
    downsample_block_type: str = "pixel_unshuffle"
    decoder_norm_types: str | tuple[str, ...] = "rms_norm"
    decoder_act_fns: str | tuple[str | None, ...] = "silu"
    encoder_out_shortcut: bool = True
    decoder_in_shortcut: bool = True
    decoder_conv_act_fn: str = "relu"
    scaling_factor: float | None = 1.0

    def stages(self, half: str) -> list[StageSpec]:
        """The stages of the "encoder" or "decoder", finest first. Longer lists than needed are cut, as in diffusers."""
        count = len(self.encoder_block_out_channels)
        columns = []
        for key in (
            "block_out_channels",
            "layers_per_block",
            "block_types",
            "qkv_multiscales",
            "norm_types",
            "act_fns",
        ):
            value = getattr(self, f"{half}_{key}", "rms_norm" if key == "norm_types" else "silu")
            columns.append((value,) * count if isinstance(value, str) else value)
            require_each(f"{half}_{key}", columns[-1][: None if key == "block_out_channels" else count], count)
        return [StageSpec(*row) for row in zip(*columns)]

    @property
    def strided(self) -> bool:
        return self.downsample_block_type != "pixel_unshuffle"

    def check(self) -> None:
        latents, head = self.latent_channels, self.attention_head_dim
        require_widths(in_channels=self.in_channels, latent_channels=latents, attention_head_dim=head)
        down, up = self.downsample_block_type, self.upsample_block_type
        require_each("downsample_block_type", [down], 1, ["pixel_unshuffle", "Conv", "conv"])
        require_each("upsample_block_type", [up], 1, ["pixel_shuffle", "interpolate"])
        require_activation("decoder_conv_act_fn", self.decoder_conv_act_fn)
        for half in ("encoder", "decoder"):
            require_widths(**{f"{half}_block_out_channels": getattr(self, f"{half}_block_out_channels")})
            stages = self.stages(half)
            stem = len(stages) > 1 and stages[0].layers == 0
            require_layers(f"{half}_layers_per_block, but for a first 0,", *(s.layers for s in stages[stem:]))
            for stage in stages:
                require_each(f"{half}_block_types", [stage.block], 1, BLOCKS)
                require_each("decoder_norm_types", [stage.norm], 1, NORMS)
                require_activation("decoder_act_fns", stage.activation)
                odd = len(stage.scales) <= 8 and all(0 < k < 32 and k % 2 for k in stage.scales)
                require(odd, f"{half}_qkv_multiscales takes up to 8 odd sizes below 32 for each stage")
                require(stage.block == BLOCKS[0] or stage.width >= head, f"a head of {head} is wider than its stage")
            for fine, coarse in zip(stages[stem:], stages[stem + 1 :]):
                require(4 * fine.width % coarse.width == 0, f"{coarse.width} must divide 4 × {fine.width}")
            if half == "encoder" and not self.strided:
                require(all(stage.width % 4 == 0 for stage in stages[1:]), "unshuffling needs widths that 4 divides")
            if self.encoder_out_shortcut if half == "encoder" else self.decoder_in_shortcut:
                require(stages[-1].width % latents == 0, f"latent_channels {latents} must divide {stages[-1].width}")

    def build(self) -> "DC":
        return DC(self)

    @property
    def channels(self) -> tuple[int, int, int]:
        return self.in_channels, self.latent_channels, self.in_channels

    @property
    def spatial_factor(self) -> int:
        return 2 ** (len(self.encoder_block_out_channels) - 1)

    def stage_widths(self, direction: Direction) -> Sequence[int]:
        return self.encoder_block_out_channels if direction == "encode" else self.decoder_block_out_channels

    def traits(self, direction: Direction) -> tuple[Any, ...]:
        return *super().traits(direction), self.upsample_block_type

    def statistics(self) -> Statistics | None:
        return scaled(self.scaling_factor, None, None, None)


def _norm(kind: str, width: int) -> nn.Module:
    return RMSNorm(width) if kind == "rms_norm" else nn.BatchNorm2d(width)


class Normed(Block):
    """A block of the form x + norm(branch(x))."""

    def residual(self, layer: nn.Module, branch: Callable[[FeatureMap], FeatureMap], x: FeatureMap) -> FeatureMap:
        if isinstance(layer, BatchNorm) and layer.training:
            # Recomputing it would update its running statistics a second time.
            return norm(layer, self.recomputed(branch, x)) + x
        return self.recomputed(lambda h: norm(layer, branch(h)), x) + x


class Residual(Normed):
    def __init__(self, stage: StageSpec) -> None:
        super().__init__()
        self.nonlinearity = activation_layer(stage.activation)
        self.conv1 = nn.Conv2d(stage.width, stage.width, 3, padding=1)
        self.conv2 = nn.Conv2d(stage.width, stage.width, 3, padding=1, bias=False)
        self.norm = _norm(stage.norm, stage.width)

    def forward(self, x: FeatureMap) -> FeatureMap:
        return self.residual(self.norm, lambda h: conv(self.conv2, activate(self.nonlinearity, conv(self.conv1, h))), x)


class Scale(Block):
    def __init__(self, channels: int, head: int, kernel: int) -> None:
        super().__init__()
        self.proj_in = nn.Conv2d(channels, channels, kernel, padding=kernel // 2, groups=channels, bias=False)
        self.proj_out = nn.Conv2d(channels, channels, 1, groups=channels // head, bias=False)

    def forward(self, x: FeatureMap) -> FeatureMap:
        return conv(self.proj_out, conv(self.proj_in, x))


class Attention(Normed):
    """`to_q`, `to_k` and `to_v` are only the thirds of one projection, whose rows are ordered head by head."""

    def __init__(self, stage: StageSpec, head: int) -> None:
        super().__init__()
        self.head, inner = head, stage.width // head * head
        self.to_q, self.to_k, self.to_v = (nn.Linear(stage.width, inner, bias=False) for _ in range(3))
        self.to_qkv_multiscale = nn.ModuleList(Scale(3 * inner, head, kernel) for kernel in stage.scales)
        self.to_out = nn.Linear(inner * (1 + len(stage.scales)), stage.width, bias=False)
        self.norm_out, self.nonlinearity = _norm(stage.norm, stage.width), nn.ReLU()

    def forward(self, x: FeatureMap) -> FeatureMap:
        return self.residual(self.norm_out, self._branch, x)

    def _branch(self, x: FeatureMap) -> FeatureMap:
        fused = linear_joined((self.to_q, self.to_k, self.to_v), x)
        scales = [fused, *(run(scale, fused) for scale in self.to_qkv_multiscale)]
        return linear(self.to_out, linear_attention(scales, self.head, self.nonlinearity))


class GatedConv(Normed):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.conv_inverted = nn.Conv2d(width, 8 * width, 1)
        self.conv_depth = nn.Conv2d(8 * width, 8 * width, 3, padding=1, groups=8 * width)
        self.conv_point = nn.Conv2d(4 * width, width, 1, bias=False)
        self.norm, self.nonlinearity = RMSNorm(width), nn.SiLU()

    def forward(self, x: FeatureMap) -> FeatureMap:
        return self.residual(self.norm, self._branch, x)

    def _branch(self, x: FeatureMap) -> FeatureMap:
        u = conv(self.conv_depth, activate(self.nonlinearity, conv(self.conv_inverted, x)))
        return conv(self.conv_point, gate(self.nonlinearity, u))


class EfficientViT(Block):
    def __init__(self, stage: StageSpec, head: int) -> None:
        super().__init__()
        self.attn = Attention(stage, head)
        self.conv_out = GatedConv(stage.width)

    def forward(self, x: FeatureMap) -> FeatureMap:
        return run(self.conv_out, run(self.attn, x))


class Downsample(Block):
    def __init__(self, arch: DCArch, inputs: int, outputs: int, shortcut: bool = True) -> None:
        super().__init__()
        self.strided, self.shortcut = arch.strided, shortcut
        self.conv = nn.Conv2d(inputs, outputs if self.strided else outputs // 4, 3, 2 if self.strided else 1, 1)

    @checkpointed
    def forward(self, x: FeatureMap) -> FeatureMap:
        y = conv(self.conv, x) if self.strided else fold(conv(self.conv, x), SQUARE)
        return y + fold(x, SQUARE, y.shape[1]) if self.shortcut else y


class Upsample(Block):
    def __init__(self, arch: DCArch, inputs: int, outputs: int, shortcut: bool = True) -> None:
        super().__init__()
        self.nearest, self.shortcut = arch.upsample_block_type == "interpolate", shortcut
        self.conv = nn.Conv2d(inputs, outputs if self.nearest else 4 * outputs, 3, padding=1)

    @checkpointed
    def forward(self, x: FeatureMap) -> FeatureMap:
        y = conv(self.conv, x, upsample=True) if self.nearest else unfold(conv(self.conv, x), SQUARE)
        return y + unfold(x, SQUARE, y.shape[1]) if self.shortcut else y


def _blocks(arch: DCArch, stage: StageSpec) -> list[nn.Module]:
    head = arch.attention_head_dim
    return [Residual(stage) if stage.block == "ResBlock" else EfficientViT(stage, head) for _ in range(stage.layers)]


def _apply(layer: nn.Module, x: FeatureMap) -> FeatureMap:
    """The stem and the head are resamplers if the finest stage is empty, and else plain convolutions."""
    return run(layer, x) if isinstance(layer, Block) else conv(layer, x)


class Encoder(Block):
    def __init__(self, arch: DCArch) -> None:
        super().__init__()
        stages = arch.stages("encoder")
        self.out_shortcut = arch.encoder_out_shortcut
        self.conv_in = (
            nn.Conv2d(arch.in_channels, stages[0].width, 3, padding=1)
            if stages[0].layers
            else Downsample(arch, arch.in_channels, stages[1].width, shortcut=False)
        )
        self.down_blocks = nn.ModuleList(Chain(*_blocks(arch, stage)) for stage in stages)
        for blocks, stage, coarser in zip(self.down_blocks, stages, stages[1:]):
            if stage.layers:
                blocks.add_module(str(stage.layers), Downsample(arch, stage.width, coarser.width))
        self.conv_out = nn.Conv2d(stages[-1].width, arch.latent_channels, 3, padding=1)

    @entry_point
    def forward(self, x: FeatureMap) -> FeatureMap:
        x = _apply(self.conv_in, x)
        for stage in self.down_blocks:
            x = run(stage, x)
        y = conv(self.conv_out, x)
        return y + fold(x, Cell(), y.shape[1]) if self.out_shortcut else y


class Decoder(Block):
    def __init__(self, arch: DCArch) -> None:
        super().__init__()
        stages = arch.stages("decoder")
        self.in_shortcut = arch.decoder_in_shortcut
        self.conv_in = nn.Conv2d(arch.latent_channels, stages[-1].width, 3, padding=1)
        self.up_blocks = nn.ModuleList()
        for stage, coarser in zip(stages, [*stages[1:], None]):
            opening = [Upsample(arch, coarser.width, stage.width)] if coarser and stage.layers else []
            self.up_blocks.append(Chain(*opening, *_blocks(arch, stage)))
        finest = stages[0 if stages[0].layers else 1].width
        self.norm_out, self.conv_act = RMSNorm(finest), activation_layer(arch.decoder_conv_act_fn)
        self.conv_out = (
            nn.Conv2d(finest, arch.in_channels, 3, padding=1)
            if stages[0].layers
            else Upsample(arch, finest, arch.in_channels, shortcut=False)
        )

    @entry_point
    def forward(self, z: FeatureMap) -> FeatureMap:
        x = conv(self.conv_in, z)
        if self.in_shortcut:
            x = x + unfold(z, Cell(), x.shape[1])
        for stage in reversed(self.up_blocks):
            x = run(stage, x)
        return _apply(self.conv_out, norm(self.norm_out, x, self.conv_act))


class DC(Autoencoder):
    arch: DCArch

    def __init__(self, arch: DCArch) -> None:
        super().__init__(arch)
        self.encoder, self.decoder = Encoder(arch), Decoder(arch)

    def _encode_chunk(self, x: FeatureMap, cache: Cache | None, **_: Any) -> tuple[FeatureMap, Cache | None]:
        return run(self.encoder, x), None

    def _decode_chunk(self, z: FeatureMap, cache: Cache | None, **_: Any) -> tuple[FeatureMap, Cache | None]:
        return run(self.decoder, z), None

    def _channels(self, direction: Direction) -> tuple[int, int]:
        inputs, outputs = super()._channels(direction)
        head = getattr(self.decoder, "conv_out", None)
        shuffles = direction == "decode" and isinstance(head, Upsample) and not head.nearest
        return inputs, outputs // SQUARE.size if shuffles else outputs
