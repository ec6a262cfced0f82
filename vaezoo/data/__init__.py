"""From a folder of pictures and clips to a training loop: read them, cache their latents, and serve those."""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING as _TYPE_CHECKING

from .._errors import naming_missing_extras as _naming_missing_extras

if _TYPE_CHECKING:
    from ._encoding import encode
    from ._pixels import read
    from ._report import Report
    from ._shards import pack, unpack
    from ._writing import write

__all__ = ["Report", "encode", "pack", "read", "unpack", "write"]

# Imported on first use, because serving latents needs neither Pillow nor PyAV.
_HOMES = {
    "Report": "_report",
    "encode": "_encoding",
    "pack": "_shards",
    "read": "_pixels",
    "unpack": "_shards",
    "write": "_writing",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'vaezoo.data' has no attribute {name!r}")
    with _naming_missing_extras():
        globals()[name] = getattr(_import_module(f".{_HOMES[name]}", __name__), name)
    return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
