"""Peak memory, beside diffusers untiled and tiled."""

import functools
import weakref
from argparse import Namespace
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import vaezoo.diffusers
from vaezoo._measure import peak_memory, timed

from . import contenders, measure
from .rows import Row

_SEEDVR_FLOPS = 1641e12
"""Of the authors' code, to decode 33 frames of 1080×1920."""


class LiveTensors(TorchDispatchMode):
    """Counts the bytes of the tensors that operators make. On the meta device that needs no memory and no time."""

    def __init__(self) -> None:
        super().__init__()
        self.live = self.peak = 0
        self._known: set[int] = set()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        given = {id(t.untyped_storage()) for t in tree_leaves((args, kwargs)) if isinstance(t, torch.Tensor)}
        for storage in (t.untyped_storage() for t in tree_leaves(result) if isinstance(t, torch.Tensor)):
            if id(storage) not in given | self._known:
                self._known.add(id(storage))
                self.live += storage.nbytes()
                weakref.finalize(storage, self._free, id(storage), storage.nbytes())
        self.peak = max(self.peak, self.live)
        return result

    def _free(self, key: int, size: int) -> None:
        self._known.discard(key)
        self.live -= size


def counted(fn: Callable[[], Any]) -> int:
    """The peak of live tensors on the meta device, with attention as a fused kernel has it: no matrix of scores."""
    functional: Any = torch.nn.functional
    attention = functional.scaled_dot_product_attention
    functional.scaled_dot_product_attention = lambda query, key, value, *_, **__: query * key.sum() * value.sum()
    try:
        with LiveTensors() as tensors:
            fn()
    finally:
        functional.scaled_dot_product_attention = attention
    return tensors.peak


def bounded(row: Row, args: Namespace, device: torch.device, dtype: torch.dtype) -> dict[str, Any]:
    """diffusers' peaks are counted, without workspaces. Ours are measured, with them. All include the output."""
    shadow = contenders.ours(row, "meta", dtype)
    model, blank = contenders.theirs(shadow), contenders.input_of(shadow, row)
    untiled = counted(functools.partial(contenders.call(model, row.task), blank))
    _enable_tiling(model)
    found = {
        "untiled_bytes": untiled,
        "tiled_bytes": counted(functools.partial(contenders.call(model, row.task), blank)),
    }

    vae = contenders.ours(row, device, dtype)
    x, task = contenders.input_of(vae, row), row.task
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
    tiler = _enable_tiling(vaezoo.diffusers.swap(contenders.theirs(vae)))  # It gives diffusers' values, sooner.
    plain, tiled = (contenders.call(model, row.task)(x).float() for model in (vae, tiler))
    return ((tiled - plain).square().mean().sqrt() / plain.std()).item()


def _enable_tiling(model: Any) -> Any:
    model.enable_tiling()
    if hasattr(model, "tile_sample_min_size"):  # FLUX.1's own tile is the whole picture.
        model.tile_sample_min_size, model.tile_latent_min_size = 512, 64
    return model


def gpu_peaks(row: Row, args: Namespace, device: torch.device, dtype: torch.dtype) -> dict[str, Any]:
    """The counted peaks of the GPU path in bfloat16, with the output: by default, and at the least budget."""
    vae = contenders.ours(row, "meta", torch.bfloat16)
    z = contenders.input_of(vae, row)
    found = {"untiled_bytes": counted(functools.partial(contenders.call(contenders.theirs(vae), "decode"), z))}
    with vaezoo.backend("triton"):
        found["default_bytes"] = counted(functools.partial(contenders.call(vae, "decode"), z))
        found["bytes"] = least_budget(vae, z.shape) + vae.pixel_shape(z.shape).numel() * z.itemsize
    return found | {"ratio": found["default_bytes"] / found["untiled_bytes"]}


def least_budget(vae: vaezoo.Autoencoder, shape: torch.Size, backward: bool = False) -> int:
    try:
        return vae.estimate_memory("decode", shape, 0, backward=backward)
    except vaezoo.BudgetError as error:
        return error.minimum


def by_length(row: Row, *_: Any) -> dict[str, Any]:
    """The counted peaks of the GPU path in bfloat16, without the output, at the row's length and at four times it."""
    vae, peaks = contenders.ours(row, "meta", torch.bfloat16), []
    for frames in (row.size[0], 4 * row.size[0] - 3):
        z = contenders.input_of(vae, row._replace(size=(frames, *row.size[1:])))
        with vaezoo.backend("triton"):
            peak = counted(functools.partial(contenders.call(vae, "decode"), z))
        peaks.append(peak - vae.pixel_shape(z.shape).numel() * z.itemsize)
    return {"bytes": peaks[0], "longer_bytes": peaks[1], "ratio": peaks[1] / peaks[0]}


def upscaling(row: Row, *_: Any) -> dict[str, Any]:
    """The counted peak of the GPU path in bfloat16, with the output, and its arithmetic over the authors' code's."""
    vae, peaks = contenders.ours(row, "meta", torch.bfloat16), []
    decode = functools.partial(contenders.call(vae, "decode"), contenders.input_of(vae, row))
    with vaezoo.backend("triton"):
        executed = measure.executed_flops(lambda: peaks.append(counted(decode)))
    return {"bytes": peaks[0], "ratio": executed / _SEEDVR_FLOPS}
