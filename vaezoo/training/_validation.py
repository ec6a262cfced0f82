"""Scores a model on files that it is not trained on."""

import functools
import statistics
from collections.abc import Callable
from pathlib import Path

import torch
import torch.nn.functional as F

from .._autoencoder import Autoencoder
from ..data._media import as_rgb, failing_alone
from . import _crops
from ._perceptual import Distance, mean_distance
from ._scores import psnr, ssim

MAX_SIDE = 512
"""Of a larger picture, the top left corner is scored."""
MOST_SHOWN = 16


class Diverged(Exception):
    """The model's weights or results are not finite."""


@torch.no_grad()
def validate(
    vae: Autoencoder,
    files: list[Path],
    frames: int,
    distance: Distance | None,
    fail: Callable[[Path, str], None],
) -> tuple[dict[str, float], torch.Tensor | None]:
    """The mean scores, and a picture with the last frame of each file beside its reconstruction."""
    scores, rows = list[dict[str, float]](), list[torch.Tensor]()
    for file in files:
        with failing_alone(functools.partial(fail, file)):
            x = _crops.read(file, vae.pixel_channels, frames)[None, :, :, :MAX_SIDE, :MAX_SIDE].to(vae.device)
            y = vae(x if vae.causal else x[:, :, 0], pad=True, clamp=False)[0]
            if not y.isfinite().all():
                raise Diverged
            y = y.clamp(-1, 1).view_as(x)
            perceptual = {} if distance is None else {"perceptual": float(mean_distance(distance, y, x))}
            scores.append({"psnr": float(psnr(y, x)), "ssim": float(ssim(y, x))} | perceptual)
            rows += [as_rgb(torch.cat([x, y], -1)[0, :, -1])] * (len(rows) < MOST_SHOWN)
    if not rows:
        return {}, None
    width = max(row.shape[-1] for row in rows)
    picture = torch.cat([F.pad(row, (0, width - row.shape[-1])) for row in rows], 1)
    return {name: statistics.fmean(score[name] for score in scores) for name in scores[0]}, picture
