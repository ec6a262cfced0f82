"""The `torch` backend: each kernel as its plain formula, on any device and in any dtype."""

import dataclasses
import functools

from ..interface import Backend, Kernel, no_workspace
from . import attention, cells, convolution, elementwise, norms, padding, rotation, window_attention

TORCH = Backend(
    name="torch",
    channels_last=False,  # Off the CPU, torch's group norm copies a channels-last input, and that costs more.
    fuses=False,
    band_bytes=None,
    convolution=convolution.DirectConv,
    fill_border=padding.fill_border,
    linear=Kernel(convolution.linear, convolution.linear_workspace),
    finish=Kernel(elementwise.finish, elementwise.finish_workspace),
    gate=Kernel(elementwise.gate, elementwise.gate_workspace),
    pixel_norm=Kernel(norms.pixel_norm, norms.pixel_norm_workspace),
    group_norm=Kernel(norms.group_norm, norms.group_norm_workspace),
    moments=Kernel(norms.moments, norms.moments_workspace),
    group_affine=Kernel(norms.group_affine, no_workspace),
    scale_shift=Kernel(norms.scale_shift, norms.scale_shift_workspace),
    fold=Kernel(cells.fold, cells.fold_workspace),
    unfold=Kernel(cells.unfold, cells.unfold_workspace),
    attention=Kernel(attention.attention, attention.attention_workspace),
    rotated_heads=Kernel(rotation.rotated_heads, rotation.rotated_heads_workspace),
    window_attention=Kernel(window_attention.window_attention, window_attention.window_attention_workspace),
)

FOR_COMPILERS = dataclasses.replace(
    TORCH, channels_last=True, convolution=functools.partial(convolution.DirectConv, channels_last=True)
)
"""The same formulas, channels-last. `torch.compile` fuses them by itself."""
