"""The latent file: one item's posterior, and all that is needed to use it without the model. See docs/formats.md."""

import contextlib
import functools
import json
import math
import mmap
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, field, fields, replace
from pathlib import Path, PureWindowsPath
from typing import IO, Any

import torch
from torch import Tensor

from .._atomic import replacing
from .._checkpoints import tensorfile
from .._errors import CheckpointError

VERSION = 3
SUFFIX = ".safetensors"
LINKED = [1]
"""Ends the `source_stat` of a source that was reached through a link."""
_VERSION_KEY, _CHECKSUMS = "vaezoo.latent_format", "checksums"
_FIELD_COUNTS = {1: 11, 2: 15, 3: 18}
"""Each version has this many of the first fields of `Header`."""


class NotLatents(CheckpointError):
    """A safetensors file of some other kind."""


class NewerLatents(CheckpointError):
    """A latent file of a later release."""


@dataclass(frozen=True)
class Header:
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
    input_id: str | None = None
    """The `location_id` of the folder that `source` is relative to."""
    mask_fingerprint: str | None = None
    """Of the file that `mask` was read from, if that is not the source."""
    crop_position: list[float] | None = None
    """Where a random crop lies, once the source has another name than the one that chose it."""


Tensors = Mapping[str, Tensor | tensorfile.Pieces]


def write(path: Path, header: Header, tensors: Tensors) -> None:
    with replacing(path) as temporary, open(temporary, "wb") as file:
        write_to(file, header, tensors)


def write_to(file: IO[bytes], header: Header, tensors: Tensors) -> None:
    metadata = {key: json.dumps(value) for key, value in asdict(header).items()}
    checksums = {"header": _checksum_of_header(metadata, VERSION)}
    for name, value in tensors.items():
        like = value if isinstance(value, Tensor) else value.like
        checksums[name] = functools.reduce(
            lambda crc, part: zlib.crc32(part, crc), tensorfile.bytes_of(value), _seed(like)
        )
    marks = {"format": "pt", _VERSION_KEY: str(VERSION), _CHECKSUMS: json.dumps(checksums)}
    tensorfile.write_into(file, tensors, marks | metadata)


def could_be_damaged_latents(path: Path) -> bool:
    """For a file that does not open: whether it looks like what a crash or a broken copy leaves of a latent file."""
    with contextlib.suppress(OSError), open(path, "rb") as file:
        head = file.read(4096)
        return not any(head) or _VERSION_KEY.encode() in head
    return False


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
                raise NewerLatents(f"{path}: has the format version {version}, from a newer vaezoo. Upgrade.")
            self.version = version
            self._checksums = json.loads(metadata[_CHECKSUMS]) if version > 1 else None
            if self._start + max(entry["data_offsets"][1] for entry in self._entries.values()) != len(content):
                raise ValueError("its length is wrong")
            if self._checksums and (
                self._checksums.pop("header") != _checksum_of_header(metadata, version)
                or self._checksums.keys() != self._entries.keys()
            ):
                raise ValueError("its header has changed")
            self.header = Header(**{name: json.loads(metadata[name]) for name in _field_names(version)})
            if version < 3:  # Those versions hold the model's path as it was typed, with either kind of slash.
                self.header = replace(self.header, model=PureWindowsPath(self.header.model).name)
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


@functools.cache
def _field_names(version: int) -> list[str]:
    return [f.name for f in fields(Header)][: _FIELD_COUNTS[version]]


def _checksum_of_header(metadata: Mapping[str, str], version: int) -> int:
    return zlib.crc32("\n".join(metadata[name] for name in _field_names(version)).encode())


def _seed(tensor: Tensor) -> int:
    """So that a tensor's checksum also covers its shape and its dtype."""
    return zlib.crc32(f"{tensor.dtype}{list(tensor.shape)}".encode())
