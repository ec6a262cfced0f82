"""A loss on the pixels of a frozen decoder, within a budget: on CUDA's allocator, and timed."""

import functools
import statistics
from argparse import Namespace
from typing import Any

import torch
from torch import Tensor

import vaezoo
from vaezoo._measure import peak_memory, timed

from . import allocator, contenders, measure, memory
from .rows import Row


def within_budget(row: Row, *_: Any) -> dict[str, Any]:
    """On CUDA in bfloat16. The peak leaves out the output and its gradient, as a budget does."""
    with allocator.model(row) as (vae, z):
        budget, peaks = f"{row.budget}GiB", []
        whole = vae.pixel_shape(z.shape)
        grad = z.new_empty((*whole[:2], *([stop - start for start, stop in row.region] or whole[2:])))
        forward = measure.executed_flops(lambda: contenders.call(vae, "decode")(z))

        def both_passes() -> None:
            decode = functools.partial(vae.decode, z.requires_grad_(), max_memory=budget, region=row.slices)
            peak, _ = peak_memory(lambda: decode().backward(grad), z.device)
            peaks.append(peak - grad.nbytes)

        both = measure.executed_flops(both_passes)
        plan = vae.explain("decode", z.shape, budget, region=row.slices, backward=True)
        plain = vae.estimate_memory("decode", z.shape, 1 << 50, region=row.slices, backward=True)
    return {"bytes": peaks[0], "plain_bytes": plain, "snapshots": plan.snapshots, "ratio": both / forward}


def trade_off(row: Row) -> list[tuple[float, float]]:
    """For each plan of the GPU path, from the leanest on: its peak in GiB, and the work of both passes."""
    vae = contenders.ours(row, "meta", torch.bfloat16).requires_grad_(False)
    shape = contenders.input_of(vae, row).shape
    with vaezoo.backend("triton"):
        least = memory.least_budget(vae, shape, backward=True)
        plans = [vae.explain("decode", shape, int(least * 1.1**n), backward=True) for n in range(40)]
    return sorted({(plan.peak / 2**30, 2 + plan.extra_work) for plan in plans})


def step(row: Row, args: Namespace, device: torch.device, dtype: torch.dtype) -> dict[str, Any]:
    """The time and the peak of both passes. The budget is the row's target times diffusers' peak, or the least."""
    vae = contenders.ours(row, device, dtype).requires_grad_(False)
    z, stock = contenders.input_of(vae, row).requires_grad_(), contenders.theirs(vae).requires_grad_(False)
    checkpointed, results = contenders.twin(vae).requires_grad_(False).set_checkpointing(True), {}

    def gradient(decode: Any) -> Tensor:
        return torch.autograd.grad(decode(z).square().mean(), z)[0]

    def run(name: str, decode: Any) -> Tensor:
        peak, grad = peak_memory(lambda: gradient(decode), device)
        seconds = [timed(lambda: gradient(decode), device)[0] for _ in range(args.repeats)]
        results[name] = {"peak_bytes": peak, "seconds": seconds, "median": statistics.median(seconds)}
        return grad

    expected = run("checkpointed", checkpointed.decode)
    if device.type == "cpu":  # At a GPU's size, these two need hundreds of GiB.
        run("diffusers", lambda z: stock.decode(z).sample)
        run("plain", vae.decode)
    most = max(found["peak_bytes"] for found in results.values())
    budget = max(int(row.target * most), memory.least_budget(vae, z.shape, backward=True))
    gap = (run("vaezoo", functools.partial(vae.decode, max_memory=budget)) - expected).norm() / expected.norm()
    return {"contenders": results, "difference": gap.item(), "ratio": results["vaezoo"]["peak_bytes"] / most}
