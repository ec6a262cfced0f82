"""Random crops of pictures and clips. A batch depends on its number alone, so a run can resume exactly."""

import functools
import math
import random
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from .._errors import MediaError
from ..data import _images
from ..data._media import VIDEOS, failing_alone, with_channels
from ..data._options import MAX_PIXELS
from ..data._pixels import Clip, is_clip

MOST_DRAWS = 1000
Failures = dict[str, str]
"""By path, why a file cannot be used."""


def read(path: Path, channels: int, frames: int, position: float = 0.0) -> Tensor:
    """(C, T, H, W): a picture as one frame, or `frames` of a clip, from that share of the way on.

    The last one repeats.
    """
    if not is_clip(path):
        values = [_images.read(path, MAX_PIXELS)]
    else:
        values = list(Clip(path, MAX_PIXELS, None).values(frames, position))
        values += values[-1:] * (frames - len(values))
    clip = torch.stack([with_channels(frame, channels) for frame in values], 1)
    if not clip.isfinite().all():
        raise MediaError("has values that are not finite")
    return clip


def _moves(path: Path) -> bool:
    """A file that cannot be opened counts as a picture, and is named when it is drawn."""
    with failing_alone(lambda cause: None):
        return is_clip(path)
    return path.suffix.lower() in VIDEOS


class Crops(torch.utils.data.Dataset[tuple[Tensor | None, Failures]]):
    """Item n is a batch (B, C, T, size, size): of pictures, or of as many clips as hold that many frames.

    In place of a file that cannot be read, another is drawn. The batch is None if none can be.
    """

    def __init__(
        self, files: list[Path], channels: int, size: int, frames: int, batch: int, seed: int, augment: bool
    ) -> None:
        self.channels, self.size, self.frames = channels, size, frames
        self.batch, self.seed, self.augment = batch, seed, augment
        may_move = VIDEOS | {".gif", ".webp", ".png", ".apng", ".avif"}
        self.files = [(file, file.suffix.lower() in may_move and _moves(file)) for file in files]
        self.by_kind = {moves: [file for file, kind in self.files if kind == moves] for moves in (False, True)}

    def __getitem__(self, number: int) -> tuple[Tensor | None, Failures]:
        rng, failures, crops = random.Random(f"{self.seed}:{number}"), Failures(), list[Tensor]()
        moves = rng.choice(self.files)[1]
        for _ in range(MOST_DRAWS + self.batch):
            file, position = rng.choice(self.by_kind[moves]), rng.random()
            if str(file) not in failures:
                with failing_alone(functools.partial(failures.__setitem__, str(file))):
                    crops.append(self._crop(read(file, self.channels, self.frames, position), rng))
            if len(crops) == (math.ceil(self.batch / self.frames) if moves else self.batch):
                return torch.stack(crops), failures
            moves = moves if crops else rng.choice(self.files)[1]
        return None, failures

    def _crop(self, clip: Tensor, rng: random.Random) -> Tensor:
        side = min(*clip.shape[2:], round(self.size * (2 ** rng.uniform(0, 1.5) if self.augment else 1)))
        top, left = (rng.randint(0, n - side) for n in clip.shape[2:])
        x = clip[:, :, top : top + side, left : left + side]
        if side != self.size:
            x = F.interpolate(x, (self.size, self.size), mode="bilinear", antialias=True)
        if self.augment:
            x = x.flip([axis for axis in (1, 2, 3) if rng.random() < 0.5])
            gain = torch.tensor([rng.uniform(0.6, 1.3) for _ in range(3)]).view(3, 1, 1, 1)
            order = [channel % len(x) for channel in rng.sample(range(3), 3)]
            x = x.clone()
            x[:3] = (((x[order] + 1) * gain - 1).clamp(-1, 1) * rng.choice((1, 1, 1, -1)))[: len(x)]
        return x
