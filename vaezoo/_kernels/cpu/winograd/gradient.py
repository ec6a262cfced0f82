"""The convolution of whole tensors, forward and backward, a strip at a time."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.grad import conv2d_weight, conv3d_weight

from ...convolution import ConvBand, ConvKernel, Pad
from ...tensors import empty_channels_last, is_traced, to_channels_last
from ...torch.padding import doubled, zero_padded
from ..native import library, operators
from ..native.structures import NormValues
from ..native.winograd import Layer
from .kernel import convolve_in_strips, strips, transformed
from .tiles import TILE, framed, into_tiles, matrices, runs


def _tiles(x: Tensor, pad: Pad, name: str, margin: int) -> Tensor:
    pixels = framed([x], pad, TILE, margin)
    table = into_tiles(pixels.shape, name, False, TILE + margin, TILE)
    return table(pixels.flatten(0, 2)).view(-1, (TILE + 2) ** 2, pixels.shape[3])


def _convolution(x: Tensor, weight: Tensor, bias: Tensor | None, pad: Any) -> Tensor:
    kernels = library.current()
    if kernels is None:
        return convolve_in_strips(x, transformed(weight, False), bias, pad, False)
    layer = Layer.of(weight.shape, False, kernels)
    return operators.convolved([x], operators.transformed(weight, False), bias, [], layer, pad, *NormValues())


def _weight_gradient(x: Tensor, grad: Tensor, weight: Tensor, pad: Any) -> Tensor:
    taps = weight.shape[2] if weight.ndim == 5 else 1
    transform = matrices(False).kernel.to(x.device)
    totals = x.new_zeros(taps, len(transform), *weight.shape[:2])
    for rows, strip, margins in strips(x, pad, max(weight.shape[:2])):
        for clip, clip_grad in zip(runs(strip, taps), runs(grad[..., rows, :], taps)):
            tiles = _tiles(clip, margins, "data", 2)
            grads = _tiles(clip_grad, (0, 0, 0, 0), "gradient", 0)
            for tap, total in enumerate(totals):
                first = tap * len(tiles) // len(clip)
                total.baddbmm_(grads.permute(1, 2, 0), tiles[first : first + len(grads)].transpose(0, 1))
    return (transform.T @ totals.flatten(2)).permute(2, 0, 1).reshape(weight.shape)


def _empty_result(x: Tensor, weight: Tensor, bias: Tensor | None, pad: Any) -> Tensor:
    frames = [x.shape[2] - (weight.shape[2] - 1 if weight.ndim == 5 else 0)] if x.ndim == 5 else []
    sides = x.shape[-2] + pad[2] + pad[3] - 2, x.shape[-1] + pad[0] + pad[1] - 2
    return empty_channels_last((x.shape[0], weight.shape[0], *frames, *sides), x.dtype, x.device)


# A compiler cannot trace the tables of the transforms, so it sees these two as operators.
_OPERATORS = torch.library.Library("vaezoo", "FRAGMENT")
_OPERATORS.define("winograd(Tensor x, Tensor weight, Tensor? bias, int[] pad) -> Tensor")
_OPERATORS.impl("winograd", _convolution, "CPU")
_OPERATORS.impl("winograd", _empty_result, "Meta")
_OPERATORS.define("winograd_weight_gradient(Tensor x, Tensor grad, Tensor weight, int[] pad) -> Tensor")
_OPERATORS.impl("winograd_weight_gradient", lambda *given: _weight_gradient(*given).contiguous(), "CPU")
_OPERATORS.impl("winograd_weight_gradient", lambda x, grad, weight, pad: weight.new_empty(weight.shape), "Meta")


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, pad: Pad) -> Tensor:
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight)
        ctx.pad = pad
        return (torch.ops.vaezoo.winograd if is_traced() else _convolution)(x, weight, bias, pad)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        x, weight = ctx.saved_tensors
        for_input = for_weight = for_bias = None
        with torch.autocast("cpu", enabled=False):
            if ctx.needs_input_grad[0]:
                left, right, top, bottom = (2 - n for n in ctx.pad)
                flipped = weight.flip(list(range(2, weight.ndim))).transpose(0, 1)
                history = weight.shape[2] - 1 if weight.ndim == 5 else 0
                spread = F.pad(to_channels_last(grad), (0, 0, 0, 0, history, history)) if history else grad
                convolve = torch.ops.vaezoo.winograd if is_traced() else _Convolution.apply
                for_input = convolve(spread, flipped, None, (left, right, top, bottom))
            if ctx.needs_input_grad[1] and torch.is_grad_enabled():  # A gradient of the gradient is wanted.
                rule: Any = conv2d_weight if x.ndim == 4 else conv3d_weight
                shape = weight.shape if weight.ndim == x.ndim else weight.unsqueeze(2).shape
                for_weight = rule(zero_padded(x, ctx.pad), shape, grad).reshape(weight.shape)
            elif ctx.needs_input_grad[1]:
                gradient = torch.ops.vaezoo.winograd_weight_gradient if is_traced() else _weight_gradient
                for_weight = gradient(x, grad, weight, ctx.pad)
            if ctx.needs_input_grad[2]:
                for_bias = grad.sum([0, *range(2, grad.ndim)])
        return for_input, for_weight, for_bias, None


class WinogradWithGradients(ConvKernel):
    def convolve(
        self, pieces: Sequence[Tensor], prepared: Tensor, bias: Tensor | None, pad: Pad, tables: Any
    ) -> Tensor:
        x = pieces[0]
        if self.spec.upsample:  # A side that is not padded has a halo, and of a doubled halo one line is needed.
            left, right, top, bottom = (1 - n for n in pad)
            x = doubled(x)[..., top : -bottom or None, left : -right or None]
        return _Convolution.apply(x, prepared, bias, pad)

    def convolve_workspace(self, band: ConvBand, read: int, written: int) -> float:
        return 4 * (self.weight_bytes + read + written)
