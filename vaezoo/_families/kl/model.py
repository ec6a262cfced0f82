"""The KL autoencoder of Stable Diffusion, SDXL, SD3, FLUX.1 and FLUX.2."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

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
from ..._chunking import Direction
from ..._errors import UsageError
from ..._latents import Statistics, unrounded
from ..._ops import (
    Block,
    FeatureMap,
    activation_layer,
    cast_for,
    checkpointed,
    conv,
    dropout,
    entry_point,
    linear,
    norm,
    run,
    softmax_attention,
)

DOWN_BLOCKS = ("DownEncoderBlock2D", "AttnDownEncoderBlock2D")
UP_BLOCKS = ("UpDecoderBlock2D", "AttnUpDecoderBlock2D")


@dataclass(frozen=True)
class _Common(Arch):
    family = "kl"

    in_channels: int = 3
    out_channels: int = 3
    down_block_types: tuple[str, ...] = DOWN_BLOCKS[:1]
    up_block_types: tuple[str, ...] = UP_BLOCKS[:1]
    block_out_channels: tuple[int, ...] = (64,)
    layers_per_block: int = 1
    act_fn: str = "silu"
    latent_channels: int = 4
    norm_num_groups: int = 32
    sample_size: int | tuple[int, ...] | None = 32
    use_quant_conv: bool = True
    use_post_quant_conv: bool = True
    mid_block_add_attention: bool = True
    decoder_block_out_channels: tuple[int, ...] | None = None
    decoder_layers_per_block: int | None = None

    def check(self) -> None:
        widths, decoder = self.block_out_channels, self.stage_widths("decode")
        require_widths(in_channels=self.in_channels, out_channels=self.out_channels, block_out_channels=widths)
        require_widths(latent_channels=self.latent_channels, decoder_block_out_channels=decoder)
        require_layers("layers_per_block", self.layers_per_block, self.decoder_blocks)
        require_each("down_block_types", self.down_block_types, len(widths), DOWN_BLOCKS)
        require_each("up_block_types", self.up_block_types, len(widths), UP_BLOCKS)
        require_each("decoder_block_out_channels", decoder, len(widths))
        require_activation("act_fn", self.act_fn)
        require_groups(self.norm_num_groups, [*widths, *decoder])

    def build(self) -> "KL":
        return KL(self)

    @property
    def channels(self) -> tuple[int, int, int]:
        return self.in_channels, self.latent_channels, self.out_channels

    @property
    def spatial_factor(self) -> int:
        return 2 ** (len(self.block_out_channels) - 1)

    def stage_widths(self, direction: Direction) -> Sequence[int]:
        return (direction == "decode" and self.decoder_block_out_channels) or self.block_out_channels

    @property
    def decoder_blocks(self) -> int:
        return 1 + (self.layers_per_block if self.decoder_layers_per_block is None else self.decoder_layers_per_block)


@dataclass(frozen=True)
class KLArch(_Common):
    config_class = "AutoencoderKL"
    extensions = ("decoder_block_out_channels", "decoder_layers_per_block")
    unknown_statistics: ClassVar[dict[str, Any]] = {"scaling_factor": None}

    scaling_factor: float | None = 0.18215
    shift_factor: float | None = None
    latents_mean: tuple[float, ...] | None = None
    latents_std: tuple[float, ...] | None = None
    force_upcast: bool = True

    def statistics(self) -> Statistics | None:
        return scaled(self.scaling_factor, self.shift_factor, self.latents_mean, self.latents_std)


@dataclass(frozen=True)
class Flux2Arch(_Common):
    config_class = "AutoencoderKLFlux2"
    extensions = ("decoder_layers_per_block",)
    stored_statistics = ("bn",)

    down_block_types: tuple[str, ...] = DOWN_BLOCKS[:1] * 4
    up_block_types: tuple[str, ...] = UP_BLOCKS[:1] * 4
    block_out_channels: tuple[int, ...] = (128, 256, 512, 512)
    layers_per_block: int = 2
    latent_channels: int = 32
    sample_size: int | tuple[int, ...] | None = 1024
    batch_norm_eps: float = 1e-4
    batch_norm_momentum: float = 0.1
    patch_size: tuple[int, ...] = (2, 2)

    def check(self) -> None:
        super().check()
        require(len(self.patch_size) == 2 and all(0 < n <= 16 for n in self.patch_size), "patch_size is two of 1 to 16")

    def statistics(self) -> Statistics | None:
        return None  # They are among the weights.


def _norm(arch: _Common, width: int) -> nn.GroupNorm:
    return nn.GroupNorm(arch.norm_num_groups, width, eps=1e-6)


def _refuse_embedding(embedding: object) -> None:
    """Code written for diffusers passes None after a block's input."""
    if embedding is not None:
        raise UsageError("This autoencoder takes no time or latent embedding.")


