"""Times, beside diffusers."""

import contextlib
import copy
import functools
import io
import math
import statistics
import tempfile
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

import vaezoo.diffusers
from vaezoo._measure import peak_memory, timed

from . import contenders, engines, measure
from .rows import Row
from .targets import OURS

TOLERANCE = {torch.float32: 1e-4, torch.bfloat16: 0.25}
TF32_TOLERANCE = 0.02
"""CUDA convolves float32 with 10 bits of mantissa by default, and the benchmark changes no flag."""


OTHERS = ("diffusers", "diffusers-channels-last", "diffusers-compiled", *engines.ENGINES)


def compare(row: Row, args: Namespace, device: torch.device, dtype: torch.dtype) -> dict[str, Any]:
    """Every contender has one untimed run at full size. The timed rounds then take them in turn."""
    vae = contenders.ours(row, device, dtype)
    x = contenders.input_of(vae, row)
    calls = {name: functools.partial(call, x) for name, call in _contenders(vae, x, row, args)}
    results: dict[str, Any] = {name: {"seconds": []} for name in calls}
    tolerance = TF32_TOLERANCE if device.type == "cuda" and dtype == torch.float32 else TOLERANCE[dtype]
    expected = None
    for name, call in calls.items():
        if name in ("diffusers", "vaezoo"):
            results[name]["peak_bytes"], y = peak_memory(call, device)
        else:
            results[name]["first_seconds"], y = timed(call, device)
        expected = y if expected is None else expected
        results[name]["difference"] = contenders.disagreement(y, expected)
        if name in OURS and results[name]["difference"] > tolerance:
            raise SystemExit(f"{row.key}: {name} differs from diffusers by {results[name]['difference']:.2g}")
    for _ in range(args.repeats):
        for name, call in calls.items():
            results[name]["seconds"].append(timed(call, device)[0])
    for result in results.values():
        result["median"] = statistics.median(result["seconds"])
    found = {"contenders": results, "ratio": results[next(iter(calls))]["median"] / results["vaezoo"]["median"]}
    if "prepacked" in calls:  # Compiling changes no product.
        best = min(results[name]["median"] for name in OURS if name in results)
        found["flops_per_second"] = measure.executed_flops(calls["prepacked"]) / best
    torch.compiler.reset()
    return found


def _contenders(vae: vaezoo.Autoencoder, x: torch.Tensor, row: Row, args: Namespace) -> Iterator[tuple[str, Any]]:
    """diffusers comes first, if it has the model. Rows that are not for serving have only it and the default call."""
    chosen = set(args.contenders if row.serving else ())
    if contenders.diffusers_has(vae):
        stock = contenders.theirs(vae)
        yield "diffusers", contenders.call(stock, row.task)
        for name, tuned in (
            ("diffusers-channels-last", contenders.channels_last),
            ("diffusers-compiled", contenders.compiled),
        ):
            if name in chosen:
                yield name, contenders.call(tuned(stock), row.task)
        if x.is_cpu and chosen & engines.ENGINES.keys():
            with tempfile.TemporaryDirectory() as folder:
                path = engines.exported(contenders.theirs(contenders.twin(vae).float()), row.task, x, Path(folder))
                opened = {name: open_(path, x.dtype) for name, open_ in engines.ENGINES.items() if name in chosen}
            yield from ((name, call) for name, call in opened.items() if call is not None)
    yield "vaezoo", contenders.call(vae, row.task)
    if chosen & {"prepacked", "compiled"}:
        packed = contenders.twin(vae).prepack()
        yield "prepacked", contenders.call(packed, row.task)
        if "compiled" in chosen:  # A shallow copy has the same layers, and so shares what they have packed.
            yield "compiled", contenders.call(copy.copy(packed).compile(), row.task)


def scaling(row: Row, args: Namespace, device: torch.device, dtype: torch.dtype) -> dict[str, Any]:
    """Our time per pixel and frame at ten times the frames, or else the pixels, over that at the row's size."""
    vae = contenders.ours(row, device, dtype)
    larger = (10 * row.size[0] - 1, *row.size[1:]) if len(row.size) == 3 else (row.size[0] * 5 // 2, row.size[1] * 4)

    def cost(size: tuple[int, ...]) -> float:
        x = contenders.input_of(vae, row._replace(size=size))
        seconds = timed(functools.partial(contenders.call(vae, row.task), x), device)[0]
        return (seconds - _attention_seconds(vae, row.task, size, device, dtype)) / math.prod(size)

    cost(row.size)
    ratios = [cost(larger) / statistics.fmean(cost(row.size) for _ in range(2)) for _ in range(args.repeats)]
    return {"larger": larger, "ratio": statistics.median(ratios)}


def _attention_seconds(
    vae: vaezoo.Autoencoder, task: str, size: tuple[int, ...], device: torch.device, dtype: torch.dtype
) -> float:
    """Of the one softmax attention, whose arithmetic is quadratic in a picture's pixels."""
    if len(size) == 3:
        return 0.0
    width = vae.arch.stage_widths("encode" if task == "encode" else "decode")[-1]
    tokens = torch.randn(1, 1, math.prod(size) // vae.spatial_factor**2, width, device=device, dtype=dtype)
    return timed(lambda: torch.nn.functional.scaled_dot_product_attention(tokens, tokens, tokens), device)[0]


def precompute(row: Row, args: Namespace, device: torch.device, dtype: torch.dtype) -> dict[str, Any]:
    """The throughput of `vaezoo encode` on JPEG files, loading the model included, over that of a bare loop."""
    from PIL import Image

    from vaezoo._cli import main
    from vaezoo._registry import DATA

    vae, batch = contenders.ours(row, device, dtype), 1 if device.type == "cpu" else 8
    count = row.batch * (1 if device.type == "cpu" else 64)
    bare = functools.partial(contenders.call(vae, "encode"), contenders.input_of(vae, row._replace(batch=batch)))
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        vaezoo.save(vae, folder / "model")
        (folder / "in").mkdir()
        for i in range(count):
            Image.open(DATA / "sample.jpg").resize((row.size[1], row.size[0])).save(folder / "in" / f"{i}.jpg")
        bare()
        commands, loops = [], []
        for run in range(args.repeats):
            command = ["encode", *(str(folder / part) for part in ("model", "in", f"out{run}")), f"--device={device}"]
            with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
                seconds, status = timed(functools.partial(main, [*command, f"--dtype={str(dtype)[6:]}"]), device)
            if status:
                raise SystemExit(f"{row.key}: the command failed")
            commands.append(seconds)
            loops.append(timed(lambda: [bare() for _ in range(count // batch)], device)[0])
    ratio = statistics.median(loops) / statistics.median(commands)
    return {"items": count, "command_seconds": commands, "loop_seconds": loops, "ratio": ratio}
