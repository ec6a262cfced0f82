"""Time and peak memory of musubi-tuner's own autoencoders, before and after `vaezoo.swap`, at the published widths.

`HOSTS` names the folder with its checkout. On the simulated GPU, launches stand in for the time.
"""

import contextlib
import functools
import statistics
from collections.abc import Callable
from typing import Any

import torch

import vaezoo
from tests import fake_gpu
from tests.hosts import real_hosts
from vaezoo._measure import peak_memory, timed

from . import allocator

ROUNDS = 3
Calls = dict[str, Callable[[], object]]


def wan(on_gpu: bool) -> tuple[Any, Calls]:
    module = real_hosts.by_itself("musubi-tuner/src/musubi_tuner/wan/modules/vae.py")
    model = module.WanVAE_(dim=96, z_dim=16, temperal_downsample=[False, True, True])
    frames, height, width = (17, 480, 832) if on_gpu else (9, 64, 64)
    x, z = values(on_gpu, 3, frames, height, width), values(on_gpu, 16, frames // 4 + 1, height // 8, width // 8)
    size = f"{frames}×{height}×{width}"
    return model, {
        f"Wan 2.1, encode {size}": lambda: model.encode(x, [0, 1]),
        f"Wan 2.1, decode {size}": lambda: model.decode(z, [0, 1]),
    }


def flux(on_gpu: bool) -> tuple[Any, Calls]:
    module = real_hosts.musubi("flux.flux_models")
    model = module.AutoEncoder(module.AutoEncoderParams(256, 3, 128, 3, [1, 2, 4, 4], 2, 16, 0.3611, 0.1159))
    side = 1024 if on_gpu else 128
    x, z = values(on_gpu, 3, side, side), values(on_gpu, 16, side // 8, side // 8)
    return model, {
        f"FLUX.1, encode {side}×{side}": lambda: model.encoder(x),
        f"FLUX.1, decode {side}×{side}": lambda: model.decode(z),
    }


def values(on_gpu: bool, *shape: int) -> torch.Tensor:
    x = torch.rand(1, *shape) * 2 - 1
    return x.to("cuda", torch.bfloat16) if on_gpu else x


def measured(call: Callable[[], object], device: torch.device) -> str:
    if fake_gpu.is_active():
        usage = allocator.usage(call)
        return f"{usage['bytes'] / 2**20:,.0f} MiB, {usage['launches']:,} launches"
    peak = peak_memory(call, device)[0]
    seconds = statistics.median(timed(call, device)[0] for _ in range(ROUNDS))
    return f"{peak / 2**20:,.0f} MiB, {seconds:.2f} s"


@torch.no_grad()
def main() -> None:
    on_gpu = torch.cuda.is_available()
    device, dtype = (torch.device("cuda"), torch.bfloat16) if on_gpu else (torch.device("cpu"), torch.float32)
    measure = functools.partial(measured, device=device)
    print("| Call | The host | Swapped |\n|---|---|---|")
    for build in (wan, flux):
        with fake_gpu.dry() if fake_gpu.is_active() else contextlib.nullcontext():
            model, calls = build(on_gpu)
            model.to(device, dtype).eval()
            before = {name: measure(call) for name, call in calls.items()}
            vaezoo.swap(model)
            for name, call in calls.items():
                print(f"| {name} | {before[name]} | {measure(call)} |", flush=True)


main()
