"""`vaezoo encode`."""

import collections
from argparse import Namespace
from typing import Any

import torch.distributed as dist

from .._kernels.cpu.pages import keep_freed_memory
from ..data._encoding import encode, update_index
from ..data._report import counts_of, summary
from . import ranks
from .report import printable
from .running import MODEL_OPTIONS, READING_OPTIONS, SIZING_OPTIONS, picked, print_failure


def run(args: Namespace) -> int:
    rank, world = ranks.rank_and_world()
    own = ("flip", "mask", "stride", "min_frames", "trim", "batch_size", "workers", "exclude", "force")
    options = picked(args, *MODEL_OPTIONS, *SIZING_OPTIONS, *READING_OPTIONS, *own)
    keep_freed_memory()
    with ranks.joined("gloo") as together:
        report = encode(
            args.model,
            args.input,
            args.output,
            **options,
            rank=rank,
            world_size=world,
            progress=rank == 0,
            on_failure=print_failure,
        )
        shares: list[Any] = [counts_of(report)] * (world if together else 1)
        if together:
            dist.all_gather_object(shares, counts_of(report))
        counts = sum(shares, collections.Counter[str]())
        if together and rank == 0:
            update_index(args.output, counts["written"] + counts["skipped"])
        if rank == 0 or not together:
            print(printable(summary(counts)), flush=True)
    return int(counts["failed"] > 0)
