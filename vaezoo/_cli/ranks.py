"""The processes that torchrun starts."""

import contextlib
import datetime
import os
from collections.abc import Iterator

import torch.distributed as dist


def rank_and_world() -> tuple[int, int]:
    return int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))


@contextlib.contextmanager
def joined(backend: str) -> Iterator[bool]:
    """Yield whether there are others.

    All leave together, since torchrun kills the rest when one exits with an error.
    """
    if rank_and_world()[1] == 1 or "MASTER_ADDR" not in os.environ:
        yield False
        return
    dist.init_process_group(
        backend, timeout=datetime.timedelta(days=30)
    )  # Ranks with long clips finish long after the others.
    yield True
    dist.barrier()
    dist.destroy_process_group()
