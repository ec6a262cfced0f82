"""Chooses the CPU's kernel for a convolution."""

import math

import torch

from ..convolution import ConvKernel, ConvSpec
from . import processor
from .matmul import MatmulConv
from .onednn import ChannelsLastConv, PackedConv
from .pages import reuse_band_memory
from .upsampler import PhaseUpsampler
from .winograd import WinogradBands, WinogradStrips, WinogradWithGradients

WINOGRAD_MIN_CHANNELS = 64
WINOGRAD_MIN_PIXELS = 1024
"""Below this, transforming the weights costs more than it saves."""


def choose(spec: ConvSpec) -> ConvKernel:
    reuse_band_memory()
    dtype = processor.working_dtype(spec.dtype)
    if _suits_winograd(spec, dtype):
        kind = WinogradWithGradients if spec.needs_grad else WinogradBands if spec.banded else WinogradStrips
        kernel = kind(spec, dtype)
        if spec.prepacked or kernel.prepared_bytes() <= spec.weight_limit:
            return kernel
    if _suits_matmul(spec) and not PackedConv.suits(spec, dtype):
        return MatmulConv(spec, dtype)
    return PhaseUpsampler(spec, dtype, _onednn) if spec.upsample and not spec.needs_grad else _onednn(spec, dtype)


def _onednn(spec: ConvSpec, dtype: torch.dtype) -> ConvKernel:
    return PackedConv(spec, dtype) if PackedConv.suits(spec, dtype) else ChannelsLastConv(spec, dtype)


def _suits_winograd(spec: ConvSpec, dtype: torch.dtype) -> bool:
    plain_3x3 = spec.weight_shape[-2:] == (3, 3) and spec.groups == 1 and max(spec.stride) == 1
    if not (plain_3x3 and dtype == torch.float32 and processor.this_processor().winograd):
        return False
    pixels = math.prod(spec.output_shape) // spec.output_shape[1]
    return min(spec.weight_shape[:2]) >= WINOGRAD_MIN_CHANNELS and pixels >= WINOGRAD_MIN_PIXELS


def _suits_matmul(spec: ConvSpec) -> bool:
    """True if nothing has to be unfolded, or if oneDNN's copy of the weights would be much of the work."""
    slow_products = processor.this_processor().slow_products
    if spec.groups > 1:
        return False
    # On one thread, torch runs a pointwise convolution as a matrix product anyway.
    if math.prod(spec.weight_shape[2:]) == 1 and (not slow_products or torch.get_num_threads() == 1):
        return True
    maps = math.prod(spec.input_shape) + math.prod(spec.output_shape)
    return math.prod(spec.weight_shape) > (32 if slow_products else 2) * maps
