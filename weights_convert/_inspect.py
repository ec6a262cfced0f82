"""`vaezoo-convert inspect`."""

import dataclasses
import json
from argparse import Namespace

import vaezoo


def run(args: Namespace) -> int:
    info = vaezoo.inspect(args.src, like=args.like, config=args.config)
    dtype = str(info.dtype).removeprefix("torch.")
    if args.json:
        print(json.dumps(dataclasses.asdict(info) | {"dtype": dtype}, indent=2))
        return 0
    time = f", {info.temporal_factor}x in time" * (info.temporal_factor > 1)
    lines = {
        "family": info.family,
        "layout": info.layout,
        "dtype": dtype,
        "size": f"{info.parameters:,} parameters, {info.size_bytes / 2**20:.1f} MiB",
        "parts": ", ".join(info.parts),
        "compression": f"{info.spatial_factor}x in space{time}, to {info.latent_channels} channels",
        "statistics": "known" if info.has_statistics else "unknown; give them with --like",
        "could be": ", ".join(info.candidates) or "no published model",
    }
    print("\n".join(f"{key + ':':13}{value}" for key, value in lines.items()))
    return 0
