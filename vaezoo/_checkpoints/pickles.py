"""torch's pickle containers, read with its weights-only loader. Foreign objects become inert placeholders."""

import pickle
import re
import threading
import warnings
import zipfile
from collections import OrderedDict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .._errors import CheckpointError
from . import recent_pickles

MAX_FOREIGN = 256
MAX_DEPTH = 4
_ALLOWLIST = threading.Lock()  # torch keeps one for the whole process.


class _Placeholder:
    """Stands in for any class or function that a pickle names. It takes whatever it is given, and does nothing."""

    container: type | None = None
    """The loader fills only real lists and dicts, so the placeholder of a subclass of one makes a real one."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        return cls.container() if cls.container else super().__new__(cls)

    def __setstate__(self, state: Any) -> None:
        pass


class Pickle:
    def __init__(self, path: Path) -> None:
        # torch reads any path that ends in .safetensors as that format, and can only map a file that it has by path.
        self.path, self.mapped = path, zipfile.is_zipfile(path) and not path.name.endswith(".safetensors")
        self._is_recent = recent_pickles.protocol_of(path) >= 4
        self._placeholders: dict[str, type[_Placeholder]] = {}

    def tensors(self) -> dict[str, Tensor]:
        """Every tensor, named by its path through nested dicts. In a `mapped` file they are read when touched."""
        if self._is_recent:
            return flatten(recent_pickles.load(self.path, self.mapped))
        if self.mapped and not self._placeholders:
            for name in torch.serialization.get_unsafe_globals_in_checkpoint(self.path)[:MAX_FOREIGN]:
                self._stand_in(name)
        for _ in range(MAX_FOREIGN):
            allowed: Any = [(kind, name) for name, kind in self._placeholders.items()]
            try:
                with (
                    _ALLOWLIST,
                    torch.serialization.safe_globals(allowed),
                    warnings.catch_warnings(),
                    open(self.path, "rb") as file,
                ):
                    warnings.simplefilter("ignore")
                    return flatten(
                        torch.load(self.path if self.mapped else file, "cpu", weights_only=True, mmap=self.mapped)
                    )
            except pickle.UnpicklingError as error:
                self._learn(str(error))
        raise CheckpointError(f"holds more than {MAX_FOREIGN} kinds of foreign objects")

    def _stand_in(self, name: str) -> None:
        self._placeholders[name] = type(f"Placeholder{len(self._placeholders)}", (_Placeholder,), {})

    def _learn(self, message: str) -> None:
        """The loader names one obstacle at a time."""
        if blocked := re.search(r"GLOBAL (\S+) whose module", message):
            raise recent_pickles.untrusted(blocked[1])
        if unknown := re.search(r"Unsupported global: GLOBAL (\S+)", message):
            name = unknown[1] if "." in unknown[1] else f"builtins.{unknown[1]}"
            if name not in self._placeholders:
                return self._stand_in(name)
        if filled := re.search(r"Can only (append|extend|SETITEM).*Placeholder(\d+)", message):
            list(self._placeholders.values())[int(filled[2])].container = (
                OrderedDict if filled[1] == "SETITEM" else list
            )
            return None
        cause = message.partition("WeightsUnpickler error:")[2].strip().partition("\n")[0]
        raise CheckpointError(f"is a pickle that torch's weights-only loader refuses ({cause[:120]})")


def flatten(value: Any) -> dict[str, Tensor]:
    found: dict[str, Tensor] = {}
    level, seen = [("", value)], set()
    for _ in range(MAX_DEPTH):
        deeper = []
        for prefix, mapping in level:
            if isinstance(mapping, Mapping) and id(mapping) not in seen:
                seen.add(id(mapping))
                entries = [(prefix + key, item) for key, item in mapping.items() if isinstance(key, str)]
                found |= {name: item for name, item in entries if isinstance(item, Tensor)}
                deeper += [(name + ".", item) for name, item in entries if isinstance(item, Mapping)]
        level = deeper
    return found
