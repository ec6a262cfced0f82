"""Wan's blocks, with the 2-D kernels that one frame needs. `time_conv` is in every file, and is never used."""

from dataclasses import dataclass

from torch import nn

from ..._chunking import Timing
from ..wan.model import WanArch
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
