"""Chooses the CPU's kernel for a convolution."""

import math

import torch

from ..convolution import ConvKernel, ConvSpec
from ..torch.convolution import DirectConv
from . import processor
from .matmul import MatmulConv
from .onednn import ChannelsLastConv, PackedConv
from .pages import reuse_band_memory
from .upsampler import PhaseUpsampler
from .winograd import WinogradBands, WinogradStrips, WinogradWithGradients

WINOGRAD_MIN_CHANNELS = 64
WINOGRAD_MIN_PIXELS = 1024
"""Of the output. Below this, transforming the weights costs more than it saves."""
WIDE_CHANNELS, WIDE_MIN_PIXELS = 256, 256
"""Wide layers gain on smaller maps if their weights are packed, or have to be transformed anyway, as an upsampler's."""


def choose(spec: ConvSpec) -> ConvKernel:
    reuse_band_memory()
    dtype = processor.working_dtype(spec.dtype)
    if processor.this_processor().winograd and _suits_winograd(spec, dtype):
        kind = WinogradWithGradients if spec.needs_grad else WinogradBands if spec.banded else WinogradStrips
        kernel = kind(spec, dtype)
        if spec.prepacked or kernel.prepared_bytes() <= spec.weight_limit:
            return kernel
    if _suits_matmul(spec, dtype):
        return MatmulConv(spec, dtype)
    return PhaseUpsampler(spec, dtype, _onednn) if spec.upsample and not spec.needs_grad else _onednn(spec, dtype)


def choose_for_compiler(spec: ConvSpec) -> ConvKernel:
    if processor.IS_X86 and _suits_winograd(spec, spec.dtype):
        return WinogradWithGradients(spec)
    return DirectConv(spec, channels_last=True)


def _onednn(spec: ConvSpec, dtype: torch.dtype) -> ConvKernel:
    return PackedConv(spec, dtype) if PackedConv.suits(spec, dtype) else ChannelsLastConv(spec, dtype)


def _suits_winograd(spec: ConvSpec, dtype: torch.dtype) -> bool:
    plain_3x3 = spec.weight_shape[-2:] == (3, 3) and spec.groups == 1 and max(spec.stride) == 1
    channels = min(spec.weight_shape[:2])
    if not plain_3x3 or dtype != torch.float32 or channels < WINOGRAD_MIN_CHANNELS:
        return False
    wide = channels >= WIDE_CHANNELS and (spec.prepacked or (spec.upsample and not spec.needs_grad))
    return math.prod(spec.output_shape) // spec.output_shape[1] >= (WIDE_MIN_PIXELS if wide else WINOGRAD_MIN_PIXELS)


def _suits_matmul(spec: ConvSpec, dtype: torch.dtype) -> bool:
    """True if nothing has to be unfolded, or if oneDNN's copy of the weights would be much of the work."""
    # Without gradients, and in half precision, the products do not go through MKL.
    slow_products = processor.this_processor().slow_products and spec.needs_grad and dtype.itemsize >= 4
    pointwise = math.prod(spec.weight_shape[2:]) == 1
    if spec.groups > 1 or (spec.prepacked and PackedConv.suits(spec, dtype)):
        return False
    # On one thread, torch runs a pointwise convolution as a matrix product anyway.
    if pointwise and (not slow_products or torch.get_num_threads() == 1):
        return True
    maps = math.prod(spec.input_shape) + math.prod(spec.output_shape)
    return math.prod(spec.weight_shape) > (32 if slow_products else 6) * maps
