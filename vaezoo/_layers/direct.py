"""Convolution by torch's own kernels, with as little arithmetic as they allow."""

import torch
import torch.nn.functional as F
from torch import Tensor

from .._rows.graph import join, laid_out
from .leaves import autocasts, is_eager
from .processor import EMULATED

Pad = tuple[int, int, int, int]
"""Zeros to add on the left, right, top and bottom."""


def to_frames(x: Tensor) -> Tensor:
    """(b, c, t, h, w) as (b·t, c, h, w). Images pass."""
    return x if x.ndim == 4 else x.transpose(1, 2).flatten(0, 1)


def from_frames(y: Tensor, like: Tensor) -> Tensor:
    """Undo `to_frames` for a result computed from the clips `like`."""
    return y if like.ndim == 4 else y.unflatten(0, (like.shape[0], -1)).transpose(1, 2)


def doubled(x: Tensor) -> Tensor:
    """Every pixel repeated 2×2."""
    return from_frames(F.interpolate(to_frames(x), scale_factor=2.0, mode="nearest"), x)


def padded(x: Tensor, pad: Pad) -> Tensor:
    # Frame by frame: constant padding of a 5-D tensor corrupts values on Apple GPUs.
    return from_frames(F.pad(to_frames(x), pad), x) if any(pad) else x


def working_dtype(dtype: torch.dtype, device: torch.device) -> torch.dtype:
    """float32 on a processor without instructions for `dtype`, where torch's emulation is many times slower."""
    emulated = device.type == "cpu" and not torch.compiler.is_compiling() and not autocasts(device)
    return torch.float32 if emulated and dtype in EMULATED else dtype


def distrusts_conv3d(device: torch.device, dtype: torch.dtype, cudnn: int) -> bool:
    """cuDNN 9.8 to 9.14 has wrong or disabled half-precision 3-D kernels, and Apple's are slow."""
    return device.type == "mps" or (device.type == "cuda" and dtype.itemsize == 2 and 90800 <= cudnn < 91500)


def avoids_conv3d(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether video goes through 2-D kernels."""
    if device.type == "cpu":
        # On thin bands torch's 3-D kernel unfolds its input 27-fold. Training keeps it, as it saves less for backward.
        return not torch.is_grad_enabled()
    cudnn = (torch.backends.cudnn.version() or 0) if device.type == "cuda" else 0
    return distrusts_conv3d(device, torch.get_autocast_dtype(device.type) if autocasts(device) else dtype, cudnn)


def merge_upsampling(weight: Tensor) -> Tensor:
    """The 4×4 transposed kernel that equals repeating pixels 2×2 and then the 3×3 `weight`, at 4/9 of the work."""
    wide = F.pad(weight.to(torch.promote_types(weight.dtype, torch.float32)).flip(2, 3), (1, 1, 1, 1))
    wide = wide[:, :, 1:] + wide[:, :, :-1]
    return (wide[..., 1:] + wide[..., :-1]).transpose(0, 1).to(weight.dtype)


class Direct:
    """A convolution with prepared weights. Time is never padded; a 4-D weight acts on each frame."""

    def __init__(
        self, weight: Tensor, bias: Tensor | None, stride: tuple[int, ...], groups: int, upsample: bool
    ) -> None:
        self.bias, self.stride, self.groups, self.upsample, self.taps = bias, stride, groups, upsample, 1
        if upsample:
            weight = merge_upsampling(weight)
        elif weight.ndim == 5 and is_eager(weight) and avoids_conv3d(weight.device, weight.dtype):
            self.taps = weight.shape[2]
            weight = weight.permute(0, 3, 4, 2, 1).flatten(3).movedim(-1, 1)
        self.weight = laid_out(weight)

    def __call__(self, x: Tensor, pad: Pad) -> Tensor:
        left, right, top, bottom = pad
        across, down = min(left, right), min(top, bottom)
        x = padded(x, (left - across, right - across, top - down, bottom - down))
        if self.weight.ndim == 5:
            return F.conv3d(x, self.weight, self.bias, self.stride, (0, down, across))
        if self.taps > 1:  # The frames under the kernel become channels.
            last = x.shape[2] - self.taps + 1
            x = join([x[:, :, k : k + last : self.stride[0]] for k in range(self.taps)], 1)
        frames = to_frames(laid_out(x))
        if self.upsample:
            y = F.conv_transpose2d(frames, self.weight, self.bias, 2, (3 - 2 * down, 3 - 2 * across))
        else:
            y = F.conv2d(frames, self.weight, self.bias, self.stride[-2:], (down, across), groups=self.groups)
        return from_frames(y, x)
