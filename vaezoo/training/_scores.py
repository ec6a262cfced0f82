"""PSNR and SSIM."""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from .._errors import ShapeError
from .._kernels.tensors import at_least_fp32, without_autocast
from .._shapes import check_tensor
from ..data._media import to_bytes

MAX_PSNR = 100.0
"""For identical pictures, since JSON has no infinity."""


def psnr(a: Tensor, b: Tensor) -> Tensor:
    """The peak signal-to-noise ratio of each sample in dB, at most 100.

    Both are pictures (B, C, H, W) or clips (B, C, T, H, W), in [-1, 1]. The result has the shape (B,).
    """
    check_pair(a, b)
    error = (at_least_fp32(a) - at_least_fp32(b)).square().flatten(1).mean(1) / 4
    return -10 * error.clamp_min(10 ** (-MAX_PSNR / 10)).log10()


def ssim(a: Tensor, b: Tensor) -> Tensor:
    """The structural similarity of each sample, as the mean over its channels and frames. Shapes are as for `psnr`.

    It is that of Wang et al. 2004, with a Gaussian window of 11 pixels and deviation 1.5, or as much of it as fits.
    """
    check_pair(a, b)
    x, y = ((at_least_fp32(t).flatten(0, -3) + 1) / 2 for t in (a, b))
    radius = min(5, (min(x.shape[1:]) - 1) // 2)
    maps = torch.stack([x, y, x * x, y * y, x * y], 1)
    window = torch.exp(-torch.arange(-radius, radius + 1).to(maps).square() / (2 * 1.5**2))
    window = (window / window.sum()).expand(5, 1, 1, -1)
    with without_autocast(a.device):
        mx, my, xx, yy, xy = F.conv2d(F.conv2d(maps, window, groups=5), window.mT, groups=5).unbind(1)
    luminance = (2 * mx * my + 0.01**2) / (mx * mx + my * my + 0.01**2)
    structure = (2 * (xy - mx * my) + 0.03**2) / (xx - mx * mx + yy - my * my + 0.03**2)
    return (luminance * structure).reshape(len(a), -1).mean(1)


def check_pair(a: Tensor, b: Tensor) -> None:
    for x in (a, b):
        check_tensor(x, "pixels")
    if a.shape != b.shape or a.ndim not in (4, 5):
        raise ShapeError(
            "Expected two batches of one shape, (B, C, H, W) or (B, C, T, H, W), "
            f"not {tuple(a.shape)} and {tuple(b.shape)}."
        )


@dataclass
class Quality:
    """The scores of 8-bit pixels, over all frames that were added so far."""

    squared_error: float = 0.0
    similarity: float = 0.0
    planes: int = 0

    def add(self, original: Tensor, result: Tensor) -> None:
        for planes in zip(*(to_bytes(x).flatten(0, -3) for x in (original, result))):
            a, b = (plane[None, None] / 127.5 - 1 for plane in planes)
            self.squared_error += float((a - b).square().mean()) / 4
            self.similarity += float(ssim(a, b))
            self.planes += 1

    @property
    def psnr(self) -> float:
        return min(MAX_PSNR, -10 * math.log10(self.squared_error / self.planes or 1e-30))

    @property
    def ssim(self) -> float:
        return self.similarity / self.planes
