"""Chooses the CPU's kernel for a convolution."""

import math

import torch

from ..convolution import ConvKernel, ConvSpec
from ..torch.convolution import DirectConv
from . import processor
from .matmul import MatmulConv
from .native import library
from .native.convolution import NativeWinograd
from .onednn import ChannelsLastConv, PackedConv
from .pages import reuse_band_memory
from .upsampler import PhaseUpsampler
from .winograd import WinogradBands, WinogradStrips, WinogradWithGradients

NATIVE_MIN_CHANNELS = 32
"""Of the inputs or of the outputs, for Winograd's convolution in C."""
NATIVE_MIN_PIXELS, NATIVE_PACKED_MIN_PIXELS = 512, 64
"""Of the output. Below these, making or reading four times the weights costs more than it saves."""
NATIVE_HALF_MIN_PIXELS = 1024
"""The same where oneDNN has instructions for half precision, and so reads an eighth of the bytes."""
WINOGRAD_MIN_CHANNELS = 64
WINOGRAD_MIN_PIXELS = 1024
"""Of the output, with gradients or without C. Below this, transforming the weights costs more than it saves."""
WIDE_CHANNELS, WIDE_MIN_PIXELS = 256, 256
"""Wide layers gain on smaller maps if their weights are packed, or have to be transformed anyway, as an upsampler's."""


def choose(spec: ConvSpec) -> ConvKernel:
    reuse_band_memory()
    dtype = processor.working_dtype(spec.dtype)
    kernel = _winograd(spec, dtype)
    if kernel is not None and (spec.prepacked or kernel.prepared_bytes() <= spec.weight_limit):
        return kernel
    if _suits_matmul(spec, dtype):
        return MatmulConv(spec, dtype)
    return PhaseUpsampler(spec, dtype, _onednn) if spec.upsample and not spec.needs_grad else _onednn(spec, dtype)


def choose_for_compiler(spec: ConvSpec) -> ConvKernel:
    if processor.IS_X86 and _suits_winograd(spec, spec.dtype):
        return WinogradWithGradients(spec)
    return DirectConv(spec, channels_last=True)


def _winograd(spec: ConvSpec, dtype: torch.dtype) -> ConvKernel | None:
    """In C if that compiles, and otherwise in torch's operators. None where a direct convolution is faster."""
    if not spec.needs_grad and _suits_native(spec) and (kernels := library.current()):
        return NativeWinograd(spec, kernels)
    if not _suits_winograd(spec, dtype):
        return None
    if spec.needs_grad and (processor.this_processor().winograd or library.current()):
        return WinogradWithGradients(spec, dtype)
    if not processor.this_processor().winograd:
        return None
    return WinogradBands(spec, dtype) if spec.banded else WinogradStrips(spec, dtype)


def _is_plain_3x3(spec: ConvSpec) -> bool:
    return spec.weight_shape[-2:] == (3, 3) and spec.groups == 1 and max(spec.stride) == 1


def _output_pixels(spec: ConvSpec) -> int:
    return math.prod(spec.output_shape) // spec.output_shape[1]


def _suits_native(spec: ConvSpec) -> bool:
    if spec.dtype == torch.float64 or spec.dtype in processor.this_processor().outruns_winograd:
        return False
    least_pixels = NATIVE_PACKED_MIN_PIXELS if spec.prepacked else NATIVE_MIN_PIXELS
    if spec.dtype in processor.this_processor().native:
        least_pixels = NATIVE_HALF_MIN_PIXELS
    is_wide = max(spec.weight_shape[:2]) >= NATIVE_MIN_CHANNELS
    return _is_plain_3x3(spec) and is_wide and _output_pixels(spec) >= least_pixels


def _onednn(spec: ConvSpec, dtype: torch.dtype) -> ConvKernel:
    return PackedConv(spec, dtype) if PackedConv.suits(spec, dtype) else ChannelsLastConv(spec, dtype)


def _suits_winograd(spec: ConvSpec, dtype: torch.dtype) -> bool:
    channels = min(spec.weight_shape[:2])
    if not _is_plain_3x3(spec) or dtype != torch.float32 or channels < WINOGRAD_MIN_CHANNELS:
        return False
    wide = channels >= WIDE_CHANNELS and (spec.prepacked or (spec.upsample and not spec.needs_grad))
    return _output_pixels(spec) >= (WIDE_MIN_PIXELS if wide else WINOGRAD_MIN_PIXELS)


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
