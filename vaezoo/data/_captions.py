"""Captions: a text file beside the source, or a row in the metadata file of a Hugging Face image folder."""

import csv
import io
import json
import posixpath
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from .._errors import MediaError

ENDINGS = (".txt", ".TXT", ".caption", ".CAPTION")
"""If a source has several, the first is used."""
TABLES = ("metadata.jsonl", "metadata.csv")
MAX_CAPTION_BYTES = 1 << 20
_NAME_COLUMN, _TEXT_COLUMNS = "file_name", ("text", "caption", "prompt")

Rows = Iterator[tuple[int, dict[str, Any]]]
"""Each with its line number."""


class Captions:
    """Of the `files` below `root`. All tables are read at once, so that a broken one shows before any work."""

    def __init__(self, root: Path, files: list[Path]) -> None:
        self._rows = dict[str, set[str]]()
        self.tables = dict[Path, bool]()
        """Each metadata file, and whether it holds captions."""
        folders = {folder for parent in {file.parent for file in files} for folder in _up_to(root, parent)}
        for table in sorted(folder / name for folder in folders for name in TABLES if (folder / name).is_file()):
            self._read_table(table)
        self.exist = any(self.tables.values()) or any(map(_file_beside, files))

    def of(self, path: Path) -> str:
        """Empty if there is none."""
        if (file := _file_beside(path)) is not None:
            if file.stat().st_size > MAX_CAPTION_BYTES:
                raise MediaError(f"its caption {file.name} is larger than the limit of {MAX_CAPTION_BYTES >> 20} MiB")
            return _text(file, f"its caption {file.name}").strip()
        texts = self._rows.get(_key(path), {""})
        if len(texts) > 1:
            raise MediaError(f"has {len(texts)} different captions in its metadata file. Keep one")
        (text,) = texts
        if len(text.encode(errors="replace")) > MAX_CAPTION_BYTES:
            raise MediaError(f"its caption is larger than the limit of {MAX_CAPTION_BYTES >> 20} MiB")
        return text

    def _read_table(self, table: Path) -> None:
        self.tables[table] = False
        for line, row in (_csv_rows if table.suffix == ".csv" else _json_rows)(table):
            row = {key.strip().lower(): value for key, value in row.items()}
            name, text = row.get(_NAME_COLUMN), next((row[key] for key in _TEXT_COLUMNS if key in row), None)
            if not name or text is None:
                continue
            if not (isinstance(name, str) and isinstance(text, str)):
                raise MediaError(f"{table}, line {line}: {_NAME_COLUMN} and the caption must each be one text.")
            self.tables[table] = True
            self._rows.setdefault(_key(table.parent / name.strip()), set()).add(text.strip())


def _file_beside(path: Path) -> Path | None:
    return next((file for file in map(path.with_suffix, ENDINGS) if file.is_file()), None)


def _up_to(root: Path, folder: Path) -> list[Path]:
    return [
        place
        for place in (folder, *folder.parents)
        if place == folder or place.absolute().is_relative_to(root.absolute())
    ]


def _key(path: Path) -> str:
    """A table may come from Windows, and macOS stores accents apart from their letters."""
    return unicodedata.normalize("NFC", posixpath.normpath(str(path).replace("\\", "/")))


def _text(file: Path, subject: str) -> str:
    try:
        if "\0" not in (text := file.read_text("utf-8-sig")):
            return text
    except UnicodeDecodeError:
        pass
    raise MediaError(f"{subject} is not UTF-8 text. Save it as UTF-8")


def _json_rows(table: Path) -> Rows:
    for number, line in enumerate(_text(table, f"{table}:").split("\n"), 1):
        try:
            row = json.loads(line.strip() or "{}")
        except ValueError:
            row = None
        if not isinstance(row, dict):
            raise MediaError(f"{table}, line {number}: is no JSON object. Each line must hold one.")
        yield number, row


def _csv_rows(table: Path) -> Rows:
    """The header is the first row with the column of names. Spreadsheets separate by commas, semicolons or tabs."""
    text = _text(table, f"{table}:")
    for delimiter in ",;\t" if _NAME_COLUMN in text.lower() else ():
        reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
        try:
            header = next((row for row in reader if _NAME_COLUMN in (cell.strip().lower() for cell in row)), None)
            for row in reader if header else ():
                if any(row[len(header or ()) :]):
                    raise csv.Error(f"has more cells than the header. Put a caption with a {delimiter!r} in quotes")
                yield reader.line_num, dict(zip(header or (), row))
        except csv.Error as error:
            raise MediaError(f"{table}, line {reader.line_num}: {error}.") from None
        if header:
            return
