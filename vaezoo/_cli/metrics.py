"""PSNR and SSIM of 8-bit pictures."""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from .media import to_bytes

MAX_PSNR = 100.0
"""For identical pictures, since JSON has no infinity."""


@dataclass
class Quality:
    """Over all frames added so far."""

    squared_error: float = 0.0
    similarity: float = 0.0
    planes: int = 0

    def add(self, original: Tensor, result: Tensor) -> None:
        for a, b in zip(*(to_bytes(x).flatten(0, -3) for x in (original, result))):
            x, y = a / 255, b / 255
            self.squared_error += float((x - y).square().mean())
            self.similarity += _ssim(x, y)
            self.planes += 1

    @property
    def psnr(self) -> float:
        return min(MAX_PSNR, -10 * math.log10(self.squared_error / self.planes or 1e-30))

    @property
    def ssim(self) -> float:
        return self.similarity / self.planes


def _ssim(x: Tensor, y: Tensor) -> float:
    """Wang et al. 2004, with a Gaussian window of 11 pixels and deviation 1.5, or as much of it as fits."""
    radius = min(5, (min(x.shape) - 1) // 2)
    window = torch.exp(-torch.arange(-radius, radius + 1).square() / (2 * 1.5**2))
    window = (window / window.sum()).expand(5, 1, 1, -1)
    maps = torch.stack([x, y, x * x, y * y, x * y])[None]
    mx, my, xx, yy, xy = F.conv2d(F.conv2d(maps, window, groups=5), window.mT, groups=5)[0]
    luminance = (2 * mx * my + 0.01**2) / (mx * mx + my * my + 0.01**2)
    structure = (2 * (xy - mx * my) + 0.03**2) / (xx - mx * mx + yy - my * my + 0.03**2)
    return float((luminance * structure).mean())
