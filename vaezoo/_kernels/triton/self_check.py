"""Compares each kernel with its formula the first time that it runs on a device, and falls back if they differ.

A driver, a Triton version or a GPU that the kernels have never met must cost speed, and not give wrong pictures.
"""

import functools
import warnings
from collections.abc import Callable, Iterable
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from ..devices import is_capturing, is_out_of_memory, with_index
from ..interface import KernelError
from ..tensors import is_eager, needs_grad, to_channels_last

Function = TypeVar("Function", bound=Callable[..., Any])
TOLERANCES = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}
"""Of the largest difference over the largest value. The formulas round their intermediate results too."""

_failures: dict[torch.device, str] = {}
_probed: set[tuple[torch.device, torch.dtype]] = set()
_passed: set[tuple[str, torch.device, torch.dtype]] = set()


class Examples:
    """Makes small random arguments, without touching torch's own generators."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device, self.dtype, self._generator = device, dtype, torch.Generator().manual_seed(0)

    def values(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator, device="cpu", dtype=torch.float32).to(
            self.device, self.dtype
        )

    def map(self, channels: int = 96, frames: int = 2, height: int = 6, width: int = 10) -> Tensor:
        """By default its width is no power of two, and its last tile is not full."""
        return to_channels_last(self.values(2, channels, frames, height, width))

    def place(self) -> Tensor:
        """As `map`, but inside a larger tensor."""
        return self.map(frames=3, height=7, width=12)[:, :, 1:, :-1, 1:-1]


def failure_on(device: torch.device, dtype: torch.dtype) -> str | None:
    """Why the kernels are not used on `device`. One is tried first, so that no plan is made for a Triton that fails."""
    device = with_index(device)
    if (device, dtype) not in _probed and device.type != "meta" and dtype in TOLERANCES and not is_capturing(device):
        from .finish import finish

        with torch.no_grad():
            finish(Examples(device, dtype).map(), activation="silu")
        _probed.add((device, dtype))
    return _failures.get(device)


def checked(
    formula: Callable[..., Any],
    examples: Callable[[Examples], Iterable[tuple[Tensor, dict[str, Any]]]],
    comparable: Callable[[Any], Any] = lambda result: result,
) -> Callable[[Function], Function]:
    """Guard a function that launches kernels and has the signature of `formula`. For gradients, `formula` runs.

    Args:
        examples: Yields the first argument and the keywords of each call to compare.
        comparable: Brings results to one form, if the two may differ in it.
    """

    def guard(fast: Function) -> Function:
        def compare(device: torch.device, dtype: torch.dtype) -> None:
            found, expected = (
                [
                    (comparable(function(x, **keywords)), keywords.get("total"))
                    for x, keywords in examples(Examples(device, dtype))
                ]
                for function in (fast, formula)
            )
            for pair, expected_pair in zip(found, expected):
                for result, wanted in zip(*(_tensors(p) for p in (pair, expected_pair))):
                    gap = (result.float() - wanted.float()).abs().max() / wanted.float().abs().max()
                    if not gap <= TOLERANCES[dtype]:
                        raise ArithmeticError(f"it differs from its formula by {gap:.2g}")

        @functools.wraps(fast)
        def guarded(x: Tensor, **keywords: Any) -> Any:
            if (
                needs_grad(x, *keywords.values())
                or not is_eager(x)
                or x.dtype not in TOLERANCES
                or x.device in _failures
            ):
                return formula(x, **keywords)
            if x.is_meta:
                return fast(x, **keywords)
            try:
                key = (fast.__name__, x.device, x.dtype)
                if key not in _passed and not is_capturing(x.device):
                    compare(x.device, x.dtype)
                    _passed.add(key)
                return fast(x, **keywords)
            except Exception as error:  # Triton, its C compiler and the driver each raise errors of their own.
                if is_out_of_memory(error):
                    raise
                result = formula(x, **keywords)  # If this raises too, the arguments are at fault and not the kernel.
                note_failure(fast.__name__, x.device, error)
                return result

        return cast(Function, guarded)

    return guard


def _tensors(value: Any) -> list[Tensor]:
    if isinstance(value, Tensor):
        return [value]
    return [tensor for item in value or () for tensor in _tensors(item)]


def note_failure(name: str, device: torch.device, error: Exception) -> None:
    """From now on, `device` gets the torch backend."""
    origin = error.__cause__ if isinstance(error, KernelError) else error
    cause = (str(origin).strip().splitlines() or [type(origin).__name__])[-1][:200]
    message = f"the Triton kernel {name} failed on {device} ({cause})"
    if _failures.setdefault(device, message) is message:
        warnings.warn(f"vaezoo uses the slower torch backend, because {message}.", RuntimeWarning, stacklevel=2)
