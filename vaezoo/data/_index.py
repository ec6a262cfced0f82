"""What a folder of latent files holds, remembered in one hidden file so that opening reads no headers.

The index is only a cache. If it is missing, damaged or cannot be written, the headers are read again.
"""

import contextlib
import json
import os
import time
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from .._errors import NotFoundError
from ._folders import is_hidden, walk
from ._latent_files import SUFFIX, LatentFile, NotLatents

NAME = ".vaezoo-index"
VERSION = 2
MOST_CHECKED = 20_000
"""Up to this many files, each one's size and time are checked.

Above it, only those in folders whose time has changed.
"""


class Kind(NamedTuple):
    """What items must share in order to go into one batch, and into one dataset."""

    shape: list[int]
    has_mask: bool
    model: str
    fingerprints: list[str | None]
    statistics: dict[str, Any] | None

    @classmethod
    def of(cls, file: LatentFile) -> "Kind":
        header = file.header
        fingerprints = [header.model_fingerprint, header.encoder_fingerprint]
        return cls(list(file.shape), "mask" in file, header.model, fingerprints, header.statistics)


class Listing(NamedTuple):
    """One folder. The last four have an entry for each latent file, in order."""

    changed: int | None
    """The folder's time. None if a change within the same tick of the clock could still follow."""
    subfolders: list[Any]
    names: list[str]
    stamps: list[int]
    kinds: list[int]
    sources: list[str | None]
    """None where it is the file's own path without the suffix, as it usually is."""


class Index:
    def __init__(self, root: Path) -> None:
        self._root, self.listings = root, dict[str, Listing]()
        self.kinds, self._old = _read(root / NAME)
        self._numbers = {json.dumps(kind): i for i, kind in enumerate(self.kinds)}
        self._trusts_folders = sum(len(listing.names) for listing in self._old.values()) > MOST_CHECKED
        if root.is_dir():
            # Made before the folder's time is taken, and later written in place: either would change that time.
            with contextlib.suppress(OSError):
                (root / NAME).open("ab").close()
            walk(root, self._visit)
        self.listings = dict(sorted(self.listings.items(), key=lambda entry: entry[0].split("/")))
        with contextlib.suppress(OSError):
            if not any(listing.names for listing in self.listings.values()):
                (root / NAME).unlink()
            elif self.listings != self._old:
                (root / NAME).write_bytes(zlib.compress(json.dumps([VERSION, self.kinds, self.listings]).encode(), 1))

    def names(self) -> list[str]:
        """Of all latent files, within the folder."""
        return [prefix + name for prefix, listing in self.listings.items() for name in listing.names]

    def _visit(self, folder: Path) -> Iterator[tuple[str, bool]]:
        prefix = "".join(f"{part}/" for part in folder.relative_to(self._root).parts)
        old, changed = self._old.get(prefix), folder.stat().st_mtime_ns
        if old is None or old.changed != changed or not self._trusts_folders:
            tick = 20_000_000 if changed % 10**9 else 2 * 10**9  # Some file systems count in seconds.
            old = self._list(folder, prefix, old, changed if time.time_ns() - changed > tick else None)
        self.listings[prefix] = old
        return ((name, is_link) for name, is_link in old.subfolders if (folder / name).is_dir())

    def _list(self, folder: Path, prefix: str, old: Listing | None, changed: int | None) -> Listing:
        new, known = Listing(changed, [], [], [], [], []), {name: i for i, name in enumerate(old.names if old else ())}
        for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
            if entry.is_dir() and not is_hidden(entry.name):
                new.subfolders.append([entry.name, entry.is_symlink()])
            elif entry.name.endswith(SUFFIX) and not is_hidden(entry.name):
                if entry.is_symlink() and not entry.is_file():
                    raise NotFoundError(f"{entry.path}: is a link to a file that does not exist. Mend or remove it.")
                status, i = entry.stat(), known.get(entry.name)
                stamp = (status.st_ctime_ns + status.st_mtime_ns + status.st_size) % (1 << 48)
                with contextlib.suppress(NotLatents):
                    if old is not None and i is not None and old.stamps[i] == stamp:
                        kind, source = old.kinds[i], old.sources[i]
                    else:
                        kind, source = self._describe(entry.path, prefix + entry.name)
                    new.names.append(entry.name)
                    new.stamps.append(stamp)
                    new.kinds.append(kind)
                    new.sources.append(source)
        return new

    def _describe(self, path: str, name: str) -> tuple[int, str | None]:
        file = LatentFile(path)
        kind, source = Kind.of(file), file.header.source
        if (number := self._numbers.setdefault(json.dumps(kind), len(self.kinds))) == len(self.kinds):
            self.kinds.append(kind)
        return number, None if source + SUFFIX == name else source


def _read(path: Path) -> tuple[list[Kind], dict[str, Listing]]:
    with contextlib.suppress(OSError, zlib.error, ValueError, TypeError, AttributeError):
        version, kinds, listings = json.loads(zlib.decompress(path.read_bytes()))
        if version == VERSION:
            return [Kind(*kind) for kind in kinds], {prefix: Listing(*listing) for prefix, listing in listings.items()}
    return [], {}
