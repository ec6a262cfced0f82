"""Turns a launcher into a torch operator, and tensors into a kernel's arguments."""

import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar, cast

import torch
import triton
from torch import Tensor

from ..devices import is_out_of_memory
from ..interface import KernelError
from ..replay import as_one_call
from ..tensors import is_channels_last, to_channels_last
from ..torch_private import is_watched

Launcher = TypeVar("Launcher", bound=Callable[..., None])

TILE_ELEMENTS, WARPS = 4096, 8
"""Each thread then has two 128-bit loads of half precision for every input."""
MAX_TILE_CHANNELS = 128
MAX_PARTS, MIN_TILES_PER_PART = 2048, 8
"""A kernel that sums over pixels writes one part for each program. These keep the parts a few percent of the input."""
_LIBRARY = torch.library.Library("vaezoo", "FRAGMENT")
INTERPRETED = bool(triton.knobs.runtime.interpret)


def runs_on(device: torch.device) -> bool:
    return device.type in ("cuda", "meta") or (device.type == "cpu" and INTERPRETED)


def operator(*outputs: str) -> Callable[[Launcher], Launcher]:
    """Register a launcher, which writes into its arguments `outputs`.

    Profilers then see it, and on meta it is skipped.
    """

    def register(launcher: Launcher) -> Launcher:
        name = launcher.__name__.lstrip("_")
        _LIBRARY.define(name + torch.library.infer_schema(launcher, mutates_args=outputs))
        _LIBRARY.impl(name, launcher, "CompositeExplicitAutograd")
        _LIBRARY.impl(name, lambda *arguments: None, "Meta")
        registered = getattr(torch.ops.vaezoo, name).default

        def call(out: Tensor, *arguments: Any) -> None:
            # The way through torch's dispatcher and back to Python takes as long as the launch itself.
            (registered if out.is_meta or is_watched() else launcher)(out, *arguments)

        return cast(Launcher, call)

    return register


class Tiling(NamedTuple):
    """How a feature map is shared out: each program takes `tiles_per_part` tiles of some pixels and channels."""

    shape: tuple[int, ...]
    tile_pixels: int
    tile_channels: int
    tiles_per_part: int

    @classmethod
    def of(cls, x: Tensor, *, all_channels: bool = False, summing: bool = False, gathering: bool = False) -> "Tiling":
        """Kernels that sum over pixels or gather their input need more registers, and get half the tile."""
        channels = next_power_of_2(x.shape[1])
        channels = channels if all_channels else min(channels, MAX_TILE_CHANNELS)
        pixels = max(1, TILE_ELEMENTS // (2 if summing or gathering else 1) // channels)
        tiles = max(MIN_TILES_PER_PART, divided_up(math.prod(x.shape[2:]), pixels * MAX_PARTS)) if summing else 1
        return cls(tuple(x.shape), pixels, channels, tiles)

    @property
    def parts(self) -> int:
        """The programs that share the pixels of one sample."""
        return divided_up(math.prod(self.shape[2:]), self.tile_pixels * self.tiles_per_part)

    def launch(self, kernel: Any, device: torch.device, *arguments: Any, **constants: Any) -> None:
        """The kernel's last arguments are the sizes of the map, and `parts`."""
        batch, channels, *_, height, width = self.shape
        sizes = (channels, math.prod(self.shape[2:]), height, width, self.parts)
        programs = batch * self.parts * divided_up(channels, self.tile_channels)
        launch(
            kernel,
            programs,
            device,
            *arguments,
            *sizes,
            PIXELS=self.tile_pixels,
            CHANNELS=self.tile_channels,
            **constants,
        )


SIZES = ["pixels", "height", "width", "parts"]
"""For `do_not_specialize`: Triton would otherwise compile anew when one of them becomes 1 or a multiple of 16."""


@as_one_call
def launch(
    kernel: Any, programs: int, device: torch.device, *arguments: Any, num_warps: int = WARPS, **constants: Any
) -> None:
    if device.type == "cuda" and device.index != torch.cuda.current_device():
        with torch.cuda.device(device):
            return launch(kernel, programs, device, *arguments, num_warps=num_warps, **constants)
    try:
        kernel.run(*arguments, grid=(programs,), warmup=False, num_warps=num_warps, enable_fp_fusion=True, **constants)
    except Exception as error:  # Triton, its C compiler and the driver each raise errors of their own.
        if is_out_of_memory(error):
            raise
        raise KernelError(kernel.__name__.removesuffix("_kernel")) from error


def divided_up(count: int, size: int) -> int:
    """`triton.cdiv`, which is many times slower outside a kernel."""
    return -(-count // size)


def next_power_of_2(count: int) -> int:
    return 1 << (count - 1).bit_length()


def readable(x: Any) -> Any:
    """A feature map, or None, in a layout that the kernels read: any strides, but the channels innermost."""
    return x if x is None or is_channels_last(x) or x.shape[1] == 1 else to_channels_last(x)


def strided(x: Tensor | None) -> tuple[Any, ...] | None:
    """A feature map as a kernel's argument: with the strides of its samples, frames, rows and columns."""
    if x is None:
        return None
    strides = [stride if size > 1 else 0 for size, stride in zip(x.shape, x.stride())]
    return x, strides[0], strides[2] if x.ndim == 5 else 0, strides[-2], strides[-1]


def addressed(x: Tensor | None) -> tuple[Any, ...] | None:
    """As `strided`, but if the pixels are evenly spaced, with that one stride, which saves the kernel two divisions."""
    if x is None:
        return None
    axes = [(size, stride) for size, stride in zip(x.shape[2:], x.stride()[2:]) if size > 1]
    if any(outer != size * stride for (_, outer), (size, stride) in itertools.pairwise(axes)):
        return strided(x)
    return x, x.stride(0) if len(x) > 1 else 0, axes[-1][1] if axes else 0


def dense(values: Any) -> Any:
    return values if values is None else values.contiguous()


def per_sample(values: Tensor | None) -> tuple[Tensor, int] | None:
    """Dense (C,) or (B, C) values as a kernel's argument: with the stride of their samples."""
    if values is None:
        return None
    return values, values.stride(0) if values.ndim == 2 and len(values) > 1 else 0
