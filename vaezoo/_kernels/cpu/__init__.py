"""The `cpu` backend: bands that stay in the processor's cache, and Winograd's convolution."""

import dataclasses

from ..interface import Kernel
from ..torch import FOR_COMPILERS, TORCH
from . import convolution, matmul, norms

CPU = dataclasses.replace(
    TORCH,
    name="cpu",
    channels_last=True,
    band_bytes=8 << 20,  # With its scratch such a band stays in the cache, and is small enough for malloc to reuse.
    convolution=convolution.choose,
    linear=Kernel(matmul.linear, matmul.linear_workspace),
    pixel_norm=Kernel(norms.pixel_norm, norms.pixel_norm_workspace, fusable_as="pixel_norm"),
    finish=dataclasses.replace(TORCH.finish, fusable_as="finish"),
    moments=Kernel(norms.moments, norms.moments_workspace),
    scale_shift=Kernel(norms.scale_shift, norms.scale_shift_workspace, fusable_as="scale_shift"),
    group_norm=Kernel(norms.group_norm, lambda dtype, **_: 2),  # The centred input, beside the formula's own copy.
)

CPU_FOR_COMPILERS = dataclasses.replace(FOR_COMPILERS, convolution=convolution.choose_for_compiler)
"""What `torch.compile` sees on a CPU: the plain formulas, around Winograd's convolution as one operator."""
