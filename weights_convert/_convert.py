"""`vaezoo-convert convert`."""

from argparse import Namespace
from typing import Any

import torch

import vaezoo


def run(args: Namespace) -> int:
    target = args.dst.expanduser()
    outputs = [file for file in target.iterdir() if not file.name.startswith(".")] if target.is_dir() else [target]
    vaezoo.check_outputs(outputs, models=[args.src], force=args.force)
    dtype: Any = getattr(torch, args.dtype) if args.dtype else "auto"
    vaezoo.save(vaezoo.load(args.src, dtype=dtype, like=args.like, config=args.config, ema=args.ema), target, args.to)
    print(f"wrote {args.dst} in the {args.to} layout")
    return 0
