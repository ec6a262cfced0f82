"""Peaks of torch's CUDA allocator, in bfloat16 and without the weights. The simulated GPU also counts launches."""

import contextlib
import functools
import gc
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

import vaezoo
from tests import fake_gpu
from vaezoo._measure import peak_memory

from . import contenders, measure, memory
from .rows import Row

_SEEDVR_FLOPS = 1641e12
"""Of the authors' code, to decode 33 frames of 1080×1920."""


@contextlib.contextmanager
def model(row: Row) -> Iterator[tuple[vaezoo.Autoencoder, Tensor]]:
    """The row's frozen model and its input on the device. No figure depends on a value, so the weights get none."""
    with fake_gpu.dry():
        vae = contenders.ours(row, "meta", torch.bfloat16).to_empty(device="cuda").requires_grad_(False)
        yield vae, fake_gpu.without_values(contenders.input_of(vae, row))


def usage(call: Callable[[], object]) -> dict[str, int]:
    """Of the second of two calls, with the output. The first one lets kernels check themselves and take workspaces."""
    call()
    gc.collect()
    torch.cuda.empty_cache()
    reserved, launches = torch.cuda.memory_reserved(), fake_gpu.is_active() and fake_gpu.launches()
    found = {"bytes": peak_memory(call, "cuda")[0], "reserved_bytes": torch.cuda.max_memory_reserved() - reserved}
    if fake_gpu.is_active():
        found["launches"] = fake_gpu.launches() - launches
    return found


def beside_diffusers(vae: vaezoo.Autoencoder, task: str, x: Tensor) -> dict[str, Any]:
    """The `usage` of the default call in both libraries."""
    models = {"diffusers": contenders.theirs(vae), "vaezoo": vae}
    return {name: usage(functools.partial(contenders.call(one, task), x)) for name, one in models.items()}


def peaks(row: Row, *_: Any) -> dict[str, Any]:
    """Beside diffusers, or beside the row's budget if it has one."""
    with model(row) as (vae, x):
        if row.budget:
            found: dict[str, Any] = {"vaezoo": usage(functools.partial(contenders.call(vae, row.task), x))}
        else:
            found = beside_diffusers(vae, row.task, x)
        if row.task == "decode":
            output = vae.pixel_shape(x.shape).numel() * x.itemsize
            found["least"] = {"bytes": memory.least_on_device(vae, x.shape) + output}
    peak = found["vaezoo"]["bytes"]
    return found | {"bytes": peak, "ratio": peak / (row.budget << 30 if row.budget else found["diffusers"]["bytes"])}


def by_length(row: Row, *_: Any) -> dict[str, Any]:
    """Without the output, at the row's length and at four times it."""
    found = []
    for frames in (row.size[0], 4 * row.size[0] - 3):
        with model(row._replace(size=(frames, *row.size[1:]))) as (vae, z):
            peak, y = peak_memory(functools.partial(contenders.call(vae, "decode"), z), z.device)
            found.append(peak - y.nbytes)
    return {"bytes": found[0], "longer_bytes": found[1], "ratio": found[1] / found[0]}


def upscaling(row: Row, *_: Any) -> dict[str, Any]:
    """The peak with the output, and the arithmetic over that of the authors' code."""
    found = []
    with model(row) as (vae, z):
        decode = functools.partial(contenders.call(vae, "decode"), z)
        executed = measure.executed_flops(lambda: found.append(peak_memory(decode, z.device)[0]))
    return {"bytes": found[0], "ratio": executed / _SEEDVR_FLOPS}
