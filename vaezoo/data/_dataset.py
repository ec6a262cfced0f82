"""Training data from the files of `vaezoo encode`."""

import collections
import contextlib
import functools
import os
import random
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from .._errors import CheckpointError, NotFoundError, UsageError
from . import _index
from ._items import item_of, statistics_of
from ._latent_files import SUFFIX, LatentFile


class LatentDataset(torch.utils.data.Dataset[Any]):
    """Each item is a fresh, normalised float32 sample of one file's posterior: (C, H, W) or (C, T, H, W).

    It needs no model: the files carry the latent statistics. If they were encoded with `flip`, each read picks the
    picture or its mirror image at random.

    Args:
        folder: What `vaezoo encode` wrote.
        sample: False gives the mode.
        normalize: False gives raw latents.
        details: Each item is a dict that torch's default collation takes, with `latents`, `caption`, `source`,
            `original_size` (H, W), `crop` (top, left, in the resized picture), `flipped`, `start`, `frames` (without
            padding) and, if it was stored, `mask`.
    """

    def __init__(
        self, folder: str | os.PathLike[str], *, sample: bool = True, normalize: bool = True, details: bool = False
    ) -> None:
        self._folder = Path(folder).expanduser()
        self._sample, self._normalize, self._details = sample, normalize, details
        self._paths: tuple[Path, ...] = ()
        index = _index.Index(self._folder)
        self._names, self._kinds = index.names(), index.kinds
        self._kind_numbers = [kind for listing in index.listings.values() for kind in listing.kinds]
        self._sources = [source for listing in index.listings.values() for source in listing.sources]
        if not self._names:
            raise NotFoundError(f"{folder}: holds no latent files. Write them with `vaezoo encode`.")
        self._require_one_latent_space()
        if normalize:
            statistics_of(self._kinds[self._kind_numbers[0]].statistics, folder)

    @property
    def paths(self) -> tuple[Path, ...]:
        """The latent files, in order. To train on some of them, use `torch.utils.data.Subset`."""
        self._paths = self._paths or tuple(self._folder / name for name in self._names)
        return self._paths

    @functools.cached_property
    def sources(self) -> list[str]:
        """For each item, its picture or clip within the input folder."""
        return [source or name.removesuffix(SUFFIX) for name, source in zip(self._names, self._sources)]

    def __len__(self) -> int:
        return len(self._names)

    def __getitem__(self, index: int) -> Any:
        file = LatentFile(self._folder / self._names[index])
        if _index.Kind.of(file) != self._kinds[self._kind_numbers[index]]:
            with contextlib.suppress(OSError):
                (self._folder / _index.NAME).unlink()
            raise CheckpointError(
                f"{file.path}: was replaced by latents of another shape or model. Open the dataset again."
            )
        item = item_of(file, self._sample, self._normalize)
        return item if self._details else item["latents"]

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

        Pass the epoch as `seed` for a new order. All of `world_size` ranks get equally many batches, and in each step
        batches of the same size. For that, a few items of each shape are repeated, or with `drop_last` left out.
        """
        if batch_size < 1 or not 0 <= rank < world_size:
            raise UsageError("batch_size must be at least 1, and rank must be below world_size.")
        order, generator = list(range(len(self))), random.Random(seed)
        if shuffle:
            generator.shuffle(order)
        if drop_last:
            batches = [batch for batch in self._by_shape(order, batch_size) if len(batch) == batch_size]
        else:
            batches = [_share(step, rank, world_size) for step in self._by_shape(order, batch_size * world_size)]
        if shuffle:
            generator.shuffle(batches)
        return batches[rank : len(batches) // world_size * world_size : world_size] if drop_last else batches

    def _by_shape(self, order: list[int], size: int) -> Iterator[list[int]]:
        keys, groups = [(*kind.shape, kind.has_mask) for kind in self._kinds], collections.defaultdict(list)
        for index in order:
            groups[keys[self._kind_numbers[index]]].append(index)
        return (group[i : i + size] for group in groups.values() for i in range(0, len(group), size))

    def _require_one_latent_space(self) -> None:
        """Two files are of one space if they share the whole model or the encoder, or each shares one with a third."""
        first, *others = used = list(dict.fromkeys(self._kind_numbers))
        known = set(self._kinds[first].fingerprints) - {None}
        for kind in (self._kinds[number] for _ in used[:8] for number in others):
            known |= set(kind.fingerprints) - {None} if known.intersection(kind.fingerprints) else set()
        for number in others:
            kind, usual = self._kinds[number], self._kinds[first]
            if not known.intersection(kind.fingerprints) or kind.statistics != usual.statistics:
                path, other = (self._folder / self._names[i] for i in (self._kind_numbers.index(number), 0))
                raise CheckpointError(
                    f"{path}: is from the model {kind.model}, but {other} is from {usual.model}, with another "
                    "encoder or other statistics. Encode the folder again, or remove the old files."
                )


def _share(step: list[int], rank: int, world_size: int) -> list[int]:
    each = -(-len(step) // world_size)
    return [step[(rank * each + i) % len(step)] for i in range(each)]
