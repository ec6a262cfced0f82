"""Measure vaezoo beside diffusers, at the published widths."""

import argparse
import gc
import json
import re
from pathlib import Path

import torch

from tests import fake_gpu

from . import allocator, gradients, host, measure, memory, regions, report, small_cards, speed, targets, traffic
from .rows import SIMULATED, rows

RUNNERS = {
    "scaling": speed.scaling,
    "precompute": speed.precompute,
    "traffic": traffic.measure,
    "overhead": traffic.measure,
    "tiles": traffic.measure,
    "upscaling": allocator.upscaling,
    "length": allocator.by_length,
    "memory": memory.bounded,
    "peaks": allocator.peaks,
    "card": small_cards.on_its_card,
    "gradients": gradients.within_budget,
    "region": regions.share_of_work,
    "step": gradients.step,
    "calls": host.calls,
    "host": host.seconds,
    "planning": host.planning,
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("--quick", action="store_true", help="small sizes, and nothing that has to be compiled or exported")
    add("--rows", default="", metavar="REGEX", help="only the rows whose key matches, as in speed/qwen")
    add("--list", action="store_true", help="print the rows' keys")
    add("--device", type=torch.device, default="cuda" if fake_gpu.is_active() else "cpu")
    add("--dtype", choices=["float32", "bfloat16"], help="default: both, if the device has bfloat16")
    add("--repeats", type=int, default=3)
    add("--contenders", nargs="*", choices=[*speed.OURS, *speed.OTHERS], help="beside diffusers and our default call")
    output = "simulated.json" if fake_gpu.is_active() else "benchmark.json"
    add("--json", type=Path, default=Path("runs", output), help="rows already there are kept or replaced")
    args = parser.parse_args()
    if args.contenders is None:
        args.contenders = ["prepacked"] if args.quick else [*speed.OURS, *speed.OTHERS]
    offered = SIMULATED if fake_gpu.is_active() else rows(args.device.type == "cuda", args.quick)
    chosen = [row for row in offered if re.search(args.rows, row.key)]
    if not chosen or args.repeats < 1:
        parser.error("no row matches; see --list" if not chosen else "--repeats must be at least 1")
    if args.list:
        print("\n".join(row.key for row in chosen))
        return
    if args.device.type == "cuda" and not torch.cuda.is_available():
        parser.error("there is no CUDA device")
    machine = measure.machine(args.device)
    results = json.loads(args.json.read_text()) if args.json.exists() else {"machine": machine, "rows": {}}
    if results["machine"] != machine:
        parser.error(f"{args.json} is of another machine or version; choose another --json")
    args.json.parent.mkdir(parents=True, exist_ok=True)
    for name in [args.dtype] if args.dtype else ["float32", "bfloat16"][: 1 + machine["bfloat16"]]:
        dtype = getattr(torch, name)
        limits = results.setdefault("limit_flops", {})  # The best of all runs, as a busy machine only lowers it.
        rate = 0 if fake_gpu.is_active() else measure.best_rate(args.device, dtype)
        limits[name] = max(limits.get(name, 0), rate)
        timed = [row for row in chosen if row.section in ("speed", "decoding", "quick")]
        for row in chosen if name == "float32" or args.dtype else timed:
            found = RUNNERS.get(row.section, speed.compare)(row, args, args.device, dtype)
            result = results["rows"][f"{row.key}/{name}"] = row._asdict() | {"dtype": name} | found
            args.json.write_text(json.dumps(results, indent=1) + "\n")
            missed = "; ".join(targets.misses(result, limits[name], args.device.type == "cpu"))
            print(
                f"{row.key}/{name}: {found['ratio']:.2f}" + f" (short of its targets: {missed})" * bool(missed),
                flush=True,
            )
            gc.collect()
    print("\n".join(report.tables(results).values()))


main()
