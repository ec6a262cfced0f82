"""Convolutions and ReLUs, with no attention. It is deterministic, and its latents are normalised ones."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from ..._arch import MAX_LAYERS, Arch, require, require_activation, require_each, require_widths, scaled
from ..._autoencoder import Autoencoder
from ..._cache import Cache
from ..._chunking import Direction
from ..._latents import Statistics
from ..._ops import (
    Block,
    Cell,
    FeatureMap,
    LayerSequence,
    activate,
    activation_layer,
    checkpointed,
    conv,
    entry_point,
    fold,
    mapped,
    norm,
    run,
    unfold,
)

_VARIANT_WIDTHS = {"flux_2": (64,) * 4, "f16": (64, 64, 128, 256), "f32": (64, 64, 64, 64, 128, 256)}
"""Of each decoder's stages, finest first."""


@dataclass(frozen=True)
class TAESDArch(Arch):
    family = "taesd"
    config_class = "AutoencoderTiny"
    variational = False

    in_channels: int = 3
    out_channels: int = 3
    encoder_block_out_channels: tuple[int, ...] = (64, 64, 64, 64)
    decoder_block_out_channels: tuple[int, ...] = (64, 64, 64, 64)
    act_fn: str = "relu"
    upsample_fn: str = "nearest"
    latent_channels: int = 4
    upsampling_scaling_factor: int = 2
    num_encoder_blocks: tuple[int, ...] = (1, 3, 3, 3)
    num_decoder_blocks: tuple[int, ...] = (3, 3, 3, 1)
    latent_magnitude: float = 3
    latent_shift: float = 0.5
    force_upcast: bool = False
    scaling_factor: float = 1.0
    shift_factor: float | None = 0.0

    def check(self) -> None:
        require_widths(
            in_channels=self.in_channels, out_channels=self.out_channels, latent_channels=self.latent_channels
        )
        require_activation("act_fn", self.act_fn)
        require_each("upsample_fn", [self.upsample_fn], 1, ["nearest", "nearest-exact", "bilinear", "bicubic"])
        require(
            self.upsampling_scaling_factor == 2, "upsampling_scaling_factor must be 2, as the encoder's strides are"
        )
        for half in ("encoder", "decoder"):
            widths, blocks = getattr(self, f"{half}_block_out_channels"), getattr(self, f"num_{half}_blocks")
            require_widths(**{f"{half}_block_out_channels": widths})
            require(len(set(widths)) == 1, f"the entries of {half}_block_out_channels must be equal, not {widths}")
            require_each(f"{half}_block_out_channels", widths, len(self.encoder_block_out_channels))
            require_each(f"num_{half}_blocks", blocks, len(widths), range(MAX_LAYERS + 1))

    def build(self) -> "TAESD":
        return TAESD(self)

    @property
    def channels(self) -> tuple[int, int, int]:
        return self.in_channels, self.latent_channels, self.out_channels

    @property
    def spatial_factor(self) -> int:
        return 2 ** (len(self.encoder_block_out_channels) - 1)

    def stage_widths(self, direction: Direction) -> Sequence[int]:
        return self.encoder_block_out_channels if direction == "encode" else self.decoder_block_out_channels

    def statistics(self) -> Statistics | None:
        return scaled(self.scaling_factor, self.shift_factor, None, None)


@dataclass(frozen=True)
class VariantArch(Arch):
    """The author's newer networks, which diffusers lacks. The keys are the arguments of his class."""

    family = "taesd"
    config_class = "TAESD"
    variational = False

    arch_variant: str = "flux_2"
    latent_channels: int = 32
    image_channels: int = 3

    def check(self) -> None:
        require_widths(latent_channels=self.latent_channels, image_channels=self.image_channels)
        require_each("arch_variant", [self.arch_variant], 1, list(_VARIANT_WIDTHS))

    def build(self) -> "TAESD":
        return TAESD(self)

    @property
    def channels(self) -> tuple[int, int, int]:
        return self.image_channels, self.latent_channels, self.image_channels

    @property
    def stem_factor(self) -> int:
        return 2 if self.arch_variant == "f16" else 1

    @property
    def spatial_factor(self) -> int:
        return self.stem_factor * 2 ** (len(self.stage_widths("decode")) - 1)

    def stage_widths(self, direction: Direction) -> Sequence[int]:
        return (64,) * 4 if (self.arch_variant, direction) == ("f32", "encode") else _VARIANT_WIDTHS[self.arch_variant]

    def statistics(self) -> Statistics | None:
        """FLUX.2's diffusion model sees these latents with each 2×2 patch packed into the channels."""
        return Statistics(patch=(2, 2) if self.arch_variant == "flux_2" else (1, 1))


def conv3x3(inputs: int, outputs: int, stride: int = 1, bias: bool = True) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, 3, stride, 1, bias=bias)


def branch(inputs: int, width: int, activation: Callable[[], nn.Module]) -> LayerSequence:
    return LayerSequence(
        conv3x3(inputs, width), activation(), conv3x3(width, width), activation(), conv3x3(width, width)
    )


def to_unit_range(x: FeatureMap) -> FeatureMap:
    """The author's networks take and give pixels in [0, 1]."""
    return mapped(lambda band: torch.add(0.5, band, alpha=0.5), x, copies=1)  # type: ignore[call-overload]


