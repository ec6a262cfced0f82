"""Feature maps whose last pass over memory is put off, so that it can be fused with the next one.

A convolution leaves its bias pending, and an addition its shortcut. The norm that follows adds both as it reads. That
norm is pending in turn, so that it can write straight into the padded input of the next convolution.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from .._bands.graph import TensorOrLazy, rowwise
from .._kernels.convolution import NO_PAD, Applied, Pad
from .._kernels.interface import Backend
from .._kernels.tensors import at_least_fp32, empty_channels_last


@dataclass(frozen=True)
class Pass:
    """One kernel that has not run yet: `kernel(**maps, **reductions, out=place)`."""

    kernel: Callable[..., Any]
    maps: dict[str, TensorOrLazy]
    shape: tuple[int, ...]
    dtype: torch.dtype
    reductions: dict[str, Any] = field(default_factory=dict)
    copies: float = 0
    """The kernel's workspace, as for `rowwise`."""
    takes_residual: bool = False
    """True if the kernel can add one more map, named `residual`, to its result."""
    applied: Applied | None = None
    """As in `Operation`."""

    def run(self, places: bool) -> TensorOrLazy:
        """With `places`, the result is allocated here, for a kernel that cannot do so itself."""
        kernel, names, shape, dtype = self.kernel, [*self.maps, *self.reductions], self.shape, self.dtype
        height = next(iter(self.maps.values())).shape[-2]

        def on_bands(*values: Tensor) -> Tensor:
            if not places:
                return kernel(**dict(zip(names, values)))
            rows = values[0].shape[-2] * shape[-2] // height
            out = empty_channels_last((*shape[:-2], rows, shape[-1]), dtype, values[0].device)
            kernel(**dict(zip(names, values)), out=out)
            return out

        maps, reductions = self.maps.values(), list(self.reductions.values())
        return rowwise(
            on_bands, *maps, shape=shape, dtype=dtype, reductions=reductions, copies=self.copies, applied=self.applied
        )


class Pending:
    """The value `term + bias + shortcut`, where the last two may be None, and `term` may be a `Pass`."""

    def __init__(
        self,
        backend: Backend,
        term: TensorOrLazy | Pass,
        bias: Tensor | None = None,
        shortcut: TensorOrLazy | None = None,
    ) -> None:
        self.backend, self.term, self.bias, self.shortcut = backend, term, bias, shortcut
        self.shape, self.dtype, self.ndim = tuple(term.shape), term.dtype, len(term.shape)

    @property
    def source(self) -> TensorOrLazy:
        """A map that this one is made from, which tells the device, and whether there is a graph."""
        return next(iter(self.term.maps.values())) if isinstance(self.term, Pass) else self.term

    @property
    def device(self) -> torch.device:
        return self.source.device

    @property
    def has_only_bias(self) -> bool:
        return self.bias is not None and self.shortcut is None and not isinstance(self.term, Pass)

    def settle(self, value: TensorOrLazy) -> None:
        """Note where the value has been written, and let go of what it was made from."""
        self.term, self.bias, self.shortcut = value, None, None

    def as_pass(self) -> Pass:
        """What writes the value to a given place."""
        if isinstance(self.term, Pass):
            return self.term
        if self.bias is None and self.shortcut is None:
            return Pass(lambda x, out: out.copy_(x), {"x": self.term}, self.shape, self.dtype)
        return self.finishing(None)

    def finishing(self, activation: str | None) -> Pass:
        """What writes the activation of the value."""
        if isinstance(self.term, Pass):
            self.computed()
        finish, bias = self.backend.finish.run, self.bias
        maps: Any = {"x": self.term} | ({} if self.shortcut is None else {"residual": self.shortcut})
        return Pass(lambda **given: finish(**given, bias=bias, activation=activation), maps, self.shape, self.dtype)

    def computed(self) -> TensorOrLazy:
        if isinstance(self.term, Pass) or self.bias is not None or self.shortcut is not None:
            self.settle(self.as_pass().run(places=True))
        return self.term  # type: ignore[return-value]

    def computed_inside(self, pad: Pad = NO_PAD) -> Tensor:
        """A new tensor with the value inside a border of `pad`, which is left empty. Not for lazy maps."""
        (left, right, top, bottom), (height, width) = pad, self.shape[-2:]
        shape = (*self.shape[:-2], top + height + bottom, left + width + right)
        padded, last = empty_channels_last(shape, self.dtype, self.device), self.as_pass()
        inside = padded[..., top : top + height, left : left + width]
        last.kernel(**last.maps, **last.reductions, out=inside)
        self.settle(inside)
        return padded

    def less_bias(self) -> tuple[TensorOrLazy, Tensor | None]:
        """A computed map and a bias whose sum is the value."""
        if isinstance(self.term, Pass) or self.shortcut is not None:
            return self.computed(), None
        return self.term, self.bias

    def __add__(self, other: Pending | TensorOrLazy) -> Pending:
        other = other if isinstance(other, Pending) else Pending(self.backend, other)
        if (self.shape, self.dtype) != (other.shape, other.dtype):
            return Pending(self.backend, self.computed() + other.computed())  # type: ignore[operator]
        for last, addend in ((other, self), (self, other)):
            if isinstance(last.term, Pass) and last.term.takes_residual:
                residual, bias = addend.less_bias()
                fused = replace(last.term, maps=last.term.maps | {"residual": residual}, takes_residual=False)
                return Pending(self.backend, fused) if bias is None else Pending(self.backend, fused.run(True), bias)
        (shortcut, first), (term, second) = self.less_bias(), other.less_bias()
        bias = first if second is None else second if first is None else at_least_fp32(first) + second
        return Pending(self.backend, term, bias, shortcut)

    __radd__ = __add__
