"""Any container as one thing: names and shapes at once, values on demand."""

import contextlib
import functools
import json
import zipfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any

import torch
from torch import Tensor

from .._errors import CheckpointError, MissingExtraError, NotFoundError, VaezooError
from . import pickles, tensorfile
from .gguf_file import GGUFFile

MAX_JSON_BYTES = 16 << 20
MAX_SHARDS = 1000

Reader = Callable[[Sequence[str]], Mapping[str, Tensor]]


@dataclass
class Container:
    tensors: dict[str, Tensor]
    """On the meta device."""
    readers: dict[str, Reader]
    metadata: dict[str, str] = field(default_factory=dict)
    disposable: bool = False
    """Whether the tensors that `read` gives are nobody else's, and can be kept without a copy."""

    def read(self, names: Sequence[str]) -> dict[str, Tensor]:
        found: dict[str, Tensor] = {}
        for reader in dict.fromkeys(self.readers[name] for name in names):
            found |= reader([name for name in names if self.readers[name] is reader])
        return found


@contextlib.contextmanager
def blaming(label: object) -> Iterator[None]:
    """Turn the predicates raised inside, such as "is empty", into one line about `label`."""
    try:
        yield
    except VaezooError as error:
        if getattr(error, "blamed", False) or isinstance(error, MissingExtraError):
            raise
        kind = type(error) if isinstance(error, CheckpointError) else CheckpointError
        blamed = kind(f"{label}: {' '.join(str(error).split()).rstrip('.')}{'' if str(error)[-1:] == '?' else '.'}")
        blamed.blamed = True  # type: ignore[attr-defined]
        raise blamed from error.__cause__


def read_json(path: Path) -> dict[str, Any]:
    with blaming(path):
        if _head(path, 1) and path.stat().st_size > MAX_JSON_BYTES:
            raise CheckpointError(f"is too large for a config or an index; the limit is {MAX_JSON_BYTES >> 20} MiB")
        try:
            value = json.loads(path.read_bytes())
        except (ValueError, RecursionError) as error:
            _refuse_impostors(_head(path, 512))
            raise CheckpointError(f"is not valid JSON ({error})") from None
        if not isinstance(value, dict):
            raise CheckpointError("is JSON, but no object")
        return value


def shards_of(index: Path) -> dict[str, list[str]]:
    """The tensors of each file that an index names."""
    names = read_json(index).get("weight_map")
    shards: dict[str, list[str]] = {}
    with blaming(index):
        if not isinstance(names, dict) or not all(isinstance(file, str) for file in names.values()):
            raise CheckpointError("is JSON, but no index of shards: it has no weight_map from tensors to files")
        for name, file in names.items():
            shards.setdefault(file, []).append(name)
        for file in shards:
            if any(p.anchor or ".." in p.parts for p in (PurePosixPath(file), PureWindowsPath(file))) or "\0" in file:
                raise CheckpointError(f"points outside its folder, to {file[:200]!r}")
        if len(shards) > MAX_SHARDS:
            raise CheckpointError(f"names more than {MAX_SHARDS} shards")
    return shards


def open_file(path: Path, shard: bool = False) -> Container:
    """The content decides what a file is, not its extension."""
    with blaming(path):
        head = _head(path, 512)
        is_safetensors = head[8:9] == b"{" and head[5:8] == bytes(3)
        if head.startswith(b"GGUF"):
            kind, open_ = "GGUF file", _open_gguf
        elif is_safetensors:
            kind, open_ = "safetensors file", _open_safetensors
        elif path.suffix.lower() == ".json" and not shard:
            return _open_shards(path)
        else:
            _require_pickle(path, head)
            kind, open_ = "PyTorch checkpoint", _open_pickle
        try:
            return open_(path)
        except VaezooError:
            raise
        except Exception as error:  # Parsers raise whatever the damage happens to trip.
            cause = str(error).partition("\n")[0][:120] or type(error).__name__
            raise CheckpointError(f"is a truncated or damaged {kind} ({cause})") from error


def _require_pickle(path: Path, head: bytes) -> None:
    _refuse_impostors(head)
    if head[:2] != b"PK" and head[:1] != b"\x80":
        raise CheckpointError("is neither a safetensors file nor a PyTorch checkpoint nor GGUF, or is truncated")
    if head[:2] == b"PK" and not zipfile.is_zipfile(path):
        raise CheckpointError("is a truncated PyTorch checkpoint. Download or copy it again")


def of_mapping(weights: Mapping[str, Any]) -> Container:
    tensors = pickles.flatten(weights, Tensor)
    shapes = {name: torch.empty(t.shape, dtype=t.dtype, device="meta") for name, t in tensors.items() if _is_real(t)}
    return Container(shapes, dict.fromkeys(shapes, lambda names: {name: tensors[name] for name in names}))


def _is_real(tensor: Tensor) -> bool:
    """Whether its values exist. A stride of 0 lets a few bytes claim any shape."""
    if tensor.layout != torch.strided or tensor.is_meta or tensor.is_quantized or hasattr(tensor, "device_mesh"):
        return False
    return tensor.nbytes <= tensor.untyped_storage().nbytes()


def _open_safetensors(path: Path) -> Container:
    tensors, metadata = tensorfile.header(path)
    return Container(tensors, dict.fromkeys(tensors, functools.partial(tensorfile.read, path)), metadata)


def _open_pickle(path: Path) -> Container:
    file = pickles.Pickle(path)
    return Container(file.tensors, dict.fromkeys(file.tensors, file.read), disposable=True)


def _open_gguf(path: Path) -> Container:
    file = GGUFFile(path)
    return Container(file.tensors, dict.fromkeys(file.tensors, file.read), disposable=True)


def _open_shards(index: Path) -> Container:
    whole = Container({}, {})
    for file, names in shards_of(index).items():
        part = open_file(index.parent / file, shard=True)
        if absent := [name for name in names if name not in part.tensors]:
            raise CheckpointError(f"puts {absent[0]} in {file}, where it is missing")
        whole.tensors |= part.tensors
        whole.readers |= part.readers
    return whole


def _head(path: Path, size: int) -> bytes:
    try:
        if path.exists() and not path.is_file():
            raise CheckpointError("is no regular file")
        with open(path, "rb") as file:
            head = file.read(size)
    except FileNotFoundError:
        raise NotFoundError("does not exist") from None
    except OSError as error:
        raise CheckpointError(f"cannot be read: {error.strerror}") from error
    if not head:
        raise CheckpointError("is empty")
    return head


def _refuse_impostors(head: bytes) -> None:
    text = head.removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    if text.startswith(b"version https://git-lfs"):
        raise CheckpointError("is a git-lfs pointer, not the file itself. Run `git lfs pull`, or download the file")
    if text.startswith((b"<!doctype", b"<html", b"<head", b"<body", b"<?xml", b"<!--")):
        raise CheckpointError("is an HTML page, probably an error or a login page. Download the file again")
