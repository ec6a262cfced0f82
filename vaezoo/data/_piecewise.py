"""Writes a safetensors file piece by piece, which the library cannot: a long clip's latents are never all in memory."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import IO, NamedTuple

from torch import Tensor

from .._checkpoints.tensorfile import DTYPES, raw_bytes

_CODES = {dtype: code for code, dtype in DTYPES.items()}


class Pieces(NamedTuple):
    """A tensor too large to hold: `like` is its twin on the meta device, and `data()` yields its bytes in order."""

    like: Tensor
    data: Callable[[], Iterable[bytes]]


def write(file: IO[bytes], values: Mapping[str, Tensor | Pieces], metadata: Mapping[str, str]) -> None:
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
