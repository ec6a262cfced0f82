"""The safetensors container.

The library reads it. It is written here, because the library cannot write a tensor piece by piece, needs NumPy or a
recent version, and orders the metadata at random, which would give the same model another checksum in every save.
"""

import ctypes
import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import IO, NamedTuple

import safetensors
import torch
from safetensors import safe_open
from torch import Tensor

from .._errors import CheckpointError

DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E4M3FNUZ": torch.float8_e4m3fnuz,
    "F8_E5M2FNUZ": torch.float8_e5m2fnuz,
    "F8_E8M0": torch.float8_e8m0fnu,
    "C64": torch.complex64,
    "U64": torch.uint64,
    "U32": torch.uint32,
    "U16": torch.uint16,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}
_RECENT_DTYPES = re.compile(rb'"dtype": ?"(F8_E.M.FNUZ|F8_E8M0|C64)"')
_VERSIONS_WITHOUT_THEM = ("0.4.", "0.5.", "0.6.", "0.7.")
_LONGEST_HEADER = 100_000_000
_CODES = {dtype: code for code, dtype in DTYPES.items()}


class Pieces(NamedTuple):
    """A tensor too large to hold: `like` is its twin on the meta device, and `data()` yields its bytes in order."""

    like: Tensor
    data: Callable[[], Iterable[bytes]]


def header(path: Path) -> tuple[dict[str, Tensor], dict[str, str]]:
    """The tensors on the meta device, and the metadata."""
    try:
        return _header(path)
    except safetensors.SafetensorError:
        with open(path, "rb") as file:
            text = file.read(min(int.from_bytes(file.read(8), "little"), _LONGEST_HEADER))
        if (recent := _RECENT_DTYPES.search(text)) and safetensors.__version__.startswith(_VERSIONS_WITHOUT_THEM):
            raise CheckpointError(
                f"has tensors as {recent[1].decode()}, which safetensors {safetensors.__version__} cannot read. "
                "Upgrade it to 0.8"
            ) from None
        raise


def _header(path: Path) -> tuple[dict[str, Tensor], dict[str, str]]:
    with safe_open(path, "pt") as file:
        slices = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118
        shapes = {name: (part.get_shape(), DTYPES.get(part.get_dtype(), torch.uint8)) for name, part in slices.items()}
        return {n: torch.empty(s, dtype=d, device="meta") for n, (s, d) in shapes.items()}, file.metadata() or {}


def read(path: Path, names: Iterable[str]) -> dict[str, Tensor]:
    """These may be views of the mapped file."""
    with safe_open(path, "pt") as file:
        return {name: file.get_tensor(name) for name in names}


def write(path: Path, tensors: Mapping[str, Tensor], metadata: Mapping[str, str]) -> None:
    with open(path, "wb") as file:
        write_into(file, tensors, dict(sorted(metadata.items())))


def write_into(file: IO[bytes], values: Mapping[str, Tensor | Pieces], metadata: Mapping[str, str]) -> None:
    tensors = {name: value.like if isinstance(value, Pieces) else value for name, value in values.items()}
    names = sorted(tensors, key=lambda name: (-tensors[name].itemsize, name))  # Widest first keeps each aligned.
    entries: dict[str, object] = {"__metadata__": dict(metadata)}
    offset = 0
    for name in names:
        tensor = tensors[name]
        span = [offset, offset + tensor.nbytes]
        entries[name] = {"dtype": _CODES[tensor.dtype], "shape": list(tensor.shape), "data_offsets": span}
        offset = span[1]
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    file.write(len(text).to_bytes(8, "little") + text)
    for name in names:
        file.writelines(bytes_of(values[name]))


def bytes_of(value: Tensor | Pieces) -> Iterator[bytes | memoryview]:
    """Each part is valid until the next is asked for."""
    if isinstance(value, Pieces):
        yield from value.data()
    else:
        dense = value.detach().cpu().contiguous()
        yield raw_bytes(dense)


def raw_bytes(dense: Tensor) -> memoryview:
    """The memory of a contiguous CPU tensor, which must outlive the view."""
    return memoryview((ctypes.c_char * dense.nbytes).from_address(dense.data_ptr()) if dense.nbytes else b"")
