"""Latents on their way to a file, kept on disk so that memory is flat in a clip's length."""

from collections.abc import Iterator
from typing import IO

import torch
from torch import Tensor

from .._checkpoints import tensorfile
from .._checkpoints.tensorfile import Pieces


class Spool:
    """A (C, T, H, W) tensor that grows along time in the scratch `file`."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file, self._chunks = file, list[tuple[int, int]]()
        self._like = torch.empty(0, device="meta")

    def append(self, chunk: Tensor) -> None:
        dense = chunk.cpu().contiguous()
        self._chunks.append((self._file.tell(), dense[0].nbytes))
        self._file.write(tensorfile.raw_bytes(dense))
        self._file.flush()  # So that a full disk shows here.
        frames = chunk.shape[1] + (self._like.shape[1] if self._like.ndim == 4 else 0)
        self._like = torch.empty(len(chunk), frames, *chunk.shape[2:], dtype=chunk.dtype, device="meta")

    def pieces(self) -> Pieces:
        def data() -> Iterator[bytes]:
            for channel in range(len(self._like)):
                for offset, size in self._chunks:
                    self._file.seek(offset + channel * size)
                    yield self._file.read(size)

        return Pieces(self._like, data)
