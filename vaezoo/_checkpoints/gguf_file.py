"""GGUF files, as stable-diffusion.cpp writes them. The `gguf` package reads them, and widens quantised tensors."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .._errors import CheckpointError, naming_missing_extras

_PLAIN = {"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_PLAIN |= {"I64": torch.int64, "I32": torch.int32, "I16": torch.int16, "I8": torch.int8}


class GGUFFile:
    def __init__(self, path: Path) -> None:
        with naming_missing_extras():
            import gguf

        self._entries = {entry.name: entry for entry in gguf.GGUFReader(path).tensors}
        self.tensors = {
            name: torch.empty(_shape_of(entry), dtype=_PLAIN.get(entry.tensor_type.name, torch.float32), device="meta")
            for name, entry in self._entries.items()
        }

    def read(self, names: Sequence[str]) -> dict[str, Tensor]:
        return {name: self._values(name).view(self.tensors[name].shape) for name in names}

    def _values(self, name: str) -> Tensor:
        import gguf

        entry = self._entries[name]
        if entry.tensor_type.name in _PLAIN:
            copy = entry.data.astype(entry.data.dtype.newbyteorder("="), subok=False)
            return torch.from_numpy(copy).view(self.tensors[name].dtype)
        try:
            return torch.from_numpy(gguf.dequantize(entry.data, entry.tensor_type))
        except NotImplementedError:
            kind = entry.tensor_type.name
            raise CheckpointError(f"has {name[:120]} quantised as {kind}, which the gguf package cannot read") from None


def _shape_of(entry: Any) -> list[int]:
    """GGUF lists the fastest axis first."""
    return [int(size) for size in reversed(entry.shape)]
