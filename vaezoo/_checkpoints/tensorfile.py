"""The safetensors container."""

import contextlib
import ctypes
import json
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path

import torch
from safetensors import SafetensorError, TensorSpec, safe_open, serialize_file
from torch import Tensor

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


def header(path: Path) -> tuple[dict[str, Tensor], dict[str, str]]:
    """The tensors on the meta device, and the metadata."""
    with safe_open(path, "pt") as file:
        slices = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118
        shapes = {name: (part.get_shape(), DTYPES.get(part.get_dtype(), torch.uint8)) for name, part in slices.items()}
        return {n: torch.empty(s, dtype=d, device="meta") for n, (s, d) in shapes.items()}, file.metadata() or {}


def read(path: Path, names: Iterable[str]) -> dict[str, Tensor]:
    """These may be views of the mapped file."""
    with safe_open(path, "pt") as file:
        return {name: file.get_tensor(name) for name in names}


def write(path: Path, tensors: Mapping[str, Tensor], metadata: Mapping[str, str]) -> None:
    """To a new file. This goes below `safetensors.torch`, which needs NumPy and refuses tensors that share memory."""
    dense = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    specs = {
        name: TensorSpec(
            dtype=str(t.dtype).removeprefix("torch."), shape=t.shape, data_ptr=t.data_ptr(), data_len=t.nbytes
        )
        for name, t in dense.items()
    }
    path.touch()
    mode = path.stat().st_mode  # The library's file would be its owner's alone, whatever the umask.
    path.unlink()
    try:
        # The library writes through a temporary file of its own. In this folder, `sweep` finds it after a kill.
        with tempfile.TemporaryDirectory(".partial", ".vaezoo-", path.parent) as folder:
            serialize_file(specs, written := Path(folder, "weights"), dict(metadata))
            _sort_metadata(written)
            written.rename(path)
    except SafetensorError as error:
        raise OSError(str(error)) from error
    with contextlib.suppress(OSError):  # Some file systems have no modes.
        path.chmod(mode)


def _sort_metadata(path: Path) -> None:
    """The library orders it at random, so the same model would get another checksum in every save."""
    with open(path, "rb+") as file:
        entries = json.loads(file.read(size := int.from_bytes(file.read(8), "little")))
        entries["__metadata__"] = dict(sorted(entries["__metadata__"].items()))
        file.seek(8)
        file.write(json.dumps(entries, separators=(",", ":"), ensure_ascii=False).encode().ljust(size))


def raw_bytes(dense: Tensor) -> memoryview:
    """The memory of a contiguous CPU tensor, which must outlive the view."""
    return memoryview((ctypes.c_char * dense.nbytes).from_address(dense.data_ptr()) if dense.nbytes else b"")
