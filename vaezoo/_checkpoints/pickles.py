"""torch's pickle containers: the zip format, the one before it, and a plain `pickle.dump`.

The unpickler never imports what a file names, and hands it no function of torch. A tensor becomes a note of where
its bytes lie, and any other object an inert placeholder. So no code from a file runs, on any version of torch.
"""

import contextlib
import io
import math
import pickle
import struct
import zipfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from .._errors import CheckpointError
from .tensorfile import raw_bytes

MAX_DEPTH = 4
_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
_SYSTEM_MODULES = ("os", "posix", "nt", "sys")
_STORAGE_DTYPES = {
    "DoubleStorage": torch.float64,
    "FloatStorage": torch.float32,
    "HalfStorage": torch.float16,
    "BFloat16Storage": torch.bfloat16,
    "ComplexDoubleStorage": torch.complex128,
    "ComplexFloatStorage": torch.complex64,
    "LongStorage": torch.int64,
    "IntStorage": torch.int32,
    "QInt32Storage": torch.int32,
    "ShortStorage": torch.int16,
    "CharStorage": torch.int8,
    "QInt8Storage": torch.int8,
    "ByteStorage": torch.uint8,
    "QUInt8Storage": torch.uint8,
    "UntypedStorage": torch.uint8,
    "BoolStorage": torch.bool,
}

T = TypeVar("T")


class _Storage(NamedTuple):
    key: str
    dtype: torch.dtype
    nbytes: int
    inline: bytes | None = None
    """`pickle.dump` puts the values into the pickle itself."""


class _StoredTensor(NamedTuple):
    storage: _Storage
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype

    def span(self) -> int:
        """The number of elements from its first to its last."""
        return 1 + sum((n - 1) * stride for n, stride in zip(self.shape, self.strides)) if all(self.shape) else 0


class Pickle:
    def __init__(self, path: Path) -> None:
        self._path, self._starts, self._compressed = path, dict[str, int](), dict[str, str]()
        with open(path, "rb") as file:
            is_zip = file.read(2) == b"PK"
            file.seek(0)
            content = self._open_zip(file) if is_zip else _open_legacy(file, self._starts)
        # A stride of 0 lets a few bytes claim any shape. Such a tensor counts as absent.
        self._stored = {
            name: stored
            for name, stored in flatten(content, _StoredTensor).items()
            if math.prod(stored.shape) * stored.dtype.itemsize <= stored.storage.nbytes
        }
        for name, stored in self._stored.items():
            if min(stored.offset, *stored.shape, *stored.strides, 0) < 0 or len(stored.shape) != len(stored.strides):
                raise ValueError(f"{name} has no valid shape")
            if (stored.offset + stored.span()) * stored.dtype.itemsize > stored.storage.nbytes:
                raise ValueError(f"{name} lies outside its storage")
        self.tensors = {name: torch.empty(t.shape, dtype=t.dtype, device="meta") for name, t in self._stored.items()}
        """On the meta device, each named by its path through nested dicts."""

    def read(self, names: Sequence[str]) -> dict[str, Tensor]:
        """New tensors, which are nobody else's."""
        found = {}
        for name in names:
            stored = self._stored[name]
            values = torch.empty(stored.span(), dtype=stored.dtype, device="cpu")
            with self._values_of(stored.storage) as file:
                file.seek(stored.offset * stored.dtype.itemsize, io.SEEK_CUR)
                if values.nbytes and file.readinto(raw_bytes(values).cast("B")) != values.nbytes:
                    raise CheckpointError(f"is truncated or damaged: it ends within {name}")
            found[name] = values.as_strided(stored.shape, stored.strides)
        return found

    @contextlib.contextmanager
    def _values_of(self, storage: _Storage) -> Iterator[Any]:
        """A file, at the storage's first byte."""
        if storage.inline is not None:
            yield io.BytesIO(storage.inline)
        elif storage.key in self._compressed:
            with zipfile.ZipFile(self._path) as archive, archive.open(self._compressed[storage.key]) as member:
                yield member
        else:
            with open(self._path, "rb") as file:
                file.seek(self._starts[storage.key])
                yield file

    def _open_zip(self, file: IO[bytes]) -> Any:
        with zipfile.ZipFile(file) as archive:
            members = {info.filename.partition("/")[2]: info for info in archive.infolist()}
            for member in members.values():
                # After `set_crc32_options(False)`, torch writes no checksums. zipfile checks none that is None.
                member.CRC = member.CRC or None  # type: ignore[assignment]
            if "constants.pkl" in members:
                raise CheckpointError("is a TorchScript archive. Save the model's state_dict() instead")
            if "data.pkl" not in members:
                raise CheckpointError("is a zip archive, but no PyTorch checkpoint. Unpack it first")
            if "byteorder" in members and archive.read(members["byteorder"]) != b"little":
                raise CheckpointError("was written on a big-endian machine. Save it there as safetensors")
            with archive.open(members["data.pkl"]) as main:
                content = (unpickler := _Unpickler(main)).load()
        for key, storage in unpickler.storages.items():
            if (info := members[f"data/{key}"]).file_size < storage.nbytes:
                raise ValueError(f"the storage {key} is too short")
            if info.compress_type != zipfile.ZIP_STORED:
                self._compressed[key] = info.filename
            file.seek(info.header_offset + 26)  # The local header ends with the lengths of its name and its extras.
            self._starts[key] = info.header_offset + 30 + sum(struct.unpack("<HH", file.read(4)))
        return content


