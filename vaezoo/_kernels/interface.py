"""What a backend provides."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from .convolution import ConvKernel, ConvSpec


class KernelError(RuntimeError):
    """A Triton kernel did not compile or launch. Its argument is the kernel's name, and its cause says why."""


@dataclass(frozen=True, eq=False)
class Kernel:
    """A function on tensors, with an upper bound on the memory that it needs beside its inputs and its result."""

    run: Callable[..., Tensor]
    workspace: Callable[..., float]
    """Given the dtype and `run`'s settings by keyword: that bound, in copies of the larger of input and result."""
    fusable_as: str | None = None
    """The name under which a convolution may take this kernel in. See `Applied`."""


def no_workspace(*_: Any, **__: Any) -> float:
    return 0


@dataclass(frozen=True, eq=False)
class Backend:
    """A set of kernels. The functions of the same names in `torch/` define what each computes."""

    name: str
    channels_last: bool
    fuses: bool
    """True if its kernels add a bias and a shortcut, and write to a given place, at no extra cost."""
    band_bytes: int | None
    """The size of the bands in which it is fastest, or None if that is on whole tensors."""
    convolution: Callable[[ConvSpec], ConvKernel]
    """Chooses the kernel for a convolution."""
    fill_border: Callable[..., Tensor]
    linear: Kernel
    finish: Kernel
    gate: Kernel
    pixel_norm: Kernel
    group_norm: Kernel
    moments: Kernel
    group_affine: Kernel
    scale_shift: Kernel
    fold: Kernel
    unfold: Kernel
    attention: Kernel
    """Its workspace is in bytes, and is given the shapes of the queries and the keys."""
    rotated_heads: Kernel
    window_attention: Kernel
    """Its workspace is in bytes too."""

    @property
    def prefers_bands(self) -> bool:
        return self.band_bytes is not None