class Residual(Block):
    def __init__(self, arch: _Common, inputs: int, outputs: int) -> None:
        super().__init__()
        self.norm1 = _norm(arch, inputs)
        self.conv1 = nn.Conv2d(inputs, outputs, 3, padding=1)
        self.norm2 = _norm(arch, outputs)
        self.conv2 = nn.Conv2d(outputs, outputs, 3, padding=1)
        self.nonlinearity, self.dropout = activation_layer(arch.act_fn), nn.Dropout(0.0)
        self.conv_shortcut = nn.Conv2d(inputs, outputs, 1) if inputs != outputs else None

    @checkpointed
    def forward(self, x: FeatureMap, temb: None = None) -> FeatureMap:
        _refuse_embedding(temb)
        h = conv(self.conv1, norm(self.norm1, x, self.nonlinearity))
        h = dropout(self.dropout, norm(self.norm2, h, self.nonlinearity))  # Apart, so that conv1's result is freed.
        h = conv(self.conv2, h)
        return conv(self.conv_shortcut, x) + h


class Attention(Block):
    def __init__(self, arch: _Common, width: int) -> None:
        super().__init__()
        self.group_norm = _norm(arch, width)
        self.to_q, self.to_k, self.to_v = (nn.Linear(width, width) for _ in range(3))
        self.to_out = nn.ModuleList([nn.Linear(width, width), nn.Dropout(0.0)])

    @checkpointed
    def forward(self, x: FeatureMap) -> FeatureMap:
        u = norm(self.group_norm, x)
        h = softmax_attention(_by_pixel(self.to_q, u), _by_pixel(self.to_k, u), _by_pixel(self.to_v, u))
        return x + dropout(self.to_out[1], _by_pixel(self.to_out[0], h))


def _by_pixel(layer: nn.Module, x: FeatureMap) -> FeatureMap:
    """On the weights of another program's model, the attention's linear layers may be 1×1 convolutions."""
    return conv(layer, x) if isinstance(layer, nn.Conv2d) else linear(layer, x)


class Downsample(Block):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.conv = nn.Conv2d(width, width, 3, stride=2)

    @checkpointed
    def forward(self, x: FeatureMap) -> FeatureMap:
        return conv(self.conv, x, pad=(0, 1))


class Upsample(Block):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.conv = nn.Conv2d(width, width, 3, padding=1)

    @checkpointed
    def forward(self, x: FeatureMap) -> FeatureMap:
        return conv(self.conv, x, upsample=True)


class Stage(Block):
    """Residual blocks, attention after the first `attentions` of them, and perhaps a resampler."""

    def __init__(
        self,
        arch: _Common,
        inputs: int,
        outputs: int,
        blocks: int,
        attentions: int,
        down: Block | None = None,
        up: Block | None = None,
    ) -> None:
        super().__init__()
        self.attentions = nn.ModuleList(Attention(arch, outputs) for _ in range(attentions))
        self.resnets = nn.ModuleList(Residual(arch, outputs if j else inputs, outputs) for j in range(blocks))
        self.downsamplers = nn.ModuleList([down]) if down else None
        self.upsamplers = nn.ModuleList([up]) if up else None

    def forward(self, x: FeatureMap, temb: None = None) -> FeatureMap:
        _refuse_embedding(temb)
        for j, resnet in enumerate(self.resnets):
            x = run(resnet, x)
            if j < len(self.attentions):
                x = run(self.attentions[j], x)
        for resampler in (*(self.downsamplers or ()), *(self.upsamplers or ())):
            x = run(resampler, x)
        return x


def _middle(arch: _Common, width: int) -> Stage:
    return Stage(arch, width, width, 2, int(arch.mid_block_add_attention))


