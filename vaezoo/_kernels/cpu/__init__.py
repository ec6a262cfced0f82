"""The `cpu` backend: bands that stay in the processor's cache, and Winograd's convolution."""

import dataclasses

from ..interface import Kernel
from ..torch import TORCH
from . import convolution, matmul, norms

CPU = dataclasses.replace(
    TORCH,
    name="cpu",
    channels_last=True,
    band_bytes=8 << 20,  # With its scratch such a band stays in the cache, and is small enough for malloc to reuse.
    convolution=convolution.choose,
    linear=Kernel(matmul.linear, matmul.linear_workspace),
    pixel_norm=Kernel(norms.pixel_norm, TORCH.pixel_norm.workspace),
    group_norm=Kernel(norms.group_norm, lambda dtype, **_: 2),  # The centred input, beside the formula's own copy.
)
