"""Brings pictures to sizes that a model takes: into buckets by aspect ratio, or cropped or padded where they are."""

import math
import random
from dataclasses import dataclass

import torch.nn.functional as F
from torch import Tensor

from .._errors import UsageError
from .media import MediaError

MAX_ASPECT = 4


def buckets_for(resolution: int, step: int) -> list[list[int]]:
    """Sizes of at most `resolution`² pixels, with sides that are multiples of `step`."""
    if resolution < step:
        raise UsageError(f"--resolution {resolution} is below the buckets' step of {step}. Lower --bucket-step.")
    pairs = [(short, resolution**2 // short // step * step) for short in range(step, resolution + 1, step)]
    sizes = {size for a, b in pairs if b <= MAX_ASPECT * a for size in ((a, b), (b, a))}
    return [list(size) for size in sorted(sizes | {(resolution // step * step,) * 2})]


@dataclass(frozen=True)
class Sizing:
    multiple: int
    buckets: list[list[int]] | None = None
    crop: str = "none"

    def __post_init__(self) -> None:
        for height, width in self.buckets or ():
            if height % self.multiple or width % self.multiple:
                raise UsageError(
                    f"The bucket {height}x{width} does not fit: sides must be multiples of {self.multiple}."
                )

    def fit(self, x: Tensor, name: str) -> Tensor:
        """Resize and crop (C, H, W). A random crop depends on `name` alone: the same in each frame and run."""
        height, width = x.shape[-2:]
        if self.buckets:
            target = min(self.buckets, key=lambda size: abs(math.log(size[0] * width / (size[1] * height))))
            scale = min(height / target[0], width / target[1])
            kept = [min(side, max(1, round(n * scale))) for side, n in zip((height, width), target)]
        else:
            kept = target = [n // self.multiple * self.multiple for n in (height, width)]
        if self.crop != "none":
            if not all(kept):
                raise MediaError(f"is {height}x{width}, smaller than the {self.multiple}x{self.multiple} to crop to")
            draw = random.Random(name.encode(errors="surrogateescape"))
            down, across = {"center": (0.5, 0.5), "top": (0, 0.5), "random": (draw.random(), draw.random())}[self.crop]
            top, left = int((height - kept[0]) * down), int((width - kept[1]) * across)
            x = x[:, top : top + kept[0], left : left + kept[1]]
        if self.buckets and list(x.shape[-2:]) != target:
            x = F.interpolate(x[None], target, mode="bicubic", antialias=True)[0].clamp_(-1, 1)
        return x

    def pad(self, x: Tensor) -> Tensor:
        """Repeat the last row and column up to a valid size."""
        return F.pad(x, (0, -x.shape[-1] % self.multiple, 0, -x.shape[-2] % self.multiple), mode="replicate")

    def padded_size(self, x: Tensor) -> tuple[int, ...]:
        return tuple(n + -n % self.multiple for n in x.shape[-2:])
