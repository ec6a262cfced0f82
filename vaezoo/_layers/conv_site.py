"""One use of a convolution layer: its geometry, and the fastest route that gives its result on a tensor."""

import math
from typing import Literal, NamedTuple

import torch
from torch import Tensor, nn

from .._latents import widen
from . import winograd
from .direct import Direct, Pad, doubled, from_frames, padded, to_frames, working_dtype
from .leaves import autocasts, input_dtype, is_eager, is_plain_conv
from .processor import SLOW_PRODUCTS
from .products import AsStored

History = Literal["zeros", "copies"]
"""What a causal convolution sees before a clip: zeros, or copies of the first frame."""


class Site(NamedTuple):
    layer: nn.Module
    base: nn.Conv2d | nn.Conv3d
    pad: Pad
    upsample: bool
    lone_frame: History | None

    @property
    def weight_shape(self) -> tuple[int, ...]:
        """After folding: without a time axis unless the kernel really spans frames."""
        base = self.base
        spans = len(base.kernel_size) == 3 and base.kernel_size[0] > 1 and self.lone_frame is None
        return (base.out_channels, base.in_channels // base.groups, *base.kernel_size[0 if spans else -2 :])

    def weights(self, dtype: torch.dtype, device: torch.device) -> tuple[Tensor, Tensor | None]:
        """Read on every call, so that they are never stale."""
        weight, bias = self.base.weight, self.base.bias
        if weight.ndim > len(self.weight_shape):
            weight = widen(weight).sum(2) if self.lone_frame == "copies" else weight[:, :, -1]
        return weight.to(device, dtype), None if bias is None else bias.to(device, dtype)

    def output_shape(self, shape: tuple[int, ...], pad: Pad) -> tuple[int, ...]:
        kernel, stride = self.weight_shape[2:], self.base.stride
        extents = (shape[-2] + pad[2] + pad[3], shape[-1] + pad[0] + pad[1])
        sides = tuple(((n - kernel[-1]) // stride[-1] + 1) * (2 if self.upsample else 1) for n in extents)
        frames = ((shape[2] - kernel[0]) // stride[0] + 1,) if len(kernel) == 3 else shape[2:-2]
        return (shape[0], self.base.out_channels, *frames, *sides)

    def suits_winograd(self, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> bool:
        simple = self.base.groups == 1 and max(self.base.stride) == 1 and not autocasts(device)
        return simple and winograd.suits(self.weight_shape, dtype, device, math.prod(shape) // shape[1])

    def suits_product(self, given: tuple[int, ...], device: torch.device) -> bool:
        """Whether `AsStored` is faster: nothing is unfolded, or rearranging the weights would be much of the work."""
        if device.type != "cpu" or self.base.groups > 1:
            return False
        if math.prod(self.weight_shape[2:]) == 1 and not SLOW_PRODUCTS:
            return True
        maps = math.prod(given) + math.prod(self.output_shape(given, self.pad))
        return math.prod(self.weight_shape) > (32 if SLOW_PRODUCTS else 2) * maps

    def apply(self, x: Tensor, pad: Pad) -> Tensor:
        x = x.to(input_dtype(self.layer, x.dtype, x.device))
        if not is_plain_conv(self.layer):
            return self.call(x, pad)
        if autocasts(x.device):
            stored = self.base.weight.dtype
            return self.kernel(Direct, stored if stored.itemsize > 1 else x.dtype, x.device)(x, pad)
        working, eager = working_dtype(x.dtype, x.device), is_eager(x)
        whole_map = pad == self.pad or not self.upsample
        if eager and whole_map and self.suits_winograd(self.output_shape(x.shape, pad), working, x.device):
            y = winograd.convolve(x.to(working), *self.weights(working, x.device), pad, self.upsample)
        else:
            kind = AsStored if eager and self.suits_product(x.shape, x.device) else Direct
            y = self.kernel(kind, working, x.device)(x.to(working), pad)
        return y.to(x.dtype)

    def kernel(self, kind: type[Direct | AsStored], dtype: torch.dtype, device: torch.device) -> Direct | AsStored:
        if kind is AsStored:
            return AsStored(*self.weights(dtype, device), self.base.stride, self.upsample)
        return Direct(*self.weights(dtype, device), self.base.stride, self.base.groups, self.upsample)

    def call(self, x: Tensor, pad: Pad) -> Tensor:
        """Call the layer itself. It adds its own padding everywhere, so what that spoils is cropped."""
        own, stride = self.base.padding[-1], self.base.stride[-1]
        assert isinstance(own, int)
        height, width = self.output_shape(x.shape, pad)[-2:]
        if self.upsample:  # Of a doubled halo, only the nearer line is needed.
            left, right, top, bottom = (2 * n - 1 for n in pad)
            x, pad = doubled(x), (left, right, top, bottom)
        left, top = (n - own if n >= own else (n - own) % stride for n in pad[::2])
        x = padded(x, (left, max(pad[1] - own, 0), top, max(pad[3] - own, 0)))
        y = self.layer(x) if len(self.base.kernel_size) == 3 else from_frames(self.layer(to_frames(x)), x)
        if pad == self.pad:
            return y
        column, row = (own + left - pad[0]) // stride, (own + top - pad[2]) // stride
        return y[..., row : row + height, column : column + width].clone()
