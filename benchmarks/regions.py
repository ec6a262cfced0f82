"""The arithmetic of `decode(region=)`, as a share of the whole decode's. It is counted on the meta device."""

import functools
from typing import Any

import torch

import vaezoo

from . import contenders, measure
from .rows import Row


def share_of_work(row: Row, *_: Any) -> dict[str, Any]:
    """Without gradients, and of both passes through a frozen decoder."""
    vae = contenders.ours(row, "meta", torch.bfloat16).requires_grad_(False)
    z = contenders.input_of(vae, row)

    def both_passes(region: Any) -> None:
        vae.decode(z.clone().requires_grad_(), region=region).sum().backward()

    def share(run: Any) -> float:
        whole, part = (measure.executed_flops(functools.partial(run, region=region)) for region in (None, row.slices))
        return part / whole

    with vaezoo.backend("torch"):
        return {"ratio": share(functools.partial(vae.decode, z)), "with_gradients": share(both_passes)}
