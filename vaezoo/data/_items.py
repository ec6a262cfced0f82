"""From a latent file to what a training loop takes."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .._errors import UsageError
from .._latents import Posterior, Statistics
from ._latent_files import Header, LatentFile
from ._sizing import placement, random_position

FLIPPED = "flipped_"
"""Begins the names of the mirrored picture's tensors."""


def item_of(file: LatentFile, sample: bool, normalize: bool) -> dict[str, Any]:
    header, tensors = file.header, file.tensors()
    flipped = f"{FLIPPED}mean" in tensors and bool(torch.rand(()) < 0.5)
    mean, logvar, mask = (tensors.get(FLIPPED * flipped + name) for name in ("mean", "logvar", "mask"))
    assert mean is not None and logvar is not None
    z = mean.to(torch.float32, copy=True)
    if sample and header.variational:
        z = Posterior(z, logvar.float()).sample()
    if normalize:
        statistics = statistics_of(header.statistics, file.path)
        z = statistics.normalize(z[None])[0]
        mask = mask if mask is None else F.avg_pool2d(mask, statistics.patch)
    item = {"latents": z, **description_of(header, flipped)}
    sizes: dict[str, Tensor] = {key: torch.tensor(item[key]) for key in ("original_size", "crop")}
    return item | sizes | ({} if mask is None else {"mask": mask.clone()})


def description_of(header: Header, flipped: bool) -> dict[str, Any]:
    resizes, crop = bool(header.settings.get("buckets")), header.settings.get("crop", "none")
    position = header.crop_position or random_position(header.source)
    placed = placement(header.original_size, header.size[-2:], resizes, crop, position)
    return {
        "caption": header.caption,
        "source": header.source,
        "original_size": header.original_size,
        "crop": placed.crop(header.original_size, flipped),
        "flipped": flipped,
        "start": header.start,
        "frames": header.size[0] if len(header.size) == 3 else 1,
    }


def statistics_of(stored: dict[str, Any] | None, place: object) -> Statistics:
    if stored is None:
        raise UsageError(f"{place}: has no latent statistics. Encode it with --like NAME, or pass normalize=False.")
    return Statistics(**stored)
