"""Tells whether a file or a model is still what it was."""

import hashlib
from collections.abc import Mapping
from pathlib import Path

from torch import Tensor

from .._checkpoints.tensorfile import raw_bytes
from .._errors import UsageError


def stat_of(path: Path) -> list[int]:
    """While these match, a file is not hashed again."""
    status = path.stat()
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns]


def of_file(path: Path) -> str:
    if not path.is_file():
        path.stat()  # Says why, if the file is absent.
        raise OSError("is no regular file")
    digest = hashlib.sha256()
    with open(path, "rb") as file:
        while block := file.read(1 << 20):
            digest.update(block)
    return digest.hexdigest()


def of_weights(weights: Mapping[str, Tensor]) -> str:
    """Of the names and the values in float32, so that no layout changes it."""
    digest = hashlib.sha256()
    for name, tensor in sorted(weights.items()):
        if tensor.is_meta:
            raise UsageError(
                "The model's weights are offloaded, so they cannot be identified. Load it without offloading."
            )
        dense = (tensor.float() if tensor.is_floating_point() else tensor).cpu().contiguous()
        digest.update(name.encode())
        digest.update(raw_bytes(dense))
    return digest.hexdigest()