def _open_legacy(file: IO[bytes], starts: dict[str, int]) -> Any:
    """Five pickles, and then each storage after its length. `starts` gets the storages' positions in the file."""
    if not isinstance(first := _Unpickler(file).load(), int):
        return first  # `torch.save` begins with a number, and `pickle.dump` does not.
    _version, _system = _Unpickler(file).load(), _Unpickler(file).load()
    if first != _LEGACY_MAGIC:
        raise ValueError("it begins with a wrong number")
    content, keys = (unpickler := _Unpickler(file)).load(), _Unpickler(file).load()
    position = file.tell()
    for key in keys:
        starts[key] = position + 8
        position += 8 + unpickler.storages[key].nbytes
    if position > file.seek(0, io.SEEK_END) or unpickler.storages.keys() - starts.keys():
        raise ValueError("it ends within its tensors")
    return content


class _Placeholder(dict[Any, Any]):
    """Takes whatever a pickle gives it. It is a dict, because some frameworks keep tensors in subclasses of one."""

    __hash__ = object.__hash__  # type: ignore[assignment]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    append = extend = add = __setstate__ = __call__ = __init__


def _tensor(storage: _Storage, offset: int, shape: Any, strides: Any, *rest: Any) -> Any:
    if any(isinstance(flags, dict) and flags.get("neg") for flags in rest):
        raise CheckpointError("holds a lazily negated tensor. Call resolve_neg() on it before saving")
    dtype = next((value for value in rest if isinstance(value, torch.dtype)), storage.dtype)
    return _StoredTensor(storage, offset, tuple(shape), tuple(strides), dtype)


def _inline_storage(data: bytes) -> _Storage:
    storage = _open_legacy(io.BytesIO(data), starts := dict[str, int]())
    return storage._replace(inline=data[starts[storage.key] :])


_REBUILDERS: dict[str, Callable[..., Any]] = {
    "collections.OrderedDict": lambda items=(): _filled_placeholder(items),
    "_codecs.encode": lambda text, encoding: text.encode("latin1"),  # How protocol 2 stores bytes.
    "torch._utils._rebuild_tensor": _tensor,
    "torch._utils._rebuild_tensor_v2": _tensor,
    "torch._utils._rebuild_tensor_v3": _tensor,
    "torch._utils._rebuild_parameter": lambda tensor, *_: tensor,
    "torch._utils._rebuild_parameter_with_state": lambda tensor, *_: tensor,
    "torch._utils._rebuild_device_tensor_from_cpu_tensor": lambda tensor, *_: tensor,
    "torch._tensor._rebuild_from_type_v2": lambda rebuild, kind, arguments, state: rebuild(*arguments),
    "torch.storage._load_from_bytes": _inline_storage,
}


def _filled_placeholder(items: Any) -> _Placeholder:
    dict.update(mapping := _Placeholder(), items)
    return mapping


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file, encoding="utf-8", errors="replace")
        self.storages = dict[str, _Storage]()

    def find_class(self, module: str, name: str) -> Any:
        """Each name gets a new object, so that a pickle can change nothing that others use."""
        if module in _SYSTEM_MODULES:
            raise CheckpointError(
                f"is a pickle that tries to call {module}.{name}. Nothing was run; do not trust this file"
            )
        if (rebuild := _REBUILDERS.get(f"{module}.{name}")) is not None:
            return lambda *arguments: rebuild(*arguments)
        dtype = _STORAGE_DTYPES.get(name) or vars(torch).get(name)
        if module.partition(".")[0] == "torch" and isinstance(dtype, torch.dtype):
            return dtype
        return type("Placeholder", (_Placeholder,), {})

    def persistent_load(self, identity: Any) -> Any:
        if identity[0] != "storage":
            return identity[1]  # The old format names the class of a pickled module in this way.
        _, dtype, key, _device, elements, *view = identity
        if any(view) or elements < 0:
            raise ValueError("it has a storage of an unknown form")
        return self.storages.setdefault(key, _Storage(key, dtype, elements * dtype.itemsize))


def flatten(value: Any, kind: type[T]) -> dict[str, T]:
    """Every value of that `kind`, named by its path through nested dicts."""
    found: dict[str, T] = {}
    level, seen = [("", value)], set()
    for _ in range(MAX_DEPTH):
        deeper = []
        for prefix, mapping in level:
            if isinstance(mapping, Mapping) and id(mapping) not in seen:
                seen.add(id(mapping))
                entries = [(prefix + key, item) for key, item in mapping.items() if isinstance(key, str)]
                found |= {name: item for name, item in entries if isinstance(item, kind)}
                deeper += [(name + ".", item) for name, item in entries if isinstance(item, Mapping)]
        level = deeper
    return found
