"""The latent file: one item's posterior, and all that is needed to use it without the model. See docs/formats.md."""

import json
import os
from collections.abc import Iterator
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import IO, Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from ._atomic import replacing
from ._checkpoints import tensorfile
from ._errors import CheckpointError

VERSION = 1
SUFFIX = ".safetensors"
_VERSION_KEY = "vaezoo.latent_format"


class NotLatents(CheckpointError):
    """A safetensors file of some other kind."""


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


def walk(folder: Path) -> Iterator[Path]:
    """The files of a tree in a fixed order, without hidden ones. Links are followed, each folder once."""
    seen: set[str] = set()
    for parent, folders, files in os.walk(folder, followlinks=True):
        repeated = (real := os.path.realpath(parent)) in seen
        seen.add(real)
        folders[:] = [] if repeated else sorted(name for name in folders if not name.startswith((".", "__MACOSX")))
        yield from (Path(parent, name) for name in sorted(files) if not repeated and not name.startswith("."))


def write(path: Path, header: Header, mean: Tensor | tensorfile.Pieces, logvar: Tensor | tensorfile.Pieces) -> None:
    metadata = {"format": "pt", _VERSION_KEY: str(VERSION)} | {k: json.dumps(v) for k, v in asdict(header).items()}
    with replacing(path) as temporary:
        tensorfile.write(temporary, {"mean": mean, "logvar": logvar}, metadata)


def describe(path: Path) -> tuple[Header, tuple[int, ...]]:
    """The header, and the latents' shape. The file's length is checked against them."""
    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            if _VERSION_KEY not in metadata:
                raise NotLatents(f"{path}: is no latent file of `vaezoo encode`.")
            if metadata[_VERSION_KEY] != str(VERSION):
                raise CheckpointError(f"{path}: has the format version {metadata[_VERSION_KEY]}, from a newer vaezoo.")
            header = Header(**{field.name: json.loads(metadata[field.name]) for field in fields(Header)})
            return header, tuple(file.get_slice("mean").get_shape())
    except (SafetensorError, OSError, KeyError, json.JSONDecodeError) as error:
        raise CheckpointError(f"{path}: is missing, truncated or damaged ({error}).") from error


def read(path: Path, name: str, frames: slice | None = None) -> Tensor:
    with safe_open(path, "pt") as file:
        return (file.get_tensor(name) if frames is None else file.get_slice(name)[:, frames]).clone()


class Spool:
    """A (C, T, H, W) tensor that grows along time in the scratch `file`, so that memory is flat in a clip's length."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file, self._chunks = file, list[tuple[int, int]]()
        self._like = torch.empty(0, device="meta")

    def append(self, chunk: Tensor) -> None:
        dense = chunk.cpu().contiguous()
        self._chunks.append((self._file.tell(), dense[0].nbytes))
        self._file.write(tensorfile.raw_bytes(dense))
        frames = chunk.shape[1] + (self._like.shape[1] if self._like.ndim == 4 else 0)
        self._like = torch.empty(len(chunk), frames, *chunk.shape[2:], dtype=chunk.dtype, device="meta")

    def pieces(self) -> tensorfile.Pieces:
        def data() -> Iterator[bytes]:
            for channel in range(len(self._like)):
                for offset, size in self._chunks:
                    self._file.seek(offset + channel * size)
                    yield self._file.read(size)

        return tensorfile.Pieces(self._like, data())
