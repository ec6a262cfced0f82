"""Convolutions and ReLUs, with no norm and no attention. It is deterministic, and its latents are normalised ones."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from ..._arch import MAX_LAYERS, Arch, require, require_activation, require_each, require_widths, scaled
from ..._autoencoder import Autoencoder
from ..._cache import Cache
from ..._chunking import Direction
from ..._latents import Statistics
from ..._ops import Block, FeatureMap, Layers, activate, activation_layer, checkpointed, conv, entry_point, mapped, run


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


def conv3x3(inputs: int, outputs: int, stride: int = 1, bias: bool = True) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, 3, stride, 1, bias=bias)


def branch(inputs: int, width: int, activation: str) -> Layers:
    first, second = activation_layer(activation), activation_layer(activation)
    return Layers(conv3x3(inputs, width), first, conv3x3(width, width), second, conv3x3(width, width))


def to_unit_range(x: FeatureMap) -> FeatureMap:
    """The author's networks take and give pixels in [0, 1]."""
    return mapped(lambda band: torch.add(0.5, band, alpha=0.5), x, copies=1)  # type: ignore[call-overload]


def from_unit_range(y: FeatureMap) -> FeatureMap:
    return mapped(lambda band: torch.add(-1.0, band, alpha=2), y, copies=1)  # type: ignore[call-overload]


def limited(z: FeatureMap) -> FeatureMap:
    """Latents brought smoothly within ±3."""
    return mapped(lambda band: (band / 3).tanh() * 3, z, copies=1)


class Residual(Block):
    def __init__(self, width: int, activation: str) -> None:
        super().__init__()
        self.conv, self.skip, self.fuse = branch(width, width, activation), nn.Identity(), nn.ReLU()

    @checkpointed
    def forward(self, x: FeatureMap) -> FeatureMap:
        return activate(self.fuse, conv(self.skip, x) + run(self.conv, x))


class Encoder(Block):
    def __init__(self, arch: TAESDArch) -> None:
        super().__init__()
        width, layers = arch.encoder_block_out_channels[0], list[nn.Module]()
        for i, blocks in enumerate(arch.num_encoder_blocks):
            layers.append(conv3x3(width, width, 2, bias=False) if i else conv3x3(arch.in_channels, width))
            layers += [Residual(width, arch.act_fn) for _ in range(blocks)]
        self.layers = Layers(*layers, conv3x3(width, arch.latent_channels))

    @entry_point
    def forward(self, x: FeatureMap) -> FeatureMap:
        return run(self.layers, to_unit_range(x))


class Decoder(Block):
    def __init__(self, arch: TAESDArch) -> None:
        super().__init__()
        width = arch.decoder_block_out_channels[0]
        layers = [conv3x3(arch.latent_channels, width), activation_layer(arch.act_fn)]
        for i, blocks in enumerate(arch.num_decoder_blocks):
            layers += (
                [nn.Upsample(scale_factor=2, mode=arch.upsample_fn), conv3x3(width, width, bias=False)] if i else []
            )
            layers += [Residual(width, arch.act_fn) for _ in range(blocks)]
        self.layers = Layers(*layers, conv3x3(width, arch.out_channels))

    @entry_point
    def forward(self, x: FeatureMap) -> FeatureMap:
        return from_unit_range(run(self.layers, limited(x)))


class TAESD(Autoencoder):
    arch: TAESDArch

    def __init__(self, arch: TAESDArch) -> None:
        super().__init__(arch)
        self.encoder, self.decoder = Encoder(arch), Decoder(arch)

    def _encode_chunk(self, x: FeatureMap, cache: Cache | None, **_: Any) -> tuple[FeatureMap, Cache | None]:
        return run(self.encoder, x), None

    def _decode_chunk(self, z: FeatureMap, cache: Cache | None, **_: Any) -> tuple[FeatureMap, Cache | None]:
        return run(self.decoder, z), None

    def _end_layers(self, direction: Direction) -> tuple[nn.Module | None, nn.Module | None]:
        half = self.encoder if direction == "encode" else self.decoder
        layers = list(getattr(half, "layers", [None]))
        return layers[0], layers[-1]
