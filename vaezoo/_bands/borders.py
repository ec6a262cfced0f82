"""Where the rows beyond a device's own come from: its neighbours, or the opposite edge."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


@dataclass(frozen=True)
class Borders:
    """One device's place in a picture whose `latent_rows` are shared out over `world` devices."""

    latent_rows: int = 1
    group: Any = None
    rank: int = 0
    world: int = 1

    def share(self, height: int, rank: int | None = None) -> range:
        """The rows that a rank owns of a map of this height."""
        rank = self.rank if rank is None else rank
        if self.world == 1:
            return range(height)
        start, stop = (r * self.latent_rows // self.world * (height // self.latent_rows) for r in (rank, rank + 1))
        return range(start, stop)

    def outside(self, height: int, above: int, below: int, wraps: bool) -> tuple[list[int], list[int]]:
        """The rows that exist within that distance before and after this rank's own."""
        own = self.share(height)
        before, after = (
            [row % height for row in rows if wraps or 0 <= row < height]
            for rows in (range(own.start - above, own.start), range(own.stop, own.stop + below))
        )
        return before, after

    def edge_rows(self, height: int, depth: int, rank: int | None = None) -> list[int]:
        """The rows of a rank that others may need. Those of a thin share reach past the next one."""
        own = self.share(height, rank)
        return sorted({*own[:depth], *own[-depth:]})

    def exchange(self, edges: Tensor, height: int, depth: int) -> dict[int, Tensor]:
        """Given this rank's `edge_rows`, those of every rank, by row number."""
        numbers = [self.edge_rows(height, depth, rank) for rank in range(self.world)]
        parts = self.all_gather(edges, [len(rows) for rows in numbers])
        return {row: part.narrow(-2, i, 1) for rows, part in zip(numbers, parts) for i, row in enumerate(rows)}

    def all_gather(self, x: Tensor, heights: list[int] | None = None) -> list[Tensor]:
        """Every rank's `x`. `heights` gives their numbers of rows if these differ."""
        if self.world == 1:
            return [x]
        heights = heights or [x.shape[-2]] * self.world
        parts = x.new_empty(self.world, *x.shape[:-2], max(heights), x.shape[-1])
        parts[self.rank].narrow(-2, 0, x.shape[-2]).copy_(x)
        dist.all_gather(list(parts.unbind()), parts[self.rank].clone(), group=self.group)
        return [part.narrow(-2, 0, height) for part, height in zip(parts, heights)]

    def smallest(self, value: int, device: torch.device) -> int:
        """The smallest of the ranks' values, so that all choose the same plan."""
        if self.world == 1:
            return value
        return min(int(part) for part in self.all_gather(torch.tensor([[value]], device=device)))
