"""Which files a run trains on and which it scores, with a record by which a resumed run notices any change."""

import contextlib
from argparse import Namespace
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from .._errors import MediaError
from .._overwriting import is_stamped
from ..data import _fingerprints, _pixels, _sources
from ..data._companions import PICTURE_REASONS
from ..data._media import VIDEOS

Record = dict[str, list[Any]]
"""By its name, each file's size, modification time, change time and hash. Older states have the size alone."""
_ENDINGS_OF_FORMAT_1 = {".jpg", ".jpeg", ".png", ".webp", ".bmp", ".tif", ".tiff", *VIDEOS} - {".mpg", ".mpeg"}


class Files:
    """`picture` is the run's own picture, which is no source. `state` is that of the run that goes on, if any."""

    def __init__(
        self, args: Namespace, picture: Path, state: dict[str, Any] | None, fail: Callable[[Path, str], None]
    ) -> None:
        self._args, self._picture, self._fail = args, picture, fail
        self.keeps_masks = bool(state and state["keeps_masks"])
        """True for a run that began with masks as sources, and whose state may not list its files."""
        self._listed_in_state = {name for key in ("sources", "validation") for name in (state or {}).get(key) or ()}
        self._data = self._listed(args.data)
        self._validation = self._listed(args.validation) if args.validation else None
        if not self._data.files:
            raise MediaError(f"{args.data}: holds no picture or clip that can be read.")
        self.training, self.held = self._split(self._data.files)
        if any(path.suffix.lower() in VIDEOS for path in self.training + self.held):
            _pixels.videos()  # A missing extra should show now.

    def count_in_format_1(self) -> int:
        """That format of the state records only the number of training files, of the kinds that it could read."""
        return len(self._split([path for path in self._data.files if path.suffix.lower() in _ENDINGS_OF_FORMAT_1])[0])

    def records(self, earlier: dict[str, Any]) -> dict[str, Record]:
        """By their keys in the state. A file is hashed unless its stat is as in the `earlier` state."""
        return {
            "sources": _record(self._data, self.training, earlier.get("sources") or {}),
            "validation": _record(self._validation or self._data, self.held, earlier.get("validation") or {}),
        }

    def _listed(self, folder: Path) -> _sources.Sources:
        found = _sources.find(folder, self._args.out, self._args.exclude)
        files = list(found.files)
        for path, reason in found.ignored.items():
            if "plug-in" in reason:
                self._fail(path, reason)
            elif reason in PICTURE_REASONS and (self.keeps_masks or found.name(path) in self._listed_in_state):
                files.append(path)  # A run goes on with the files that it began with.
        is_ours = is_stamped(self._picture) or self.keeps_masks  # Runs of that age did not stamp their picture.
        own = [path for path in files if path.name == self._picture.name and path.resolve() == self._picture.resolve()]
        return found._replace(files=sorted(set(files) - set(own if is_ours else ())))

    def _split(self, files: list[Path]) -> tuple[list[Path], list[Path]]:
        held = files[::10][:8] if self._validation is None else self._validation.files
        real_path = _sources.real_paths()
        taken = set(map(real_path, held))
        return [path for path in files if real_path(path) not in taken] or files, held


def _record(sources: _sources.Sources, files: list[Path], earlier: Record) -> Record:
    def entry(path: Path) -> list[Any]:
        with contextlib.suppress(OSError):
            stat, known = _fingerprints.stat_of(path), earlier.get(sources.name(path), [])
            return known if known[:3] == stat else [*stat, _fingerprints.of_file(path)]
        return [0]

    with ThreadPoolExecutor(4) as pool:
        return dict(zip(map(sources.name, files), pool.map(entry, files)))


def changed(old: Record, new: Record) -> list[str]:
    """The names of the files that were added, removed or edited."""

    def is_same(before: list[Any], now: list[Any]) -> bool:
        return before[:1] == now[:1] and before[3:] in ([], now[3:])

    return [name for name in sorted(old.keys() | new.keys()) if not is_same(old.get(name, []), new.get(name, []))]
