"""Runs a model through each backend of a device, and measures each against the plain formulas at higher precision."""

import contextlib
import copy
import functools
import importlib.util
import math
import os
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ._autoencoder import Autoencoder
from ._chunking import Direction
from ._kernels import devices, select
from ._measure import peak_memory, timed
from ._registry import RECORDS
from ._run.options import Extras, Options

FLOAT32_ERROR = 1e-4
"""The bound on `Finding.error` in float32."""
HALF_ERROR_FACTOR = 2
"""In half precision a backend may have this many times the error of the plain formulas in that dtype."""
MAX_HALF_ERROR = 0.25
OUTLIER_FACTOR = 10
"""`Finding.largest` may be this many times the bound. That catches a fault in a few pixels."""


class Finding(NamedTuple):
    input: str
    direction: Direction
    backend: str
    """Or "diffusers"."""
    error: float
    """The root mean square of the difference, over that of the reference."""
    largest: float
    """The largest difference, over the larger of 1 and the reference's largest value."""
    seconds: float
    peak_bytes: int | None
    ok: bool
    problem: str = ""


def reference_dtype(device: torch.device) -> torch.dtype:
    return torch.float64 if devices.has_float64(device) else torch.float32


def inputs_from(vae: Autoencoder, photograph: Tensor, side: int) -> dict[str, Tensor]:
    """A square from the middle of a (C, H, W) picture, and for a video model a smaller clip that pans over it."""

    def square(side: int) -> Tensor:
        side, short = max(2, side // vae.spatial_factor) * vae.spatial_factor, min(photograph.shape[1:])
        top, left = ((n - short) // 2 for n in photograph.shape[1:])
        middle = photograph[None, :, top : top + short, left : left + short]
        return torch.nn.functional.interpolate(middle, (side, side), mode="bilinear", antialias=True)

    photograph_only = {"photograph": square(side).unsqueeze(2) if vae.arch.has_frame_axis else square(side)}
    if not vae.causal:
        return photograph_only
    frames = vae.arch.timing.next_safe(17 if vae.temporal_factor > 4 or not vae.arch.timing.free else 9)
    clip = torch.stack([square(side // 4).roll(-t, -1) for t in range(frames)], 2)
    return photograph_only | {"clip": clip}


@torch.no_grad()
def check(vae: Autoencoder, name: str, inputs: dict[str, Tensor], dtype: torch.dtype) -> Iterator[Finding]:
    """`vae` is in float32. `name` tells where diffusers can load the same weights by itself."""
    device = vae.device
    with _without_tf32():
        cases = _references(copy.deepcopy(vae).to(reference_dtype(device)), inputs)
        theirs = _in_diffusers(vae, name)
        vae, theirs = vae.to(dtype), theirs and torch.nn.Module.to(theirs, device, dtype)
        for label, direction, x, expected in cases:
            bound, x = FLOAT32_ERROR if dtype == torch.float32 else MAX_HALF_ERROR, x.to(device, dtype)
            for backend in select.available(device):  # The first is torch, which sets the bound in half precision.
                with select.named(backend):
                    found = _measured(functools.partial(_call, vae, direction, x), expected, bound)
                    caveat = select.select(device, dtype).caveat
                yield Finding(label, direction, backend, *found[:-1], found[-1] and not caveat, caveat)
                if backend == "torch" and dtype != torch.float32:
                    bound = min(bound, max(FLOAT32_ERROR, HALF_ERROR_FACTOR * found[0]))
            stock = theirs and vae.arch.in_diffusers(
                direction, functools.partial(_call_diffusers, theirs, direction), x.shape
            )
            if stock is not None:
                found = _measured(
                    functools.partial(stock, x), expected, MAX_HALF_ERROR if dtype != torch.float32 else bound
                )
                yield Finding(label, direction, "diffusers", *found)


def _references(exact: Autoencoder, inputs: dict[str, Tensor]) -> list[tuple[str, Direction, Tensor, Tensor]]:
    cases: list[tuple[str, Direction, Tensor, Tensor]] = []
    with select.named("torch"):
        for label, x in inputs.items():
            if exact.encoder is None:
                z = torch.randn(exact.latent_shape(x.shape), generator=torch.Generator().manual_seed(0))
            else:
                z = _call(exact, "encode", x)
                cases.append((label, "encode", x, z))
            if exact.decoder is not None:
                cases.append((label, "decode", z, _call(exact, "decode", z)))
    return cases


def _measured(
    call: Callable[[], Tensor], expected: Tensor, bound: float
) -> tuple[float, float, float, int | None, bool]:
    """The first run also warms up, and the second is timed."""
    try:
        peak, y = peak_memory(call, expected.device)
    except FloatingPointError:  # The model overflows float16.
        return math.inf, math.inf, 0.0, None, False
    gap = (y.to(expected) - expected).nan_to_num(math.inf)
    error, largest = float(gap.norm() / expected.norm()), float(gap.abs().max() / expected.abs().max().clamp_min(1))
    return error, largest, timed(call, expected.device)[0], peak, error <= bound and largest <= OUTLIER_FACTOR * bound


def _call(vae: Autoencoder, direction: Direction, x: Tensor) -> Tensor:
    with torch.random.fork_rng([] if x.is_cpu else [x.device], device_type=x.device.type):
        torch.manual_seed(0)
        if direction == "encode":
            return vae.encode(x).mean
        if not (shape := vae.arch.noise_shape(direction, x.shape)):
            return vae.decode(x)
        noise = torch.randn(shape, dtype=torch.float32, device="cpu")  # Each dtype would draw other values.
        return vae._pass(direction, x, tuple(x.shape), Options(), extras=Extras(noise=noise))


def _call_diffusers(model: Any, direction: Direction, *inputs: Tensor) -> Tensor:
    result = getattr(model, direction)(*inputs)[0]
    return result if isinstance(result, Tensor) else result.mode()


def _in_diffusers(vae: Autoencoder, name: str) -> Any:
    """None if diffusers is not installed, or has no such model."""
    if importlib.util.find_spec("diffusers") is None or vae.encoder is None or vae.decoder is None:
        return None
    from .diffusers._stock import stock_twin

    return stock_twin(vae, None if os.path.lexists(name) else RECORDS.get(name))  # As in `load`, a path comes first.


@contextlib.contextmanager
def _without_tf32() -> Iterator[None]:
    """By default cuDNN convolves float32 with 10 bits of mantissa, which would hide a small fault."""
    before, torch.backends.cudnn.allow_tf32 = torch.backends.cudnn.allow_tf32, False
    try:
        yield
    finally:
        torch.backends.cudnn.allow_tf32 = before
