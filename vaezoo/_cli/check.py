"""`vaezoo check`."""

import json
import math
from argparse import Namespace

import torch

from .. import _checking
from .._checking import Finding
from .._kernels.select import why_without_c
from .._loading import computing_device, load
from .._registry import DATA
from ..data._options import MAX_SIDE, require_count
from ..data._pixels import read
from .report import mebibytes, printable, table


def run(args: Namespace) -> int:
    require_count(MAX_SIDE, size=args.size)
    device = computing_device(args.device)
    vae = load(args.model, like=args.like, device=device)
    photograph = read(args.photograph or DATA / "sample.jpg", frames=1, channels=vae.pixel_channels).squeeze(1)
    inputs = _checking.inputs_from(vae, photograph, args.size)
    findings = list(_checking.check(vae, args.model, inputs, getattr(torch, args.dtype)))
    reference = str(_checking.reference_dtype(device)).removeprefix("torch.")
    ok = all(finding.ok for finding in findings)
    without_c = why_without_c() if device.type == "cpu" else None
    if args.json:
        rows = [{k: None if v == math.inf else v for k, v in finding._asdict().items()} for finding in findings]
        about = {"model": args.model, "device": str(device), "dtype": args.dtype, "reference": reference}
        print(json.dumps(about | {"without_c": without_c, "ok": ok, "results": rows}, indent=2))
    else:
        print(printable(f"{args.model} on {device} in {args.dtype}, against the plain formulas in {reference}"))
        print(table([["input", "call", "backend", "error", "largest", "time", "peak", ""], *map(_row, findings)]))
        if without_c:
            print(printable(without_c))
        print("\n".join(_verdict(findings)))
    return 0 if ok else 1


def _row(f: Finding) -> list[str]:
    figures = [f"{f.error:.1e}", f"{f.largest:.1e}", f"{f.seconds:.3f} s", mebibytes(f.peak_bytes)]
    return [f.input, f.direction, f.backend, *figures, "ok" if f.ok else f"wrong {f.problem}"]


def _verdict(findings: list[Finding]) -> list[str]:
    lines = []
    for theirs in (finding for finding in findings if finding.backend == "diffusers"):
        usual = findings[findings.index(theirs) - 1]  # The last backend is the device's default.
        nearer = "diffusers" if theirs.error < usual.error else f"vaezoo's {usual.backend} backend"
        lines.append(f"{theirs.input}, {theirs.direction}: {nearer} is nearer")
    if wrong := sorted({finding.backend for finding in findings if not finding.ok}):
        return [*lines, f"they differ: the results of {' and '.join(wrong)} are not those of the reference"]
    return [*lines, "they agree"]
