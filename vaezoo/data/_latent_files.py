"""The latent file: one item's posterior, and all that is needed to use it without the model. See docs/formats.md."""

import contextlib
import functools
import json
import math
import mmap
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import MISSING, asdict, dataclass, field, fields
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .._atomic import replacing
from .._checkpoints import tensorfile
from .._errors import CheckpointError

VERSION = 2
SUFFIX = ".safetensors"
_VERSION_KEY, _CHECKSUMS = "vaezoo.latent_format", "checksums"


class NotLatents(CheckpointError):
    """A safetensors file of some other kind."""


@dataclass(frozen=True)
class Header:
    """The fields with a default came with version 2."""

    model: str
    model_fingerprint: str
    statistics: dict[str, Any] | None
    variational: bool
    settings: dict[str, Any]
    source: str
    source_fingerprint: str
    source_stat: list[int]
    original_size: list[int]
    """(H, W) of the upright source."""
    size: list[int]
    """(H, W) or (T, H, W) of the content, before padding."""
    fps: float | None
    encoder_fingerprint: str | None = None
    caption: str = ""
    start: int = 0
    later_starts: list[int] = field(default_factory=list)
    """In a clip's first window: the starts of the others."""


def write(path: Path, header: Header, tensors: Mapping[str, Tensor | tensorfile.Pieces]) -> None:
    metadata = {key: json.dumps(value) for key, value in asdict(header).items()}
    checksums = {"header": _checksum_of_header(metadata)}
    for name, value in tensors.items():
        like = value if isinstance(value, Tensor) else value.like
        checksums[name] = functools.reduce(
            lambda crc, part: zlib.crc32(part, crc), tensorfile.bytes_of(value), _seed(like)
        )
    with replacing(path) as temporary:
        marks = {"format": "pt", _VERSION_KEY: str(VERSION), _CHECKSUMS: json.dumps(checksums)}
        tensorfile.write(temporary, tensors, marks | metadata)


class LatentFile:
    """One that is mapped into memory, or given as bytes. Its header is checked at once, and a tensor when it is read.

    The safetensors library is not used here, because it cannot open a path that is not UTF-8.
    """

    def __init__(self, path: Path | str, content: Any = None) -> None:
        self.path = path
        with self._blaming():
            if content is None:
                with open(path, "rb") as file:
                    content = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
            self._content, self._start = content, 8 + int.from_bytes(content[:8], "little")
            if self._start > len(content):
                raise ValueError("it ends within its header")
            self._entries: dict[str, Any] = json.loads(content[8 : self._start])
            metadata = self._entries.pop("__metadata__", {})
            if _VERSION_KEY not in metadata and not {"source", "model_fingerprint"} & metadata.keys():
                raise NotLatents(f"{path}: is no latent file of `vaezoo encode`.")
            if (version := int(metadata[_VERSION_KEY])) > VERSION:
                raise CheckpointError(f"{path}: has the format version {version}, from a newer vaezoo. Upgrade.")
            names = [f.name for f in fields(Header) if version > 1 or f.default is f.default_factory is MISSING]
            self._checksums = json.loads(metadata[_CHECKSUMS]) if version > 1 else None
            if self._start + max(entry["data_offsets"][1] for entry in self._entries.values()) != len(content):
                raise ValueError("its length is wrong")
            if self._checksums and (
                self._checksums.pop("header") != _checksum_of_header(metadata)
                or self._checksums.keys() != self._entries.keys()
            ):
                raise ValueError("its header has changed")
            self.header = Header(**{name: json.loads(metadata[name]) for name in names})
            self.shape: tuple[int, ...] = tuple(self._entries["mean"]["shape"])

    def __contains__(self, name: str) -> bool:
        return name in self._entries

    def tensors(self) -> dict[str, Tensor]:
        """All of them, checked. They are views of the file."""
        with self._blaming():
            return {name: self._tensor(name) for name in dict.fromkeys(["mean", "logvar", *self._entries])}

    def _tensor(self, name: str) -> Tensor:
        entry = self._entries[name]
        data = memoryview(self._content)[self._start :][slice(*entry["data_offsets"])]
        tensor = torch.frombuffer(data, dtype=tensorfile.DTYPES[entry["dtype"]]).view(entry["shape"])
        if self._checksums is None:  # Version 1 has none, but was never written with such values.
            intact = all(math.isfinite(value) for value in torch.aminmax(tensor))
        else:
            intact = zlib.crc32(data, _seed(tensor)) == self._checksums[name]
        if not intact:
            raise ValueError(f"the values of {name} have changed")
        return tensor

    @contextlib.contextmanager
    def _blaming(self) -> Iterator[None]:
        try:
            yield
        except CheckpointError:
            raise
        except (OSError, ValueError, LookupError, TypeError, AttributeError, RuntimeError) as error:
            cause = getattr(error, "strerror", None) or (
                str(error)[:80] if isinstance(error, ValueError) else "its header is broken"
            )
            raise CheckpointError(
                f"{self.path}: is missing, truncated or damaged ({cause}). Run `vaezoo encode` again to redo it."
            ) from error


def _checksum_of_header(metadata: Mapping[str, str]) -> int:
    return zlib.crc32("\n".join(metadata[f.name] for f in fields(Header)).encode())


def _seed(tensor: Tensor) -> int:
    """So that a tensor's checksum also covers its shape and its dtype."""
    return zlib.crc32(f"{tensor.dtype}{list(tensor.shape)}".encode())
