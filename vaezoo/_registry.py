"""The published checkpoints of all families. This is plain data, and imports no torch."""

import difflib
import importlib
from pathlib import Path

from ._errors import UsageError
from ._families import FOLDERS
from ._families.record import Record

__all__ = ["DATA", "RECORDS", "RENAMED", "Record", "list_models", "preview_for", "record_of", "suggestion"]

DATA = Path(__file__).parent / "_data"
RENAMED = {"THUDM": "zai-org", "zai-org": "THUDM"}
"""Organisations that the hub knows under two names."""

_ALL = [record for name in FOLDERS for record in importlib.import_module(f"vaezoo._families.{name}.records").RECORDS]
RECORDS: dict[str, Record] = {record.name: record for record in sorted(_ALL, key=lambda record: record.card is None)}


def list_models() -> list[str]:
    """The names that `load`, `create` and `like=` take."""
    return list(RECORDS)


def preview_for(name: str) -> str | None:
    """The name of a tiny model that previews the model `name`, or None if there is none.

    Each is called on what the diffusion model gives as `tiny.decode(tiny.denormalize(z))`.
    """
    known = record_of(name).name
    return next((record.name for record in RECORDS.values() if known in record.previews), None)


def record_of(name: str) -> Record:
    if not isinstance(name, str) or name not in RECORDS:
        raise UsageError(f"No model is called {name!r}.{suggestion(str(name))}")
    return RECORDS[name]


def suggestion(name: str) -> str:
    close = difflib.get_close_matches(name.lower(), RECORDS, n=1, cutoff=0.5)
    return f" Did you mean {close[0]!r}?" if close else " `vaezoo list` shows the names."
