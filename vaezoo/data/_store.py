"""The output folder of `encode`: where each source's latent files lie, and whether they are up to date."""

import collections
import hashlib
import os
import re
import tempfile
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import IO, Any

from .._atomic import sweep
from .._errors import CheckpointError
from . import _latent_files
from ._codec import Codec
from ._latent_files import SUFFIX, Header, LatentFile

_LATER_WINDOW = re.compile(rf"(.+)\.t(\d{{8,}}){re.escape(SUFFIX)}", re.DOTALL)


class Store:
    def __init__(self, root: Path, codec: Codec, names: Iterable[str]) -> None:
        self.root, self._model = root, (codec.fingerprint, codec.encoder_fingerprint, codec.statistics)
        self._windows = collections.defaultdict[Path, set[int]](set)
        root.mkdir(parents=True, exist_ok=True)
        for folder in {(root / name).parent for name in names}:
            sweep(folder)
            for match in filter(None, map(_LATER_WINDOW.fullmatch, os.listdir(folder) if folder.is_dir() else ())):
                self._windows[folder / match[1]].add(int(match[2]))

    def path(self, name: str, start: int = 0) -> Path:
        """The whole name is kept, so that a.jpg and a.png stay apart."""
        return self.root / (name + f".t{start:08}" * bool(start) + SUFFIX)

    def scratch_file(self) -> IO[bytes]:
        """An unnamed file on the output's disk, which has room for latents where /tmp may not."""
        return tempfile.TemporaryFile(dir=self.root, prefix=".")

    def header(self, name: str, start: int = 0) -> Header | None:
        """None unless the file is there and whole."""
        try:
            file = LatentFile(self.path(name, start))
            file.tensors()
        except CheckpointError:
            return None
        return file.header

    def is_like_ours(self, header: Header, settings: dict[str, Any]) -> bool:
        """Whether it is of this encoder and these settings."""
        whole, encoder, statistics = self._model
        same_encoder = header.model_fingerprint == whole or header.encoder_fingerprint == encoder
        return same_encoder and (header.statistics, header.settings) == (statistics, settings)

    def has_all_windows(self, name: str, first: Header) -> bool:
        for start in first.later_starts:
            later = self.header(name, start)
            if not later or later != replace(
                first, start=start, size=later.size, caption=later.caption, later_starts=[]
            ):
                return False
        return True

    def recaption(self, name: str, first: Header, caption: str) -> None:
        """The first window comes last, so that a killed run is finished by the next."""
        for start in (*first.later_starts, 0):
            file = LatentFile(self.path(name, start))
            header, tensors = replace(file.header, caption=caption), {k: t.clone() for k, t in file.tensors().items()}
            del file  # Windows cannot replace a file that is mapped.
            _latent_files.write(self.path(name, start), header, tensors)

    def keep_only(self, name: str, starts: Iterable[int]) -> None:
        """Remove the source's other items, which earlier settings or an earlier, longer clip gave."""
        for start in ({0} | self._windows.get(self.root / name, set())) - set(starts):
            self.path(name, start).unlink(missing_ok=True)


def fingerprint_of(path: Path) -> str:
    digest = hashlib.sha256()
    with open(path, "rb") as file:
        while block := file.read(1 << 20):
            digest.update(block)
    return digest.hexdigest()
