"""What every convolution kernel has in common: a description of the work, and an account of its memory."""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .tensors import without_autocast

Pad = tuple[int, int, int, int]
"""Lines to add on the left, right, top and bottom."""
NO_PAD: Pad = (0, 0, 0, 0)
LIGHT_WEIGHT = 1 << 18
"""Elements. On a GPU, sparing the copy of a smaller weight is not worth a launch."""


class ConvSpec(NamedTuple):
    """One convolution of a whole feature map. Time is never padded, and a 4-D weight acts on each frame of a clip."""

    weight_shape: tuple[int, ...]
    stride: tuple[int, ...]
    """One entry for each axis of the kernel."""
    groups: int
    upsample: bool
    """Every pixel is repeated 2×2 first. The kernel is then 3×3, and padding counts the input's pixels."""
    input_shape: tuple[int, ...]
    output_shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    stored_dtype: torch.dtype | None = None
    """That of the layer's weight, or None if the kernel is handed a sum of its slices."""
    sliced: bool = False
    """The weight is one slice in time of the layer's, and so has gaps."""
    needs_grad: bool = False
    banded: bool = False
    prepacked: bool = False
    """The prepared weights are kept between calls, so preparing them costs neither time nor memory."""
    weight_limit: float = math.inf
    """The most bytes to spend on transformed weights."""


class ConvBand(NamedTuple):
    """The part of a convolution that one call of its kernel computes."""

    input_shape: tuple[int, ...]
    """With the padding."""
    output_shape: tuple[int, ...]
    pad: Pad
    dense: bool
    """False if the input is a slice of a larger tensor."""
    repeats: bool
    """True if several bands have this shape."""


class Applied(NamedTuple):
    """A norm or an activation of one map: the name of the backend's kernel, and the settings that it is given."""

    name: str
    settings: Mapping[str, Any]


class ConvKernel:
    """`kernel(pieces, kernel.prepare(weight), bias, pad)` convolves the consecutive rows in `pieces`."""

    tile_rows = 1
    """Bands should be multiples of this many rows."""
    takes_pieces = False
    """True if the input may come in several pieces, which saves joining them."""
    adds_bias_for_free = False
    takes_input_bias = False
    """True if it acts on each pixel alone, so that a bias that is pending on its input can be moved behind it."""
    takes_shortcut = False
    """True if a call takes the keyword `shortcut`: the pieces of a map that it adds to its result.

    Only such a kernel is asked for `norm_before`.
    """

    def __init__(self, spec: ConvSpec, dtype: torch.dtype | None = None) -> None:
        self.spec = spec
        self.dtype = dtype or spec.dtype
        """What it computes in, and the dtype of the weight and the bias that it is given."""

    def __call__(
        self, pieces: Sequence[Tensor], prepared: Any, bias: Tensor | None, pad: Pad, tables: Any = None
    ) -> Tensor:
        """`tables` is a dict in which a kernel may leave what the next band of the same shape can use again."""
        with without_autocast(self.spec.device):
            y = self.convolve([piece.to(self.dtype) for piece in pieces], prepared, bias, pad, tables)
        return y.to(self.spec.dtype)

    def prepare(self, weight: Tensor) -> Any:
        """The weight in the form that `convolve` takes."""
        return weight

    def convolve(self, pieces: Sequence[Tensor], prepared: Any, bias: Tensor | None, pad: Pad, tables: Any) -> Tensor:
        raise NotImplementedError

    def norm_before(self, applied: Applied) -> Callable[..., Any] | None:
        """If a call can apply that to its input: what makes its keyword `norm` from the norm's reduced values."""
        return None

    @property
    def form(self) -> Hashable:
        """Kernels of equal form can share prepared weights."""
        return type(self).__name__, self.dtype, self.spec.weight_shape, self.spec.upsample, self.spec.sliced

    @property
    def weight_bytes(self) -> int:
        return math.prod(self.spec.weight_shape) * self.dtype.itemsize

    @property
    def weight_is_converted(self) -> bool:
        return self.spec.stored_dtype != self.dtype

    def prepared_bytes(self) -> int:
        """What the prepared weights take beside the layer's own."""
        return self.weight_bytes * self.weight_is_converted

    def preparing_bytes(self) -> float:
        """What `prepare` needs beside its result."""
        return 0

    def table_bytes(self, band: ConvBand) -> tuple[Hashable, int] | None:
        """A name for what this band leaves in `tables`, and its size."""
        return None

    def workspace(self, band: ConvBand) -> float:
        """An upper bound on the bytes that a call needs beside its input, its prepared weights and its result."""
        read, written = (math.prod(shape) * self.dtype.itemsize for shape in (band.input_shape, band.output_shape))
        work = self.convolve_workspace(band, read, written)
        if self.dtype == self.spec.dtype:
            return work
        # The input and the result also exist in the wider dtype. An upsampler's large workspace is freed by then.
        narrow = written * self.spec.dtype.itemsize / self.dtype.itemsize
        return read + written + max(work - self.spec.upsample * narrow, 0)

    def convolve_workspace(self, band: ConvBand, read: int, written: int) -> float:
        """As `workspace`, for `convolve` alone. `read` and `written` are the bytes of its input and its result."""
        raise NotImplementedError