class Encoder(Block):
    def __init__(self, arch: _Common) -> None:
        super().__init__()
        widths, blocks = arch.block_out_channels, arch.layers_per_block
        self.conv_in = nn.Conv2d(arch.in_channels, widths[0], 3, padding=1)
        self.down_blocks = nn.ModuleList()
        for i, (width, kind) in enumerate(zip(widths, arch.down_block_types)):
            down = Downsample(width) if i < len(widths) - 1 else None
            attentions = blocks if kind.startswith("Attn") else 0
            self.down_blocks.append(Stage(arch, widths[max(i - 1, 0)], width, blocks, attentions, down=down))
        self.mid_block = _middle(arch, widths[-1])
        self.conv_norm_out, self.conv_act = _norm(arch, widths[-1]), nn.SiLU()
        self.conv_out = nn.Conv2d(widths[-1], 2 * arch.latent_channels, 3, padding=1)

    @entry_point
    def forward(self, x: FeatureMap) -> FeatureMap:
        x = conv(self.conv_in, x)
        for stage in self.down_blocks:
            x = run(stage, x)
        return conv(self.conv_out, norm(self.conv_norm_out, run(self.mid_block, x), self.conv_act))


class Decoder(Block):
    def __init__(self, arch: _Common) -> None:
        super().__init__()
        widths, blocks = arch.stage_widths("decode")[::-1], arch.decoder_blocks
        self.conv_in = nn.Conv2d(arch.latent_channels, widths[0], 3, padding=1)
        self.up_blocks = nn.ModuleList()
        for i, (width, kind) in enumerate(zip(widths, arch.up_block_types)):
            up = Upsample(width) if i < len(widths) - 1 else None
            attentions = blocks if kind.startswith("Attn") else 0
            self.up_blocks.append(Stage(arch, widths[max(i - 1, 0)], width, blocks, attentions, up=up))
        self.mid_block = _middle(arch, widths[0])
        self.conv_norm_out, self.conv_act = _norm(arch, widths[-1]), nn.SiLU()
        self.conv_out = nn.Conv2d(widths[-1], arch.out_channels, 3, padding=1)

    @entry_point
    def forward(self, z: FeatureMap, latent_embeds: None = None) -> FeatureMap:
        _refuse_embedding(latent_embeds)
        # SDXL pipelines keep the layers up to the middle in half precision, and the stages in float32.
        x = cast_for(self.up_blocks, run(self.mid_block, conv(self.conv_in, z)))
        for stage in self.up_blocks:
            x = run(stage, x)
        return self.recomputed(lambda h: conv(self.conv_out, norm(self.conv_norm_out, h, self.conv_act)), x)


class LatentNorm(nn.BatchNorm2d):
    """Holds FLUX.2's latent statistics, and is never called. Casting the model does not round them."""

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "LatentNorm":
        return super()._apply(unrounded(fn), recurse)


class KL(Autoencoder):
    arch: _Common
    _latent_norm: ClassVar[type[nn.BatchNorm2d]] = LatentNorm

    def __init__(self, arch: _Common) -> None:
        super().__init__(arch)
        latents = arch.latent_channels
        self.encoder, self.decoder = Encoder(arch), Decoder(arch)
        self.quant_conv = nn.Conv2d(2 * latents, 2 * latents, 1) if arch.use_quant_conv else None
        self.post_quant_conv = nn.Conv2d(latents, latents, 1) if arch.use_post_quant_conv else None
        if isinstance(arch, Flux2Arch):
            packed = latents * arch.patch_size[0] * arch.patch_size[1]
            self.bn = self._latent_norm(packed, arch.batch_norm_eps, arch.batch_norm_momentum, affine=False)

    def _encode_chunk(self, x: FeatureMap, cache: Cache | None, **_: Any) -> tuple[FeatureMap, Cache | None]:
        return conv(self.quant_conv, run(self.encoder, x)), None

    def _decode_chunk(self, z: FeatureMap, cache: Cache | None, **_: Any) -> tuple[FeatureMap, Cache | None]:
        return run(self.decoder, conv(self.post_quant_conv, z)), None

    def _store_statistics(self, mean: Tensor, std: Tensor) -> None:
        bn: Any = self.bn
        bn.running_mean.copy_(mean)
        bn.running_var.copy_(std.square() - bn.eps)

    def _statistics(self) -> Statistics | None:
        bn: Any = getattr(self, "bn", None)
        if bn is None or not isinstance(self.arch, Flux2Arch):
            return self.arch.statistics()
        deviation = torch.sqrt(bn.running_var.float() + bn.eps)
        return Statistics(bn.running_mean, deviation, patch=(self.arch.patch_size[0], self.arch.patch_size[1]))
