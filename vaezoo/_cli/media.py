"""Which files are pictures and which are videos. Pixels are float32 in [-1, 1]: (C, H, W), or (C, T, H, W)."""

from pathlib import Path

import torch
from torch import Tensor

from .._errors import NotFoundError, VaezooError
from .._latent_files import walk

IMAGES = {".jpg", ".jpeg", ".jfif", ".png", ".webp", ".avif", ".bmp", ".tif", ".tiff", ".gif"}
VIDEOS = {".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".mpg", ".mpeg"}


class MediaError(VaezooError, ValueError):
    """One file cannot be read or used."""


ITEM_ERRORS = (VaezooError, OSError, MemoryError, torch.OutOfMemoryError)
"""These fail one item of a folder, and not the others."""


def is_video(path: Path) -> bool:
    return path.suffix.lower() in VIDEOS


def find(folder: Path, skip: Path | None = None) -> list[Path]:
    """The images and videos below `folder`, except in its subfolder `skip`."""
    if not folder.is_dir():
        raise NotFoundError(f"{folder}: there is no such folder.")
    files = [path for path in walk(folder) if path.suffix.lower() in IMAGES | VIDEOS]
    if skip is not None and folder.resolve() in skip.resolve().parents:
        skipped = folder / skip.resolve().relative_to(folder.resolve())
        files = [path for path in files if skipped not in path.parents]
    if not files:
        raise NotFoundError(f"{folder}: holds no images or videos.")
    return files


def check_size(height: int, width: int, limit: int) -> None:
    if height * width > limit:
        raise MediaError(f"has {height}x{width} pixels, more than the limit of {limit} (--max-pixels)")


def with_channels(x: Tensor, channels: int) -> Tensor:
    """RGB or RGBA in [0, 1], as a model with that many channels takes it. Without alpha, the background is white."""
    if channels not in (1, 3, 4):
        raise MediaError(f"a model of {channels} channels takes no pictures")
    if channels == 4:
        x = x if len(x) == 4 else torch.cat([x, torch.ones_like(x[:1])])
    elif len(x) == 4:
        x = x[:3] * x[3:] + (1 - x[3:])
    if channels == 1:
        x = 0.299 * x[:1] + 0.587 * x[1:2] + 0.114 * x[2:]
    return x * 2 - 1


def to_bytes(x: Tensor) -> Tensor:
    if not x.isfinite().all():
        raise MediaError("the result is not finite")
    return ((x.float().clamp(-1, 1) + 1) * 127.5).round().to(torch.uint8).cpu()
