"""Reads a trainer's table of captions: a row for each item, with its path and its caption in columns of many names."""

import csv
import io
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from .._errors import MediaError
from ._media import MEDIA

_ENDINGS = (".jsonl", ".csv", ".tsv", ".json", ".parquet")
TABLES = tuple(stem + ending for stem in ("metadata", "captions") for ending in _ENDINGS)
_PATH_COLUMNS = (
    *("filename", "filepath", "file", "path", "mediapath"),
    *("video", "videopath", "videofile", "videofilename"),
    *("image", "imagepath", "imagefile", "imagefilename", "imagename", "img", "imgpath"),
)
"""As `_plain` spells them. The first that is filled names the row's item: a clip comes before its reference picture."""
_CAPTION_COLUMNS = ("text", "caption", "prompt", "description")
"""The first that is filled is the caption."""


class UnusableTable(MediaError):
    """A table is well formed, but gives no item a caption."""


class Row(NamedTuple):
    item: Path
    caption: str
    other_media: list[Path]
    """The other pictures and clips that the row names, such as a control image or a mask."""


class _Cells(NamedTuple):
    line: int
    by_column: list[tuple[str, Any]]


def read(table: Path) -> list[Row]:
    """Empty for a JSON file that is no table."""
    lines = [cells for cells in _cells_of(table) if any(value for _, value in cells.by_column)]
    if not lines and table.suffix.lower() == ".json":
        return []
    if not lines:
        raise UnusableTable(f"{table}: has no rows. Fill it")
    columns = list(dict.fromkeys(column for cells in lines for column, _ in cells.by_column))
    if not set(columns) & set(_CAPTION_COLUMNS):
        raise UnusableTable(f"{table}: has no column of captions. Name it {_listed(_CAPTION_COLUMNS)}")
    path_columns = _path_columns(table, lines, columns)
    rows = [row for cells in lines if (row := _row_of(table, cells, path_columns))]
    if rows and not any(row.caption for row in rows):
        raise UnusableTable(f"{table}: has only empty captions. Put them in a column {_listed(_CAPTION_COLUMNS)}")
    if not any(os.path.isfile(row.item) for row in rows):
        example = f", such as {rows[0].item}" if rows else ""
        raise UnusableTable(f"{table}: names no file that exists{example}. Give each path from the table's folder")
    return rows


def text_of(file: Path, subject: str) -> str:
    try:
        if "\0" not in (text := file.read_text("utf-8-sig")):
            return text
    except UnicodeDecodeError:
        pass
    raise MediaError(f"{subject} is not UTF-8 text. Save it as UTF-8")


def _path_columns(table: Path, lines: list[_Cells], columns: list[str]) -> list[str]:
    """The columns with a known name, or else the only one that holds names of pictures or clips."""
    with_media = {column for cells in lines for column, value in cells.by_column if _names_media(value)}
    with_media -= set(_CAPTION_COLUMNS)
    known = [column for column in _PATH_COLUMNS if column in columns]
    if chosen := [column for column in known if column in with_media]:
        return chosen
    if len(with_media) == 1:
        return list(with_media)
    if known:
        return known
    problem = "several columns of paths" if with_media else "no column of paths"
    raise UnusableTable(f"{table}: has {problem}. Name the one with the items file_name")


def _row_of(table: Path, cells: _Cells, path_columns: list[str]) -> Row | None:
    name, caption = (_first_filled(table, cells, columns) for columns in (path_columns, list(_CAPTION_COLUMNS)))
    if not name:
        return None
    values = [value for column, value in cells.by_column if column not in _CAPTION_COLUMNS]
    values += [entry for value in values if isinstance(value, list) for entry in value]
    others = [_path_of(table, value) for value in values if _names_media(value) and value.strip() != name]
    return Row(_path_of(table, name), caption, others)


def _first_filled(table: Path, cells: _Cells, columns: list[str]) -> str:
    for wanted in columns:
        for column, value in cells.by_column:
            if column != wanted or value is None:
                continue
            if not isinstance(value, str):
                raise MediaError(f"{table}, line {cells.line}: the path and the caption must each be one text.")
            if value.strip():
                return value.strip()
    return ""


