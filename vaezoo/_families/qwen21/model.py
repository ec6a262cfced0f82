"""Wan's blocks, with the 2-D kernels that one frame needs. `time_conv` is in every file, and is never used."""

from dataclasses import dataclass, field

from torch import nn

from ..._chunking import Timing
from ..wan.model import QwenImageArch, WanArch
from .records import MEAN, STD


@dataclass(frozen=True)
class QwenImage21Arch(WanArch):
    family = "qwen21"
    config_class = "AutoencoderKLQwenImage21"
    takes_clips = False

    decoder_base_dim: int | None = 144
    z_dim: int = 64
    dim_mult: tuple[int, ...] = (1, 2, 4, 8, 8)
    temperal_downsample: tuple[bool, ...] = (False, True, True, True)
    latents_mean: tuple[float, ...] | None = MEAN
    latents_std: tuple[float, ...] | None = STD
    is_residual: bool = True
    in_channels: int = 4
    out_channels: int = 4
    scale_factor_temporal: int | None = 8
    scale_factor_spatial: int | None = 16

    @property
    def timing(self) -> Timing:
        return Timing()

    def convolution(self, inputs: int, outputs: int, frames: int, side: int, time_stride: int = 1) -> nn.Module:
        return nn.Conv2d(inputs, outputs, side, padding=side // 2)


@dataclass(frozen=True)
class Qwen2DArch(QwenImageArch):
    """Qwen-Image's network on one frame, without any layer that acts in time."""

    family = "qwen21"
    config_class = "Qwen2DVAE"
    takes_clips = False
    norm_axes = 2
    timing = QwenImage21Arch.timing
    convolution = QwenImage21Arch.convolution  # type: ignore[assignment]

    image_channels: int = 3
    input_channels: int = field(default=3, init=False)
    temperal_downsample: tuple[bool, ...] = field(default=(), init=False)

    def check(self) -> None:
        object.__setattr__(self, "input_channels", self.image_channels)
        object.__setattr__(self, "temperal_downsample", (False,) * (len(self.dim_mult) - 1))
        super().check()
