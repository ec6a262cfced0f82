"""The convolution of whole tensors, forward and backward, a strip at a time."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.grad import conv2d_weight, conv3d_weight

from ..._rows.graph import laid_out
from ..direct import Pad, doubled, padded
from .kernel import Tables, Winograd
from .tiles import TILE, framed, into_tiles, matrices, runs

_STRIP_BYTES = 8 << 20


def _strips(x: Tensor, pad: Pad, channels: int) -> Iterator[tuple[slice, Tensor, Pad]]:
    """Cut a convolution into strips that stay in the processor's cache: output rows, their input and its padding."""
    left, right, top, bottom = pad
    height = x.shape[-2] + top + bottom - 2
    row_bytes = 4 * channels * x.numel() // (x.shape[1] * x.shape[-2])
    step = max(1, _STRIP_BYTES // (row_bytes * TILE)) * TILE
    for start in range(0, height, step):
        stop = min(start + step, height)
        low, high = start - top, stop + 2 - top
        margins = (left, right, max(-low, 0), max(high - x.shape[-2], 0))
        yield slice(start, stop), x[..., max(low, 0) : high, :], margins


def _in_strips(x: Tensor, weight: Tensor, bias: Tensor | None, pad: Pad) -> Tensor:
    kernel = Winograd(weight, bias, upsample=False)
    frames = [x.shape[2] - len(kernel.weights) + 1] if x.ndim == 5 else []
    size = (*frames, x.shape[-2] + sum(pad[2:]) - 2, x.shape[-1] + sum(pad[:2]) - 2)
    layout = torch.channels_last if x.ndim == 4 else torch.channels_last_3d
    y = torch.empty(len(x), len(weight), *size, dtype=x.dtype, device=x.device, memory_format=layout)
    tables: Tables = {}
    for rows, strip, margins in _strips(x, pad, max(weight.shape[:2])):
        y[..., rows, :] = kernel([strip], margins, tables)
    return y


def _transformed(x: Tensor, pad: Pad, name: str, margin: int) -> Tensor:
    pixels = framed([x], pad, TILE, margin)
    table = into_tiles(pixels.shape, name, False, TILE + margin, TILE)
    return table(pixels.flatten(0, 2)).view(-1, (TILE + 2) ** 2, pixels.shape[3])


def _weight_gradient(x: Tensor, grad: Tensor, weight: Tensor, pad: Pad) -> Tensor:
    taps = weight.shape[2] if weight.ndim == 5 else 1
    transform = matrices(False).kernel
    totals = x.new_zeros(taps, len(transform), *weight.shape[:2])
    for rows, strip, margins in _strips(x, pad, max(weight.shape[:2])):
        for clip, clip_grad in zip(runs(strip, taps), runs(grad[..., rows, :], taps)):
            tiles = _transformed(clip, margins, "data", 2)
            grads = _transformed(clip_grad, (0, 0, 0, 0), "gradient", 0)
            for tap, total in enumerate(totals):
                first = tap * len(tiles) // len(clip)
                total.baddbmm_(grads.permute(1, 2, 0), tiles[first : first + len(grads)].transpose(0, 1))
    return (totals.flatten(2).mT @ transform).transpose(0, 1).reshape(weight.shape)


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, pad: Pad) -> Tensor:
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight)
        ctx.pad = pad
        return _in_strips(x, weight, bias, pad)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        x, weight = ctx.saved_tensors
        for_input = for_weight = for_bias = None
        with torch.autocast("cpu", enabled=False):
            if ctx.needs_input_grad[0]:
                left, right, top, bottom = (2 - n for n in ctx.pad)
                flipped = weight.flip(list(range(2, weight.ndim))).transpose(0, 1)
                history = weight.shape[2] - 1 if weight.ndim == 5 else 0
                spread = F.pad(laid_out(grad), (0, 0, 0, 0, history, history)) if history else grad
                for_input = convolve(spread, flipped, None, (left, right, top, bottom), upsample=False)
            if ctx.needs_input_grad[1] and torch.is_grad_enabled():  # A gradient of the gradient is wanted.
                rule: Any = conv2d_weight if x.ndim == 4 else conv3d_weight
                shape = weight.shape if weight.ndim == x.ndim else weight.unsqueeze(2).shape
                for_weight = rule(padded(x, ctx.pad), shape, grad).reshape(weight.shape)
            elif ctx.needs_input_grad[1]:
                for_weight = _weight_gradient(x, grad, weight, ctx.pad)
            if ctx.needs_input_grad[2]:
                for_bias = grad.sum([0, *range(2, grad.ndim)])
        return for_input, for_weight, for_bias, None


def convolve(x: Tensor, weight: Tensor, bias: Tensor | None, pad: Pad, upsample: bool) -> Tensor:
    """The convolution of a whole tensor, with gradients."""
    return _Convolution.apply(doubled(x) if upsample else x, weight, bias, pad)
