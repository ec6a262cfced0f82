"""Sharing a folder's work under torchrun."""

import datetime
import os
from collections.abc import Sequence
from typing import TypeVar

import torch
import torch.distributed as dist

T = TypeVar("T")


class Ranks:
    def __init__(self) -> None:
        self.rank, self.world = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
        self._joined = self.world > 1 and "MASTER_ADDR" in os.environ
        if self._joined:  # Ranks with long clips finish long after the others.
            dist.init_process_group("gloo", timeout=datetime.timedelta(days=30))

    def share(self, items: Sequence[T]) -> Sequence[T]:
        """Pass all items, done or not: which are done changes while the ranks start."""
        return items[self.rank :: self.world]

    def finish(self, counts: list[int], line: str) -> list[int]:
        """Print the sums once. Waiting for all matters, since torchrun kills the rest when one exits with an error."""
        total = torch.tensor(counts)
        if self._joined:
            dist.all_reduce(total)
        if self.rank == 0 or not self._joined:
            print(line.format(*total.tolist()), flush=True)
        if self._joined:
            dist.barrier()
            dist.destroy_process_group()
        return total.tolist()
