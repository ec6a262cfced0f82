"""Times, beside diffusers."""

import contextlib
import functools
import io
import math
import statistics
import tempfile
from argparse import Namespace
from pathlib import Path
from typing import Any

import torch

import vaezoo
from vaezoo._measure import peak_memory, timed

from . import contenders, measure
from .rows import Row

TOLERANCE = {torch.float32: 1e-4, torch.bfloat16: 0.25}
TF32_TOLERANCE = 0.02
"""CUDA convolves float32 with 10 bits of mantissa by default, and the benchmark changes no flag."""


def compare(row: Row, args: Namespace, device: torch.device, dtype: torch.dtype) -> dict[str, Any]:
    vae = contenders.ours(row, device, dtype)
    x, plain = contenders.input_of(vae, row), contenders.theirs(vae)
    models = {"diffusers": plain, "vaezoo": vae}
    tuned = {"channels-last": contenders.channels_last, "compiled": contenders.compiled}
    models |= {name: tuned[name](plain) for name in args.tuned if row.section in ("speed", "quick")}
    calls = {name: functools.partial(contenders.call(model, row.task), x) for name, model in models.items()}
    results: dict[str, Any] = {name: {"seconds": []} for name in calls}
    tolerance = TF32_TOLERANCE if device.type == "cuda" and dtype == torch.float32 else TOLERANCE[dtype]

    # The CPU tunes nothing by shape, so a corner of a large input warms it up. A compiler needs the real shape.
    side = 2 if row.task == "decode" else 2 * vae.spatial_factor
    corner = x[..., :side, :side] if device.type == "cpu" and row.section in ("speed", "training") else x
    for name, call in calls.items():
        results[name]["warm_up"] = timed(functools.partial(call.func, x if name == "compiled" else corner), device)[0]
    flops = None
    if row.task != "train":  # Recording the allocations of many bands takes time, so ours get a run of their own.
        results["vaezoo"]["peak_bytes"], flops = peak_memory(lambda: measure.executed_flops(calls["vaezoo"]), device)
    expected = None
    for _ in range(args.repeats):
        for name, call in calls.items():
            result, run = results[name], functools.partial(timed, call, device)
            if "peak_bytes" in result:
                seconds, y = run()
            else:
                result["peak_bytes"], (seconds, y) = peak_memory(run, device)
            expected = y if expected is None else expected
            result["difference"] = contenders.disagreement(y, expected)
            if result["difference"] > tolerance:
                raise SystemExit(f"{row.key}: {name} differs from diffusers by {result['difference']:.2g}")
            result["seconds"].append(seconds)
    for result in results.values():
        result["median"] = statistics.median(result["seconds"])
        result["spread"] = (max(result["seconds"]) - min(result["seconds"])) / result["median"]
    if "compiled" in results:
        results["compiled"]["compile_seconds"] = results["compiled"]["warm_up"] - results["compiled"]["median"]
        torch.compiler.reset()
    own, others = results["vaezoo"]["median"], [r["median"] for name, r in results.items() if name != "vaezoo"]
    found = {"contenders": results, "ratio": results["diffusers"]["median"] / own, "ratio_to_best": min(others) / own}
    if flops is not None:
        found["flops_per_second"] = flops / own
    return found


def scaling(row: Row, args: Namespace, device: torch.device, dtype: torch.dtype) -> dict[str, Any]:
    """Our time per pixel and frame at ten times the frames, or else the pixels, over that at the row's size."""
    vae = contenders.ours(row, device, dtype)
    larger = (10 * row.size[0] - 1, *row.size[1:]) if len(row.size) == 3 else (row.size[0] * 5 // 2, row.size[1] * 4)

    def cost(size: tuple[int, ...]) -> float:
        x = contenders.input_of(vae, row._replace(size=size))
        seconds = timed(functools.partial(contenders.call(vae, row.task), x), device)[0]
        return (seconds - _attention_seconds(vae, row.task, size, device, dtype)) / math.prod(size)

    cost(row.size)
    ratios = [2 * cost(larger) / (cost(row.size) + cost(row.size)) for _ in range(args.repeats)]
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
