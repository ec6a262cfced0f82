"""Budgets as users give them."""

import math
import numbers
import re
from fractions import Fraction

from .._errors import BudgetError, UsageError

_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "t": 10**12, "ki": 2**10, "mi": 2**20, "gi": 2**30, "ti": 2**40}
_UNLIMITED = 1 << 62
"""Any larger budget means the same, and would not convert to a float."""


def parse_bytes(value: object, name: str = "max_memory") -> int:
    pattern = r"\s*(\d{1,1000}\.?\d{0,100}|\.\d{1,100})\s*([kmgt]i?)?b?\s*"
    if isinstance(value, str) and (match := re.fullmatch(pattern, value.lower())):
        return min(int(Fraction(match[1]) * _UNITS[match[2] or ""]), _UNLIMITED)
    if isinstance(value, int | float | numbers.Real) and not isinstance(value, bool) and 0 <= value < math.inf:  # type: ignore[operator]
        return min(int(value), _UNLIMITED)  # type: ignore[arg-type]
    raise UsageError(f"{name} must be a number of bytes or text such as '512MiB' or '2GB', not {value!r:.80}.")


def too_small(budget: int, minimum: int, direction: str, shape: tuple[int, ...]) -> BudgetError:
    error = BudgetError(
        f"max_memory is {budget} bytes, but the smallest budget that can {direction} the shape {shape} is "
        f"{minimum} bytes ({math.ceil(minimum / 2**20 * 10) / 10} MiB)."
    )
    error.minimum = minimum
    return error
