"""Keeps the served items in step with the sources, without encoding: sets items aside, and brings them back."""

import contextlib
import os
import threading
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from . import _fingerprints, _latent_files
from ._latent_files import Header, LatentFile
from ._matching import Matching
from ._pixels import needs_correction
from ._report import Report
from ._sizing import random_position
from ._sources import Sources
from ._store import Entry, Store


class Reuse:
    """For one process, which takes the sources in `share`. It writes what it does into `report`."""

    def __init__(self, store: Store, matching: Matching, sources: Sources, share: list[Path], report: Report) -> None:
        self._store, self._matching, self._sources, self._report = store, matching, sources, report
        self._share, self._lock = share, threading.Lock()
        self._outdated = dict[Path, Entry]()
        """The entries of the sources that were edited."""
        self._spare = dict[str, list[Entry]]()
        """By the fingerprint of their content, the entries that a source with no item may take."""
        self._aside = dict[Entry, tuple[Path, str]]()
        """What this run has set aside, with the source and the reason."""

    def set_aside_stale_items(self, takes_leftovers: bool, parallel_map: Callable[..., Any]) -> None:
        """Comes before any write, so that sources can swap names. One process of all `takes_leftovers`."""
        matching, share = self._matching, set(self._share)
        doubtful = {path: entry for path, entry in matching.entries.items() if not _has_stat(path, entry.stat)}
        own = [path for path in doubtful if path in share]
        for path, is_same in zip(own, parallel_map(matching.is_made_from, map(doubtful.get, own), own)):
            if is_same:
                del doubtful[path]
            else:
                self._outdated[path] = doubtful[path]
                self._set_aside(doubtful[path], path, "its source was changed")
        heirs = self._heirs()
        for entry, path in matching.orphans.items():
            if heirs[entry] in share if entry in heirs else takes_leftovers:
                absent = "its source is gone" if not os.path.lexists(path) else "its source is no longer used"
                reason = self._sources.ignored.get(path)
                self._set_aside(entry, path, f"its source {reason}" if reason else absent)
        for entry in (*self._store.aside, *doubtful.values(), *matching.orphans):
            if entry.fits:
                self._spare.setdefault(entry.fingerprint, []).append(entry)

    def serve(self, path: Path, about: dict[str, Any]) -> bool:
        """Serve stored latents for the source, if any fit. `about` has the header's fields that describe the source."""
        own = self._matching.entries.get(path)
        if (
            own is not None
            and own.fits
            and path not in self._outdated
            and self._take(own, self._store.root, path, about)
        ):
            return True
        while (entry := self._next_spare(about)) is not None:
            # Another process may not have moved it yet, or may move it now.
            folders = (self._store.root, self._store.aside_folder(entry))
            if any(self._take(entry, folder, path, about) for folder in folders):
                self._report.restored.append(path)
                self._discard(entry)
                return True
        return False

    def withdraw(self, path: Path, reason: str) -> None:
        """Stop serving the items of a source that cannot be used."""
        if (entry := self._outdated.pop(path, None) or self._matching.entries.get(path)) is not None:
            self._set_aside(entry, path, reason)

    def finish(self) -> None:
        self._report.set_aside |= dict(self._aside.values())

    def _heirs(self) -> dict[Entry, Path]:
        """For an orphan, the source that takes its place or its content. That source's process deals with it."""
        matching, heirs = self._matching, dict[Entry, Path]()
        sizes = {entry.stat[0] for entry in matching.orphans}
        by_content = {entry.fingerprint: entry for entry in matching.orphans}
        for path, (name, _) in matching.labels.items() if sizes else ():
            with contextlib.suppress(OSError):
                could_be_renamed = path not in matching.entries and path.stat().st_size in sizes
                if could_be_renamed and (entry := by_content.get(matching.fingerprint(path)[1])):
                    heirs.setdefault(entry, path)
            if (entry := self._store.served.get(name)) in matching.orphans:
                heirs[entry] = path
        return heirs

    def _next_spare(self, about: dict[str, Any]) -> Entry | None:
        with self._lock:
            entries = self._spare.get(about["source_fingerprint"], [])
            entries.sort(key=lambda entry: entry.name == about["source"])
            return entries.pop() if entries else None

    def _take(self, entry: Entry, folder: Path, path: Path, about: dict[str, Any]) -> bool:
        store, first = self._store, self._store.whole_first_file(entry, folder)
        content = ("source_fingerprint", "mask_fingerprint")
        if (
            first is None
            or any(getattr(first.header, key) != about[key] for key in content)
            or _was_misread(first, path)
        ):
            return False
        old, is_in_place = first.header, (folder, entry.name) == (store.root, about["source"])
        del first  # Windows cannot replace a file that is mapped.
        # A source that was only touched costs no write.
        if not is_in_place or replace(old, **about) != replace(old, source_stat=about["source_stat"]):
            for start in (*old.later_starts, 0):  # The first window lists the others, so it comes last.
                _relabel(store.path(entry.name, start, folder), store.path(about["source"], start), about)
        store.keep_only(about["source"], [0, *old.later_starts])
        if is_in_place and old.caption != about["caption"]:
            self._report.recaptioned.append(path)
        return True

    def _set_aside(self, entry: Entry, path: Path, reason: str) -> None:
        if entry not in self._aside:
            self._store.set_aside(entry)
        self._aside[entry] = path, reason

    def _discard(self, entry: Entry) -> None:
        self._store.discard_aside(entry)
        self._aside.pop(entry, None)


def _has_stat(path: Path, stat: list[int]) -> bool:
    with contextlib.suppress(OSError):
        return _fingerprints.stat_of(path) == stat
    return False


def _relabel(old: Path, new: Path, about: dict[str, Any]) -> None:
    file = LatentFile(old)
    header: Header = file.header
    tensors = {name: tensor.clone() for name, tensor in file.tensors().items()}
    del file
    if header.settings.get("crop") == "random" and header.source != about["source"]:
        header = replace(header, crop_position=header.crop_position or random_position(header.source))
    _latent_files.write(new, replace(header, **about), tensors)


def _was_misread(file: LatentFile, source: Path) -> bool:
    """The writers of versions 1 and 2 laid a masked picture over white, and got the pixels of some clips wrong."""
    if file.version >= 3:
        return False
    is_transparent = "mask" in file and bool(file.tensors()["mask"].min() < 0.999)
    return is_transparent or (len(file.shape) == 4 and needs_correction(source))
