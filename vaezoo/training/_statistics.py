"""The latent statistics of a model that was trained from random weights, whose latent space is its own."""

import copy
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from .._autoencoder import Autoencoder
from .._families.family import arch_of
from .._latents import Statistics


@torch.no_grad()
def with_measured_statistics(vae: Autoencoder, batches: Iterable[Tensor]) -> Autoencoder:
    """A copy that normalises the modes of these batches' latents to a deviation of 1.

    The statistics keep the form of the published ones, which is the form that the model's pipelines read.
    """
    published, config, result = vae._known_statistics(conditioning=False), vae.arch.to_config(), copy.deepcopy(vae)
    packed = (Statistics(patch=published.patch).normalize(vae.encode(x).mode()) for x in batches)
    values = torch.cat([z.transpose(0, 1).flatten(1).cpu().double() for z in packed], 1)
    mean, std = values.mean(1), values.std(1, correction=0).clamp_min(1e-8)
    measured: dict[str, Any] = {}
    if vae.arch.stored_statistics:
        result._store_statistics(mean, std)
    elif config.get("latents_mean") is not None:
        measured = {"latents_mean": mean.tolist(), "latents_std": std.tolist(), "scaling_factor": 1.0}
    else:
        measured = {"scaling_factor": 1 / max(float(values.std(correction=0)), 1e-8)}
        measured |= {"shift_factor": float(values.mean())} if config.get("shift_factor") else {}
    result.arch = arch_of(config | measured)
    return result