def _path_of(table: Path, name: str) -> Path:
    """A table may come from Windows."""
    return table.parent / name.strip().replace("\\", "/")


def _names_media(value: object) -> bool:
    return isinstance(value, str) and os.path.splitext(value.strip())[1].lower() in MEDIA


def _plain(column: str) -> str:
    """ "File Name", "file_name" and "fileName" are one name."""
    return re.sub(r"[\W_]", "", column.lower())


def _listed(names: tuple[str, ...]) -> str:
    return f"{', '.join(names[:-1])} or {names[-1]}"


def _cells_of(table: Path) -> Iterator[_Cells]:
    ending = table.suffix.lower()
    if ending == ".parquet":
        raise UnusableTable(f"{table}: is a Parquet file, which cannot be read. Save it as metadata.csv")
    text = text_of(table, f"{table}:")
    if ending == ".jsonl":
        return _json_lines(table, text)
    return _json_rows(table, text) if ending == ".json" else _csv_rows(table, text)


def _of_object(line: int, row: dict[str, Any]) -> _Cells:
    return _Cells(line, [(_plain(column), value) for column, value in row.items()])


def _json_lines(table: Path, text: str) -> Iterator[_Cells]:
    for number, line in enumerate(text.split("\n"), 1):
        try:
            row = json.loads(line.strip() or "{}")
        except ValueError:
            row = None
        if not isinstance(row, dict):
            raise MediaError(f"{table}, line {number}: is no JSON object. Each line must hold one.")
        yield _of_object(number, row)


def _json_rows(table: Path, text: str) -> Iterator[_Cells]:
    """A list of rows, or an object with a row or a caption for each path. Any other JSON is no table, and has none."""
    try:
        content = json.loads(text)
    except ValueError as error:
        raise UnusableTable(f"{table}: is no JSON ({error})") from None
    if isinstance(content, list):
        yield from (_of_object(1, row) for row in content if isinstance(row, dict))
    for name, entry in content.items() if isinstance(content, dict) else ():
        if isinstance(entry, dict) and (_names_media(name) or {*map(_plain, entry)} & {*_CAPTION_COLUMNS}):
            yield _of_object(1, {"file_name": name} | entry)
        elif _names_media(name):
            yield _of_object(1, {"file_name": name, "text": entry})


def _csv_rows(table: Path, text: str) -> Iterator[_Cells]:
    if not text.strip():
        return
    delimiter, header_line, header = _header_of(table, text)
    for line, row in _numbered_rows(table, text, delimiter):
        if line <= header_line:
            continue
        if any(_swallows_a_row(cell, delimiter) for cell in row):
            raise MediaError(f"{table}, line {line}: has a quote that is not closed, and takes in the rows after it.")
        if any(row[len(header) :]):
            raise MediaError(
                f"{table}, line {line}: has more cells than the header. Put a caption with a {delimiter!r} in quotes."
            )
        yield _Cells(line, list(zip(header, row)))


def _header_of(table: Path, text: str) -> tuple[str, int, list[str]]:
    """The delimiter, and the header's line and columns. Spreadsheets may write titles above it."""
    for delimiter in ",;\t|":
        for line, row in _numbered_rows(table, text, delimiter):
            columns = [_plain(cell) for cell in row]
            if any(map(_names_media, row)):
                break
            if sum(map(bool, columns)) > 1 and {*columns} & {*_PATH_COLUMNS, *_CAPTION_COLUMNS}:
                return delimiter, line, columns
    raise UnusableTable(f"{table}: has no header. Begin it with a line such as file_name,text")


def _numbered_rows(table: Path, text: str, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """Each row with the number of its first line."""
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    line = 1
    try:
        for row in reader:
            yield line, row
            line = reader.line_num + 1
    except csv.Error as error:
        raise MediaError(f"{table}, line {line}: {error}. A quote may not be closed.") from None


def _swallows_a_row(cell: str, delimiter: str) -> bool:
    """A caption may have several lines, but none of them has a cell with a file's name."""
    parts = [part for line in cell.split("\n") for part in line.split(delimiter)] if "\n" in cell else []
    return any(_names_media(part.strip('" ')) for part in parts)
