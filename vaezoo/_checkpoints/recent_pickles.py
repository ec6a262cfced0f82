"""Pickles of protocol 4 and 5, which torch's weights-only loader cannot parse.

They are read by an unpickler that never imports what a file names. A file gets only the functions that rebuild a
tensor, and an inert placeholder for anything else.
"""

import collections
import io
import pickle
import tarfile
import types
import zipfile
from pathlib import Path
from typing import Any

import torch

from .._errors import CheckpointError

_SYSTEM_MODULES = ("os", "posix", "nt", "sys")
_ALLOWED: dict[str, Any] = {
    "collections.OrderedDict": collections.OrderedDict,
    "torch._utils._rebuild_tensor_v2": torch._utils._rebuild_tensor_v2,
    "torch._utils._rebuild_tensor_v3": torch._utils._rebuild_tensor_v3,
    "torch._utils._rebuild_parameter": lambda tensor, *_: tensor,
    "torch._utils._rebuild_parameter_with_state": lambda tensor, *_: tensor,
    "torch._tensor._rebuild_from_type_v2": lambda rebuild, kind, arguments, state: rebuild(*arguments),
    "torch.storage._load_from_bytes": lambda data: torch.load(io.BytesIO(data), "cpu", weights_only=True),
}


class _Placeholder(dict[Any, Any]):
    """Takes whatever a pickle gives it. It is a dict, because some frameworks keep tensors in subclasses of one."""

    __hash__ = object.__hash__  # type: ignore[assignment]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    append = extend = add = __setstate__ = __call__ = __init__


class Unpickler(pickle.Unpickler):
    """Each name gets a new object, so that a pickle can change nothing that others use."""

    def find_class(self, module: str, name: str) -> Any:
        if module in _SYSTEM_MODULES:
            raise untrusted(f"{module}.{name}")
        if (allowed := _ALLOWED.get(f"{module}.{name}")) is not None:
            return lambda *arguments: allowed(*arguments)
        if module == "torch" and isinstance(dtype := vars(torch).get(name), torch.dtype):
            return dtype
        if name == "UntypedStorage":
            return types.SimpleNamespace(dtype=torch.uint8)
        return type("Placeholder", (_Placeholder,), {})


def protocol_of(path: Path) -> int:
    if not zipfile.is_zipfile(path):
        with open(path, "rb") as file:
            return file.read(2)[1]
    with zipfile.ZipFile(path) as archive:
        main = [name for name in archive.namelist() if name.endswith("/data.pkl")]
        return archive.open(main[0]).read(2)[1] if main else 0


def load(path: Path, mapped: bool) -> Any:
    restricted = types.SimpleNamespace(
        __name__="restricted", Unpickler=Unpickler, load=lambda file, **_: Unpickler(file).load()
    )
    with open(path, "rb") as file:
        if file.read(2) == b"PK":
            # torch.load hands such an archive to the TorchScript loader, which runs code.
            if any(name.lower().endswith("constants.pkl") for name in zipfile.ZipFile(file).namelist()):
                raise CheckpointError("is a TorchScript archive. Save the model's state_dict() instead")
        elif tarfile.is_tarfile(path):
            raise CheckpointError("is a tar archive. Unpack it first")
        else:
            file.seek(0)
            if not isinstance(
                first := Unpickler(file).load(), int
            ):  # torch.save begins with a number; pickle.dump not.
                return first
        file.seek(0)
        return torch.load(path if mapped else file, "cpu", restricted, weights_only=False, mmap=mapped)


def untrusted(name: str) -> CheckpointError:
    return CheckpointError(f"is a pickle that tries to call {name}. Nothing was run; do not trust this file")
