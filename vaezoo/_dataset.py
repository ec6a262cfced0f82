"""Training data from the files of `vaezoo encode`."""

import collections
import os
import random
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
from torch import Tensor

from . import _latent_files
from ._errors import CheckpointError, NotFoundError, UsageError
from ._latents import Posterior, Statistics


class LatentDataset(torch.utils.data.Dataset[Tensor]):
    """Each item is a fresh, normalised float32 sample of one file's posterior: (C, H, W) or (C, T, H, W).

    It needs no model: the files carry the latent statistics.

    Args:
        folder: What `vaezoo encode` wrote.
        sample: False gives the mode.
        normalize: False gives raw latents.

    Attributes:
        paths: The latent files, in order.
        sources: For each, its image or video within the input folder. Use it to find a caption.
    """

    def __init__(self, folder: str | os.PathLike[str], *, sample: bool = True, normalize: bool = True) -> None:
        self.paths: list[Path] = []
        self.sources: list[str] = []
        self._shapes: list[tuple[int, ...]] = []
        first = None
        for path in (p for p in _latent_files.walk(Path(folder)) if p.suffix == _latent_files.SUFFIX):
            try:
                header, shape = _latent_files.describe(path)
            except _latent_files.NotLatents:
                continue
            first = first or header
            if (header.model_fingerprint, header.statistics) != (first.model_fingerprint, first.statistics):
                raise CheckpointError(
                    f"{path}: is from the model {header.model}, but {self.paths[0]} is from {first.model}, with other "
                    "weights or statistics. Encode the folder again, or remove the old files."
                )
            self.paths.append(path)
            self.sources.append(header.source)
            self._shapes.append(shape)
        if first is None:
            raise NotFoundError(f"{folder}: holds no latent files. Write them with `vaezoo encode`.")
        if normalize and first.statistics is None:
            raise UsageError(
                f"{folder}: has no latent statistics. Encode it with --like NAME, or pass normalize=False."
            )
        self._statistics = Statistics(**first.statistics) if normalize and first.statistics else None
        self._sample = sample and first.variational

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> Tensor:
        z = _latent_files.read(self.paths[index], "mean").float()
        if self._sample:
            z = Posterior(z, _latent_files.read(self.paths[index], "logvar").float()).sample()
        return z if self._statistics is None else self._statistics.normalize(z[None])[0]

    def batches(
        self,
        batch_size: int,
        *,
        shuffle: bool = True,
        drop_last: bool = False,
        seed: int = 0,
        rank: int = 0,
        world_size: int = 1,
    ) -> Sequence[list[int]]:
        """One epoch's batches of indices, each of one shape, for a `DataLoader`'s `batch_sampler`.

        Pass the epoch as `seed` for a new order. All of `world_size` ranks get equally many batches: if needed, the
        first are repeated, or with `drop_last` the last are left out.
        """
        if batch_size < 1 or not 0 <= rank < world_size:
            raise UsageError("batch_size must be at least 1, and rank must be below world_size.")
        order, generator = list(range(len(self))), random.Random(seed)
        if shuffle:
            generator.shuffle(order)
        batches = [batch for batch in self._by_shape(order, batch_size) if len(batch) == batch_size or not drop_last]
        if shuffle:
            generator.shuffle(batches)
        each = len(batches) // world_size if drop_last else -(-len(batches) // world_size)
        return [batches[(i * world_size + rank) % len(batches)] for i in range(each)]

    def _by_shape(self, order: list[int], size: int) -> Iterator[list[int]]:
        groups = collections.defaultdict(list)
        for index in order:
            groups[self._shapes[index]].append(index)
        return (group[i : i + size] for group in groups.values() for i in range(0, len(group), size))
