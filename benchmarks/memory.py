"""Peak memory, beside diffusers untiled and tiled."""

import functools
from argparse import Namespace
from typing import Any

import torch

import vaezoo.diffusers
from vaezoo._measure import peak_memory, timed
from vaezoo._run import plan
from vaezoo._run.options import Options

from . import contenders
from .rows import Row


def bounded(row: Row, args: Namespace, device: torch.device, dtype: torch.dtype) -> dict[str, Any]:
    """The allocator's peaks, with the output and the kernels' workspaces."""
    vae = contenders.ours(row, device, dtype)
    x, task, model = contenders.input_of(vae, row), row.task, contenders.theirs(vae)
    stock = functools.partial(contenders.call(model, task), x)
    untiled = peak_memory(stock, device)[0]
    enable_tiling(model)
    found = {"untiled_bytes": untiled, "tiled_bytes": peak_memory(stock, device)[0]}
    estimate: Any = functools.partial(vae.estimate_memory, task, x.shape)  # type: ignore[arg-type]

    def run(**options: Any) -> tuple[int, tuple[float, torch.Tensor]]:
        return peak_memory(lambda: timed(lambda: contenders.call(vae, task, **options)(x), device), device)

    peak, (seconds, plain) = run()
    result: dict[str, Any] = found | {"default_bytes": peak, "default_estimate": estimate(), "default_seconds": seconds}
    budget = int(row.target * untiled) - plain.untyped_storage().nbytes()
    if estimate() > budget:  # Otherwise the budget would choose the same plan.
        try:
            estimate(budget)
        except vaezoo.BudgetError as error:
            budget = int(error.minimum * 1.1)
        peak, (seconds, y) = run(max_memory=budget)
        result["difference"] = contenders.disagreement(y, plain)
    result |= {"bytes": peak, "seconds": seconds, "ratio": peak / untiled}
    return result | {"tiling_error": _tiling_error(row, x)}


def _tiling_error(row: Row, x: torch.Tensor) -> float:
    """The RMS difference over the plain result's deviation. A quarter of the width shows it sooner."""
    vae = contenders.narrowed(row, 4, x.device, x.dtype)
    tiler = enable_tiling(vaezoo.diffusers.swap(contenders.theirs(vae)))  # It gives diffusers' values, sooner.
    plain, tiled = (contenders.call(model, row.task)(x).float() for model in (vae, tiler))
    return ((tiled - plain).square().mean().sqrt() / plain.std()).item()


def enable_tiling(model: Any) -> Any:
    model.enable_tiling()
    if hasattr(model, "tile_sample_min_size"):  # FLUX.1's own tile is the whole picture.
        model.tile_sample_min_size, model.tile_latent_min_size = 512, 64
    return model


def least_budget(vae: vaezoo.Autoencoder, shape: torch.Size, backward: bool = False) -> int:
    try:
        return vae.estimate_memory("decode", shape, 0, backward=backward)
    except vaezoo.BudgetError as error:
        return error.minimum


def least_on_device(vae: vaezoo.Autoencoder, shape: torch.Size) -> int:
    """The smallest budget of a decode that keeps nothing in the host's memory."""
    return plan.least_budget(vae._call_of_shape("decode", shape, Options()).with_request(may_park=False))
