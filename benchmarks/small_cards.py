"""Large inputs on a small card, where the host keeps a part. Beside them, diffusers with and without tiles."""

import contextlib
import functools
import gc
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

import vaezoo
from tests import fake_gpu
from vaezoo._measure import timed
from vaezoo._run.explain import explain
from vaezoo._run.options import Options

from . import allocator, contenders, memory
from .rows import Row


def on_its_card(row: Row, *_: Any) -> dict[str, Any]:
    """The row's budget is the size of the card. Peaks include the weights, the input and the output."""
    found: dict[str, Any] = {}
    with allocator.model(row) as (vae, x), torch.no_grad():
        with card_of(row.budget or 0):
            found["vaezoo"] = ours(vae, row.task, x)
        if contenders.diffusers_has(vae):
            stock = contenders.theirs(vae)
            theirs = functools.partial(contenders.call(stock, _direction(row.task)), x)
            with contextlib.suppress(torch.OutOfMemoryError):
                found["untiled"] = _usage(theirs)
            memory.enable_tiling(stock)
            found["diffusers"] = _usage(theirs)
    reserved = found["vaezoo"]["reserved_bytes"]
    return found | {"bytes": reserved, "ratio": reserved / 2**30 / (row.budget or 1)}


def ours(vae: vaezoo.Autoencoder, task: str, x: Tensor) -> dict[str, Any]:
    call = vae._call_of_shape(_direction(task), x.shape, Options()).with_request(streams=task == "stream")
    planning_seconds, plan = timed(lambda: explain(call, backward=False), x.device)
    run = functools.partial(_stream, vae) if task == "stream" else contenders.call(vae, task)
    about = {"planning_seconds": planning_seconds, "host_bytes": plan.host_memory, "moved_bytes": plan.bytes_moved}
    return _usage(functools.partial(run, x)) | about


@contextlib.contextmanager
def card_of(gibibytes: int) -> Iterator[None]:
    """torch's allocator can reserve no more than that, with all that it holds already."""
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(gibibytes * 2**30 / torch.cuda.mem_get_info()[1])
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


def _direction(task: str) -> Any:
    return "decode" if task == "stream" else task


def _stream(vae: vaezoo.Autoencoder, z: Tensor) -> None:
    for piece in vae.decode_stream(z):
        del piece


def _usage(call: Callable[[], object]) -> dict[str, Any]:
    """Of a first call, as these are slow."""
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    launches = fake_gpu.is_active() and fake_gpu.launches()
    seconds = timed(call, torch.device("cuda"))[0]
    found = {"bytes": torch.cuda.max_memory_allocated(), "reserved_bytes": torch.cuda.max_memory_reserved()}
    return found | ({"launches": fake_gpu.launches() - launches} if fake_gpu.is_active() else {"seconds": seconds})
