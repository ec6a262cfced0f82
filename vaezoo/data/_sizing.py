"""Brings pictures to sizes that a model takes: into buckets by aspect ratio, or cropped or padded where they are."""

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor

from .._errors import MediaError, UsageError
from ._options import Options

MAX_ASPECT = 4


def buckets_for(resolution: int, step: int) -> list[list[int]]:
    """Sizes of at most `resolution`² pixels, with sides that are multiples of `step`."""
    if resolution < step:
        raise UsageError(f"--resolution {resolution} is below the buckets' step of {step}. Lower --bucket-step.")
    pairs = [(short, resolution**2 // short // step * step) for short in range(step, resolution + 1, step)]
    sizes = {size for a, b in pairs if b <= MAX_ASPECT * a for size in ((a, b), (b, a))}
    return [list(size) for size in sorted(sizes | {(resolution // step * step,) * 2})]


class Placement(NamedTuple):
    """The part of a source that is kept, and the size that it is brought to. Each is (rows, columns)."""

    corner: tuple[int, int]
    kept: tuple[int, int]
    size: tuple[int, int]

    @property
    def is_enlarged(self) -> bool:
        return self.size[0] * self.size[1] > self.kept[0] * self.kept[1]

    def crop(self, original: Sequence[int], flipped: bool) -> tuple[int, int]:
        """(top, left) in the resized picture, mirrored if it is, as SDXL's conditioning takes it."""
        left = original[1] - self.kept[1] - self.corner[1] if flipped else self.corner[1]
        return round(self.corner[0] * self.size[0] / self.kept[0]), round(left * self.size[1] / self.kept[1])


def random_position(name: str) -> list[float]:
    """(down, across) of a random crop. It depends on `name` alone, so it is the same in each frame and in each run."""
    draw = random.Random(name.encode(errors="surrogateescape"))
    return [draw.random(), draw.random()]


def placement(
    original: Sequence[int], size: Sequence[int], resizes: bool, crop: str, position: Sequence[float]
) -> Placement:
    """`position` is used if `crop` is "random"."""
    (height, width), (rows, columns) = original, size
    if crop == "none":
        return Placement((0, 0), (height, width), (rows, columns))
    scale = min(height / rows, width / columns) if resizes else 1
    kept = min(height, max(1, round(rows * scale))), min(width, max(1, round(columns * scale)))
    down, across = {"center": (0.5, 0.5), "top": (0, 0.5), "random": position}[crop]
    return Placement((int((height - kept[0]) * down), int((width - kept[1]) * across)), kept, (rows, columns))


@dataclass(frozen=True)
class Sizing:
    multiple: int
    buckets: list[list[int]] | None = None
    crop: str = "none"
    least_side: int = 1
    """What padding must reach."""

    def __post_init__(self) -> None:
        for height, width in self.buckets or ():
            if height % self.multiple or width % self.multiple:
                raise UsageError(
                    f"The bucket {height}x{width} does not fit: sides must be multiples of {self.multiple}."
                )

    @classmethod
    def of(cls, options: Options, multiple: int, least_side: int = 1) -> "Sizing":
        step = math.lcm(options.bucket_step, multiple)
        buckets = buckets_for(int(options.resolution), step) if options.resolution else options.buckets
        return cls(multiple, buckets, options.crop or ("center" if buckets else "none"), least_side)

    def place(self, original: Sequence[int], name: str) -> Placement:
        height, width = size = original
        if self.buckets:
            size = min(self.buckets, key=lambda size: abs(math.log(size[0] * width / (size[1] * height))))
        elif self.crop != "none":
            size = [n // self.multiple * self.multiple for n in original]
        if not all(size):
            raise MediaError(f"is {height}x{width}, smaller than the {self.multiple}x{self.multiple} to crop to")
        return placement(original, size, bool(self.buckets), self.crop, random_position(name))

    def fit(self, x: Tensor, name: str) -> Tensor:
        """Crop and resize (C, H, W)."""
        (top, left), kept, size = self.place(x.shape[-2:], name)
        x = x[:, top : top + kept[0], left : left + kept[1]]
        return x if kept == size else F.interpolate(x[None], size, mode="bicubic", antialias=True)[0].clamp_(-1, 1)

    def pad(self, x: Tensor) -> Tensor:
        """Repeat the last row and column up to a valid size."""
        height, width = self.padded_size(x)
        lines = (0, width - x.shape[-1], 0, height - x.shape[-2])
        return F.pad(x, lines + (0, 0) * (x.ndim == 5), mode="replicate") if any(lines) else x

    def padded_size(self, x: Tensor) -> tuple[int, ...]:
        return tuple(max(n + -n % self.multiple, self.least_side) for n in x.shape[-2:])
