"""Decides which of the stored items came from this input, which of those have lost their source, and which are others'.

A latent file holds no path of the user's machine, only a hash of its input folder's. So the folders around the
sources are hashed and looked up. A moved folder is known by the times of its files, which a copy does not keep.
"""

import collections
import contextlib
import functools
import os
from pathlib import Path
from typing import NamedTuple

from .._overwriting import location_id
from . import _fingerprints
from ._sources import Sources, real_paths
from ._store import Entry, Store


class Label(NamedTuple):
    """What a source's latent files call it."""

    name: str
    input_id: str


class Matching:
    """Building one changes nothing, and gives the same result in every process."""

    def __init__(self, store: Store, sources: Sources) -> None:
        self._store, self._sources, self._known = store, sources, dict[Path, tuple[list[int], str]]()
        self._real_root, self._real_path = Path(os.path.realpath(sources.root)), real_paths()
        self.input_id = location_id(sources.root)
        self.labels = {path: Label(sources.name(path), self.input_id) for path in sources.files}
        self.entries = dict[Path, Entry]()
        """For each source that has one, the entry that was made from it, perhaps before it was edited."""
        self.orphans = dict[Entry, Path]()
        """This input's entries that no source has, each with the path at which its source was."""
        self.of_similar_input = list[Entry]()
        """Another input's entries that no source has, if most of that input's files are in this one too."""
        strangers = self._match_by_place()
        for input_id, entries in strangers.items():
            self._match_by_content(entries, knows_its_input=input_id is not None)

    def objections(self) -> dict[Path, str]:
        """The files that encoding would replace, and that are not its own earlier results."""
        found = dict[Path, str]()
        for path, (name, _) in self.labels.items():
            entry = self._store.served.get(name)
            if name in self._store.foreign:
                found[self._store.foreign[name]] = "is no latent file that this version of vaezoo wrote"
            elif entry is None or entry in self.orphans:
                continue
            elif self.entries.get(path) is not entry:
                found[self._store.path(name, entry.starts[0])] = f"holds the latents of another input's {entry.source}"
            elif not entry.fits:
                found[self._store.path(name, entry.starts[0])] = "holds latents of another model or other settings"
        return found

    def fingerprint(self, path: Path) -> tuple[list[int], str]:
        """A source's stat, and the hash of its content. The file is read only if no entry or earlier call has that."""
        stat, entry, known = _fingerprints.stat_of(path), self.entries.get(path), self._known.get(path)
        if entry is not None and entry.stat == stat:
            return stat, entry.fingerprint
        if known is None or known[0] != stat:
            self._known[path] = known = stat, _fingerprints.of_file(path)
        return known

    def is_made_from(self, entry: Entry, path: Path) -> bool:
        with contextlib.suppress(OSError):
            stat = _fingerprints.stat_of(path)
            return stat == entry.stat or (stat[0] == entry.stat[0] and self.fingerprint(path)[1] == entry.fingerprint)
        return False

    def is_linked(self, path: Path) -> bool:
        """True if the source is a link, or lies in a linked subfolder. Another input may then have the same file."""
        return self._real_path(path) != os.path.normpath(self._real_root / self._sources.name(path))

    def _was_moved(self, entry: Entry, path: Path) -> bool:
        """True if `path` is the very file that `entry` was made from, and no copy of it or link to it."""
        with contextlib.suppress(OSError):
            has_one_name = not entry.is_linked and not self.is_linked(path) and path.stat().st_nlink == 1
            return has_one_name and _fingerprints.stat_of(path) == entry.stat
        return False

    def _match_by_place(self) -> dict[str | None, list[Entry]]:
        """Returns the entries of the inputs that are no folder around the sources, by their `input_id`."""
        strangers = collections.defaultdict[str | None, list[Entry]](list)
        if not self._store.served:
            return strangers
        root, real_path = self._real_root, self._real_path
        by_real_path = {real_path(path): path for path in self._sources.files}
        subfolders = {Path(name).parent for name, _ in self.labels.values()}
        inner = {root / folder for subfolder in subfolders for folder in (subfolder, *subfolder.parents)}
        folders = {location_id(folder): folder for folder in (*root.parents, *inner, root)}
        walked = [root / self._sources.name(folder) for folder in self._sources.folders]
        # If a file has two entries, the one with the longer name stays: it is from the wider input.
        for entry in sorted(self._store.served.values(), key=lambda entry: -entry.name.count("/")):
            if entry.input_id is None or entry.input_id not in folders:
                strangers[entry.input_id].append(entry)
                continue
            place = folders[entry.input_id] / entry.source
            path, is_wider = by_real_path.get(real_path(place)), folders[entry.input_id] in root.parents
            if path and path not in self.entries and (is_wider or entry.name == self.labels[path].name):
                self.entries[path] = entry
                if is_wider:
                    self.labels[path] = Label(entry.name, entry.input_id)
            elif path or any(place.is_relative_to(folder) for folder in walked):
                self.orphans[entry] = self._sources.root / os.path.relpath(place, root)
        return strangers

    def _match_by_content(self, entries: list[Entry], knows_its_input: bool) -> None:
        """`entries` are those of one other input, which may be this one at its former place."""
        by_name = self._by_name
        namesakes = {entry: by_name[entry.name] for entry in entries if entry.name in by_name}
        namesakes = {entry: path for entry, path in namesakes.items() if path not in self.entries}
        same = {entry: path for entry, path in namesakes.items() if self.is_made_from(entry, path)}
        others = [entry for entry in entries if entry not in namesakes and entry.name == entry.source]
        if knows_its_input:
            is_this_input = 2 * sum(self._was_moved(entry, path) for entry, path in same.items()) > len(entries)
        else:  # Versions 1 and 2 name no input, so `entries` may be those of several. Only the namesakes can tell.
            is_this_input = 2 * len(same) >= len(namesakes) > 0
        self.entries |= {path: entry for entry, path in (namesakes if is_this_input else same).items()}
        if is_this_input and self._sources.folders == [self._sources.root]:
            self.orphans |= {entry: self._sources.root / entry.name for entry in others}
        elif 2 * len(same) > len(entries):
            self.of_similar_input += others

    @functools.cached_property
    def _by_name(self) -> dict[str, Path]:
        return {label.name: path for path, label in self.labels.items()}
