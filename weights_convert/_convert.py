"""`vaezoo-convert convert`."""

from argparse import Namespace
from typing import Any

import torch

import vaezoo


def run(args: Namespace) -> int:
    target = args.dst.expanduser()
    occupied = (
        any(not file.name.endswith(".partial") for file in target.iterdir()) if target.is_dir() else target.exists()
    )
    if occupied and not args.force:
        raise vaezoo.UsageError(f"{args.dst}: exists already. Pass --force to overwrite it.")
    dtype: Any = getattr(torch, args.dtype) if args.dtype else "auto"
    vaezoo.save(vaezoo.load(args.src, dtype=dtype, like=args.like, config=args.config, ema=args.ema), target, args.to)
    print(f"wrote {args.dst} in the {args.to} layout")
    return 0
