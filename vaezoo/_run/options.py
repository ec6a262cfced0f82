"""What a caller may choose about a pass."""

import math
import numbers
import re
from collections.abc import Hashable, Sequence
from fractions import Fraction
from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from .._chunking import Timing
from .._errors import UsageError

_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "t": 10**12, "ki": 2**10, "mi": 2**20, "gi": 2**30, "ti": 2**40}
_SIZE = r"\s*(\d{1,1000}\.?\d{0,100}|\.\d{1,100})\s*([kmgt]i?)?b?\s*"
UNLIMITED = 1 << 62
"""Any larger budget means the same, and would not convert to a float."""


def parse_bytes(value: object, name: str = "max_memory") -> int:
    if isinstance(value, str) and (match := re.fullmatch(_SIZE, value.lower())):
        return min(int(Fraction(match[1]) * _UNITS[match[2] or ""]), UNLIMITED)
    is_number = isinstance(value, int | float | numbers.Real) and not isinstance(value, bool)
    if is_number and 0 <= value < math.inf:  # type: ignore[operator]
        return min(int(value), UNLIMITED)  # type: ignore[call-overload]
    raise UsageError(f"{name} must be a number of bytes or text such as '512MiB' or '2GB', not {value!r:.80}.")


class SharedBudget(NamedTuple):
    """Given as `max_memory` to a pass that shares its budget with a later one."""

    max_memory: int
    saved_activation_limit: float


class Options(NamedTuple):
    """The keywords that every encoding and decoding call has."""

    max_memory: int | None = None
    wrap: str | None = None
    group: ProcessGroup | None = None
    output_device: torch.device | str | None = None
    window: tuple[int, int] | None = None
    output_dtype: torch.dtype | None = None
    saved_activation_limit: float = math.inf
    """The bytes that the pass may keep for its backward pass, while other passes run within the same budget."""

    @property
    def restriction(self) -> str | None:
        """The name of an option that a plain pass on whole tensors cannot honour."""
        if self.group is not None:
            return "group"
        if self.wrap is not None:
            return "wrap"
        return None if self.max_memory is None else "max_memory"


class Extras(NamedTuple):
    """The keywords that only some models and directions have."""

    clamp: bool = True
    timestep: float | Sequence[float] | Tensor | None = None
    generator: torch.Generator | Sequence[torch.Generator] | None = None
    timing: Timing | None = None
    """In place of the model's own."""
    settings: Hashable = None
    """In place of the family's usual `Request.settings`."""
    noise: Tensor | None = None
    """In place of a diffusion decoder's own draw."""
