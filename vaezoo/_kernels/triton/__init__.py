"""The `triton` backend: everything between two convolutions in as few passes over memory as it allows.

Each kernel's file holds the kernel, its operator, and the function that has the signature of the formula in `torch/`.
No kernel uses atomics, so results are deterministic, and none has a picture's size as a compile-time constant.
"""

import dataclasses

from ..interface import Kernel, no_workspace
from ..torch import TORCH
from . import (
    border,
    cells,
    convolution,
    finish,
    gate,
    group_moments,
    group_norm,
    pixel_norm,
    rotation,
    window_attention,
)
from .launching import runs_on
from .self_check import failure_on, note_failure

__all__ = ["TRITON", "failure_on", "note_failure", "runs_on"]

TRITON = dataclasses.replace(
    TORCH,
    name="triton",
    channels_last=True,
    fuses=True,
    convolution=convolution.choose,
    fill_border=border.fill_border,
    finish=Kernel(finish.finish, no_workspace),
    gate=Kernel(gate.gate, no_workspace),
    pixel_norm=Kernel(pixel_norm.pixel_norm, no_workspace),
    group_norm=Kernel(group_norm.group_norm, group_moments.moments_workspace),
    moments=Kernel(group_moments.moments, group_moments.moments_workspace),
    group_affine=Kernel(group_moments.group_affine, no_workspace),
    scale_shift=Kernel(group_norm.scale_shift, no_workspace),
    fold=Kernel(cells.fold, no_workspace),
    unfold=Kernel(cells.unfold, no_workspace),
    rotated_heads=Kernel(rotation.rotated_heads, no_workspace),
    window_attention=Kernel(window_attention.window_attention, no_workspace),
)
