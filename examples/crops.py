"""Random crops of a folder's images and videos. A batch depends on its number alone, so a run can resume exactly."""

import functools
import math
import random
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image, ImageOps
from torch import Tensor

IMAGES = {".jpg", ".jpeg", ".png", ".webp", ".bmp", ".tif", ".tiff"}
VIDEOS = {".mp4", ".mov", ".mkv", ".webm", ".avi", ".m4v"}


def find(folder: Path) -> list[Path]:
    files = (p for p in folder.rglob("*") if not any(part.startswith(".") for part in p.relative_to(folder).parts))
    return sorted(p for p in files if p.suffix.lower() in IMAGES | VIDEOS)


@functools.lru_cache(32)
def read_image(path: Path, channels: int) -> Tensor:
    """(C, 1, H, W), uint8."""
    with Image.open(path) as file:
        image = ImageOps.exif_transpose(file).convert("RGBA" if channels == 4 else "RGB")
    return torch.from_numpy(np.array(image)).permute(2, 0, 1)[:, None]


def read_clip(path: Path, channels: int, frames: int, position: float) -> Tensor:
    """(C, frames, H, W), uint8, from that fraction of the way through. A short video repeats its last frame."""
    import av

    with av.open(str(path)) as container:
        stream = container.streams.video[0]
        spare = (container.duration or 0) / av.time_base - (frames + 1) / float(stream.average_rate or 25)
        start = position * max(0.0, spare) + (container.start_time or 0) / av.time_base
        container.seek(int(start * av.time_base))
        taken: list[Tensor] = []
        for frame in container.decode(stream):
            if (frame.time or 0) < start:
                taken.clear()
            taken.append(torch.from_numpy(frame.to_ndarray(format="rgba" if channels == 4 else "rgb24")))
            if len(taken) == frames:
                break
    return torch.stack(taken + taken[-1:] * (frames - len(taken))).permute(3, 0, 1, 2)


def read(path: Path, channels: int, frames: int, position: float = 0.0) -> Tensor:
    return read_image(path, channels) if path.suffix.lower() in IMAGES else read_clip(path, channels, frames, position)


class Crops(torch.utils.data.Dataset[Tensor]):
    """Item n is a batch (B, C, T, size, size) in [-1, 1]: of images, or of as many clips as hold that many frames."""

    def __init__(
        self, files: list[Path], channels: int, size: int, frames: int, batch: int, seed: int, augment: bool
    ) -> None:
        self.files, self.channels, self.size, self.frames = files, channels, size, frames
        self.batch, self.seed, self.augment = batch, seed, augment

    def __getitem__(self, number: int) -> Tensor:
        rng = random.Random(f"{self.seed}:{number}")
        still = rng.choice(self.files).suffix.lower() in IMAGES
        files = [file for file in self.files if (file.suffix.lower() in IMAGES) == still]
        count = self.batch if still else math.ceil(self.batch / self.frames)
        clips = (read(rng.choice(files), self.channels, self.frames, rng.random()) for _ in range(count))
        return torch.stack([self.crop(clip, rng) for clip in clips])

    def crop(self, clip: Tensor, rng: random.Random) -> Tensor:
        side = min(*clip.shape[2:], round(self.size * (2 ** rng.uniform(0, 1.5) if self.augment else 1)))
        top, left = (rng.randint(0, n - side) for n in clip.shape[2:])
        x = clip[:, :, top : top + side, left : left + side].float() / 127.5 - 1
        if side != self.size:
            x = F.interpolate(x, (self.size, self.size), mode="bilinear", antialias=True)
        if self.augment:
            x = x.flip([axis for axis in (1, 2, 3) if rng.random() < 0.5])
            gain = torch.tensor([rng.uniform(0.6, 1.3) for _ in range(3)]).view(3, 1, 1, 1)
            x[:3] = ((x[rng.sample(range(3), 3)] + 1) * gain - 1).clamp(-1, 1) * rng.choice((1, 1, 1, -1))
        return x
