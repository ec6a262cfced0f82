"""The output folder of `encode`: which latent files it holds, where they lie, and moving them out of service."""

import contextlib
import hashlib
import json
import os
import re
import tempfile
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO

from .._atomic import naming_write_errors, sweep
from .._errors import CheckpointError
from ._folders import latent_files_below
from ._latent_files import LINKED, SUFFIX, Header, LatentFile, NewerLatents, NotLatents, could_be_damaged_latents

SET_ASIDE = ".set-aside"
"""The subfolder of the items that are kept but not served. It has a folder for each version of a source."""
_FILE_NAME = re.compile(rf"(.+?)(?:\.t(\d{{8,}}))?{re.escape(SUFFIX)}", re.DOTALL)


@dataclass(slots=True, eq=False)
class Entry:
    """The latent files of one source, with as little of their header as a folder of millions can afford to hold."""

    name: str
    """The first file's path within the folder, without its suffix."""
    starts: list[int]
    source: str
    input_id: str | None
    fingerprint: str
    stat: list[int]
    is_linked: bool
    """Whether its source was reached through a link."""
    version_id: str
    """Of the source's content, the model and the settings."""
    fits: bool
    """Whether it is of this run's encoder and settings."""


class Store:
    """Building one reads every header, and changes nothing. `fits` judges a header as `Entry.fits` says."""

    def __init__(self, root: Path, fits: Callable[[Header], bool]) -> None:
        self.root, self._fits = root, fits
        self.foreign = dict[str, Path]()
        """By the name of the source whose place it takes, each file that is no latent file of this release."""
        self._starts = dict[str, set[int]]()
        self.served = self._scan(root)
        versions = sorted((root / SET_ASIDE).iterdir()) if (root / SET_ASIDE).is_dir() else []
        self.aside = [entry for folder in versions for entry in self._scan(folder).values()]

    def prepare(self, names: Iterable[str]) -> None:
        with naming_write_errors(self.root):
            self.root.mkdir(parents=True, exist_ok=True)
        for folder in {(self.root / name).parent for name in names}:
            sweep(folder)

    def path(self, name: str, start: int = 0, folder: Path | None = None) -> Path:
        """The whole name is kept, so that a.jpg and a.png stay apart."""
        return (folder or self.root) / (name + f".t{start:08}" * bool(start) + SUFFIX)

    def paths(self, name: str) -> list[Path]:
        """All that lay in a source's places when the folder was read."""
        return [self.path(name, start) for start in sorted(self._starts.get(name, ()))]

    def aside_folder(self, entry: Entry) -> Path:
        return self.root / SET_ASIDE / entry.version_id

    def scratch_file(self) -> IO[bytes]:
        """An unnamed file on the output's disk, which has room for latents where /tmp may not."""
        return tempfile.TemporaryFile(dir=self.root, prefix=".")

    def whole_first_file(self, entry: Entry, folder: Path) -> LatentFile | None:
        """None unless all the windows of `entry` are in `folder`, undamaged."""
        with contextlib.suppress(CheckpointError):
            first = LatentFile(self.path(entry.name, 0, folder))
            first.tensors()
            for start in first.header.later_starts:
                later = LatentFile(self.path(entry.name, start, folder))
                later.tensors()
                if later.header != replace(first.header, start=start, size=later.header.size, later_starts=[]):
                    return None
            return first if version_id(first.header) == entry.version_id else None
        return None

    def set_aside(self, entry: Entry) -> None:
        for start in entry.starts:
            target = self.path(entry.name, start, self.aside_folder(entry))
            # Another process on the same folder may have been first.
            with naming_write_errors(target), contextlib.suppress(FileNotFoundError):
                target.parent.mkdir(parents=True, exist_ok=True)
                os.replace(self.path(entry.name, start), target)

    def discard_aside(self, entry: Entry) -> None:
        for start in entry.starts:
            self.path(entry.name, start, self.aside_folder(entry)).unlink(missing_ok=True)
        with contextlib.suppress(OSError):  # It stops at the first folder that holds something.
            os.removedirs(self.path(entry.name, 0, self.aside_folder(entry)).parent)

    def keep_only(self, name: str, starts: Iterable[int]) -> None:
        """Remove the source's other windows, which earlier settings or an earlier, longer clip gave."""
        for start in self._starts.get(name, set()) - set(starts):
            self.path(name, start).unlink(missing_ok=True)

    def _scan(self, folder: Path) -> dict[str, Entry]:
        entries = dict[str, Entry]()
        for path, name, start in _named_files(folder):
            if folder == self.root:
                self._starts.setdefault(name, set()).add(start)
            try:
                header = LatentFile(path).header
            except CheckpointError as error:
                is_damaged = not isinstance(error, NotLatents | NewerLatents) and could_be_damaged_latents(path)
                if folder == self.root and not is_damaged and path.exists():
                    self.foreign[name] = path
                continue
            entry = entries.setdefault(name, _entry_of(name, header))
            entry.starts.append(start)
            entry.fits &= self._fits(header)
        return entries


def _entry_of(name: str, header: Header) -> Entry:
    return Entry(
        name=name,
        starts=[],
        source=header.source,
        input_id=header.input_id,
        fingerprint=header.source_fingerprint,
        stat=header.source_stat[:3],
        is_linked=header.source_stat[3:] == LINKED,
        version_id=version_id(header),
        fits=True,
    )


def _named_files(folder: Path) -> Iterator[tuple[Path, str, int]]:
    for path in latent_files_below(folder):
        if match := _FILE_NAME.fullmatch(path.relative_to(folder).as_posix()):
            yield path, match[1], int(match[2] or 0)


def version_id(header: Header) -> str:
    made_of = [header.source_fingerprint, header.mask_fingerprint, header.model_fingerprint, header.settings]
    return hashlib.sha256(json.dumps(made_of, sort_keys=True).encode()).hexdigest()[:16]