def from_unit_range(y: FeatureMap) -> FeatureMap:
    return mapped(lambda band: torch.add(-1.0, band, alpha=2), y, copies=1)  # type: ignore[call-overload]


def limited(z: FeatureMap) -> FeatureMap:
    """Latents brought smoothly within ±3."""
    return mapped(lambda band: (band / 3).tanh() * 3, z, copies=1)


class Normed(Block, nn.Sequential):
    """A pointwise branch with a group norm, through which a block sees the whole picture."""

    def __init__(self, width: int) -> None:
        widen, narrow = nn.Conv2d(width, 4 * width, 1, bias=False), nn.Conv2d(4 * width, width, 1, bias=False)
        super().__init__(widen, nn.GroupNorm(4, 4 * width), nn.ReLU(), narrow)

    def forward(self, x: FeatureMap) -> FeatureMap:
        return conv(self[3], norm(self[1], conv(self[0], x), self[2]))


class Residual(Block):
    def __init__(self, width: int, activation: str = "relu", normed: bool = False) -> None:
        super().__init__()
        self.conv = branch(width, width, lambda: activation_layer(activation))
        self.skip, self.fuse, self.pool = nn.Identity(), nn.ReLU(), Normed(width) if normed else None

    @checkpointed
    def forward(self, x: FeatureMap) -> FeatureMap:
        x = x if self.pool is None else x + run(self.pool, x)
        return activate(self.fuse, conv(self.skip, x) + run(self.conv, x))


class Shuffle(Block):
    """Moves each 2×2 patch into the channels, or out of them."""

    def __init__(self, folds: bool) -> None:
        super().__init__()
        self.folds = folds

    def forward(self, x: FeatureMap) -> FeatureMap:
        return fold(x, Cell(space=2)) if self.folds else unfold(x, Cell(space=2))


def _encoder_layers(arch: TAESDArch | VariantArch) -> list[nn.Module]:
    (pixels, latents, _), widths = arch.channels, arch.stage_widths("encode")
    variant, activation = (None, arch.act_fn) if isinstance(arch, TAESDArch) else (arch.arch_variant, "relu")
    layers: list[nn.Module] = [conv3x3(pixels, widths[0])]
    if variant == "f16":
        layers = [Shuffle(folds=True), conv3x3(4 * pixels, widths[0]), nn.ReLU()]
    elif variant == "f32":
        layers = [conv3x3(pixels, 32, 2), nn.ReLU(), conv3x3(32, widths[0], 2), nn.ReLU()]
    for i, blocks in enumerate(arch.num_encoder_blocks if isinstance(arch, TAESDArch) else (1, 3, 3, 3)):
        if i:
            layers.append(conv3x3(widths[i - 1], widths[i], 2, bias=False))
        layers += [Residual(widths[i], activation, variant == "flux_2" and i == 3) for _ in range(blocks)]
    return [*layers, conv3x3(widths[-1], latents)]


def _decoder_layers(arch: TAESDArch | VariantArch) -> list[nn.Module]:
    (_, latents, pixels), widths = arch.channels, arch.stage_widths("decode")[::-1]
    if isinstance(arch, TAESDArch):
        variant, activation, mode, counts = None, arch.act_fn, arch.upsample_fn, arch.num_decoder_blocks
    else:
        variant, activation, mode, counts = arch.arch_variant, "relu", "nearest", (*[3] * (len(widths) - 1), 1)
    layers = [conv3x3(latents, widths[0]), activation_layer(activation)]
    for i, blocks in enumerate(counts):
        if i:
            layers += [nn.Upsample(scale_factor=2, mode=mode), conv3x3(widths[i - 1], widths[i], bias=False)]
        layers += [Residual(widths[i], activation, variant == "flux_2" and i == 0) for _ in range(blocks)]
    layers.append(conv3x3(widths[-1], pixels * arch.stem_factor**2))
    return [*layers, Shuffle(folds=False)] if variant == "f16" else layers


class Encoder(Block):
    def __init__(self, arch: TAESDArch | VariantArch) -> None:
        super().__init__()
        self.layers = LayerSequence(*_encoder_layers(arch))

    @entry_point
    def forward(self, x: FeatureMap) -> FeatureMap:
        return run(self.layers, to_unit_range(x))


class Decoder(Block):
    def __init__(self, arch: TAESDArch | VariantArch) -> None:
        super().__init__()
        self.layers = LayerSequence(*_decoder_layers(arch))

    @entry_point
    def forward(self, z: FeatureMap) -> FeatureMap:
        return from_unit_range(run(self.layers, limited(z)))


class TAESD(Autoencoder):
    arch: Any

    def __init__(self, arch: TAESDArch | VariantArch) -> None:
        super().__init__(arch)
        self.encoder, self.decoder = Encoder(arch), Decoder(arch)

    def _encode_chunk(self, x: FeatureMap, cache: Cache | None, **_: Any) -> tuple[FeatureMap, Cache | None]:
        return run(self.encoder, x), None

    def _decode_chunk(self, z: FeatureMap, cache: Cache | None, **_: Any) -> tuple[FeatureMap, Cache | None]:
        return run(self.decoder, z), None

    def _end_layers(self, direction: Direction) -> tuple[nn.Module | None, nn.Module | None]:
        half = self.encoder if direction == "encode" else self.decoder
        layers = [layer for layer in getattr(half, "layers", [None]) if not isinstance(layer, Shuffle)]
        return layers[0], layers[-1]
