"""Captions: a text file beside the source, or the source's row in a table."""

import os
import unicodedata
from collections.abc import Iterator
from pathlib import Path

from .._errors import MediaError
from . import _tables
from ._companions import caption_files
from ._sources import Sources

MAX_CAPTION_BYTES = 1 << 20


class Captions:
    """Those of `sources`. All tables are read at once, so that a broken one shows before any work."""

    def __init__(self, sources: Sources) -> None:
        self._texts = dict[str, set[str]]()
        """For each item that a table names, its captions that are not empty."""
        self._other_media = set[str]()
        self._tables = list[Path]()
        unusable = dict[Path, MediaError]()
        for table in _tables_of(sources):
            try:
                self._add(table, _tables.read(table))
            except _tables.UnusableTable as error:
                unusable[table] = error
        for table, problem in unusable.items():
            if any(self._lacks_caption(path) for path in sources.files if _is_below(path, table.parent)):
                raise MediaError(f"{problem}, or leave it out with --exclude {table.name}.")
        self.exist = bool(self._tables) or any(any(_files_beside(path)) for path in sources.files)

    def applied_to(self, sources: Sources) -> Sources:
        """`sources` without the pictures that a table names only beside another item, such as control images."""
        belonging = self._other_media - self._texts.keys()
        ignored = {path: "belongs to another item of a table" for path in sources.files if _key(path) in belonging}
        ignored |= {table: "is a table of captions" for table in self._tables if table in sources.ignored}
        files = [path for path in sources.files if path not in ignored]
        return sources._replace(files=files, ignored=sources.ignored | ignored)

    def of(self, path: Path) -> str:
        """The first caption that is not empty, or else an empty one."""
        for file in _files_beside(path):
            if file.stat().st_size > MAX_CAPTION_BYTES:
                raise MediaError(f"its caption {file.name} is larger than the limit of {MAX_CAPTION_BYTES >> 20} MiB")
            if text := _tables.text_of(file, f"its caption {file.name}").strip():
                return text
        texts = self._texts.get(_key(path)) or {""}
        if len(texts) > 1:
            raise MediaError(f"has {len(texts)} different captions in its metadata file. Keep one")
        (text,) = texts
        if len(text.encode(errors="replace")) > MAX_CAPTION_BYTES:
            raise MediaError(f"its caption is larger than the limit of {MAX_CAPTION_BYTES >> 20} MiB")
        return text

    def _add(self, table: Path, rows: list[_tables.Row]) -> None:
        if rows:
            self._tables.append(table)
        for row in rows:
            self._texts.setdefault(_key(row.item), set()).update([row.caption] if row.caption else [])
            self._other_media.update(map(_key, row.other_media))

    def _lacks_caption(self, path: Path) -> bool:
        is_in_a_table = _key(path) in self._texts or _key(path) in self._other_media
        return not is_in_a_table and not any(_files_beside(path))


def _tables_of(sources: Sources) -> list[Path]:
    """Those in the folders from the root down to each source, unless they are excluded."""
    parents = {file.parent for file in sources.files}
    folders = {folder for parent in parents for folder in parent.parents if _is_below(folder, sources.root)} | parents
    tables = {folder / name for folder in folders for name in _tables.TABLES}
    tables |= {path for path in sources.ignored if path.name.lower() in _tables.TABLES and path.parent in folders}
    return sorted(table for table in tables if table.is_file() and not sources.is_excluded(table))


def _files_beside(path: Path) -> Iterator[Path]:
    return (file for file in caption_files(path) if file.is_file())


def _is_below(path: Path, folder: Path) -> bool:
    return path.absolute().is_relative_to(folder.absolute())


def _key(path: Path) -> str:
    """macOS stores accents apart from their letters."""
    return unicodedata.normalize("NFC", os.path.abspath(str(path).replace("\\", "/")))
