"""What a warm decode on a GPU costs the host: its Python calls, and its time with kernels that do nothing."""

import contextlib
import functools
import statistics
import sys
import time
from argparse import Namespace
from collections.abc import Callable, Iterator
from pathlib import Path
from types import FrameType
from typing import Any
from unittest import mock

import diffusers
import einops
import torch
from torch import Tensor

import vaezoo

from . import contenders
from .rows import Row

_COUNTED = tuple(str(Path(package.__file__ or "").parent) for package in (vaezoo, diffusers, einops, torch.nn))


def calls(row: Row, *_: Any) -> dict[str, Any]:
    """Of Python and built-in functions, made from the two libraries, einops or `torch.nn`. On the meta device."""
    vae = contenders.ours(row, "meta", torch.bfloat16)
    z, models = contenders.input_of(vae, row), {"vaezoo": vae, "diffusers": contenders.theirs(vae)}
    with vaezoo.backend("triton"):
        found = {name: _calls_in(functools.partial(contenders.call(m, "decode"), z)) for name, m in models.items()}
    return found | {"ratio": found["vaezoo"]}


def _calls_in(decode: Callable[[], object]) -> int:
    callers = []

    def note(frame: FrameType, event: str, _: object) -> None:
        if event in ("call", "c_call") and (caller := frame if event == "c_call" else frame.f_back):
            callers.append(caller.f_code.co_filename)

    for _ in range(2):
        decode()
    sys.setprofile(note)
    try:
        decode()
    finally:
        sys.setprofile(None)
    return sum(file.startswith(_COUNTED) for file in callers)


def seconds(row: Row, args: Namespace, *_: Any) -> dict[str, Any]:
    """At full depth and length, but so narrow and small that the operators which still run cost about a launch."""
    vae = contenders.narrowed(row, 16, "cpu", torch.float32)
    z = contenders.input_of(vae, row)[..., :2, :2].contiguous()
    decoders = {
        "diffusers": contenders.call(contenders.theirs(vae), "decode"),
        "vaezoo": contenders.call(vae, "decode"),
    }
    times: dict[str, list[float]] = {name: [] for name in decoders}
    with _stubbed_kernels(), vaezoo.backend("triton"):
        for _round in range(2 + 10 * args.repeats):
            for name, decode in decoders.items():
                start = time.perf_counter()
                decode(z)
                times[name].append(time.perf_counter() - start)
    found = {name: statistics.median(rounds[2:]) for name, rounds in times.items()}
    return found | {"ratio": found["vaezoo"] / found["diffusers"]}


@contextlib.contextmanager
def _stubbed_kernels() -> Iterator[None]:
    """A convolution only allocates its result, and a Triton kernel only binds its arguments, as for an H100."""
    from triton.backends.compiler import GPUTarget
    from triton.compiler import make_backend
    from triton.runtime import jit

    from vaezoo._kernels import triton as kernels
    from vaezoo._kernels.triton import self_check

    @functools.cache
    def binder(kernel: Any) -> Any:
        backend = make_backend(GPUTarget("cuda", 90, 32))
        return jit.create_function_from_signature(kernel.signature, kernel.params, backend)

    def launch(kernel: Any, *arguments: Any, grid: Any, warmup: bool, **constants: Any) -> None:
        hash(tuple(binder(kernel)(*arguments, **constants)[1]))

    with (
        torch.library._scoped_library("aten", "IMPL") as library,
        mock.patch.object(jit.JITFunction, "run", launch),
        mock.patch.object(kernels, "runs_on", lambda device: True),
        mock.patch.object(self_check, "_passed", mock.MagicMock(__contains__=lambda *_: True)),
    ):
        library.impl("convolution", _blank_convolution, "CPU")
        threads = torch.get_num_threads()
        torch.set_num_threads(1)
        try:
            yield
        finally:
            torch.set_num_threads(threads)


def _blank_convolution(x: Tensor, weight: Tensor, bias: Any, *geometry: Any) -> Tensor:
    stride, padding, _, transposed, _, groups = geometry
    axes = zip(x.shape[2:], weight.shape[2:], stride * 3, padding * 3)
    sides = [(n - 1) * s - 2 * p + k if transposed else (n + 2 * p - k) // s + 1 for n, k, s, p in axes]
    channels = weight.shape[1] * groups if transposed else len(weight)
    if x.stride(1) == 1:
        return x.new_empty(len(x), *sides, channels).movedim(-1, 1)
    return x.new_empty(len(x), channels, *sides)
