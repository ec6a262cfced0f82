"""Large buffers on the CPU, without a page fault for every 4 KiB."""

import ctypes
import functools
import mmap
import platform
from collections.abc import Callable

import torch
from torch import Tensor

_ALWAYS_FRESH = 32 << 20
"""From this size, glibc never reuses a block: each comes from the kernel, and faulting it in outweighs filling it."""


@functools.cache
def _madvise() -> Callable[..., int]:
    return ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)(
        ("madvise", ctypes.CDLL(None))
    )


def empty_in_huge_pages(*shape: int, device: torch.device) -> Tensor:
    """An empty float32 tensor."""
    return in_huge_pages(torch.empty(shape, dtype=torch.float32, device=device))


def in_huge_pages(tensor: Tensor) -> Tensor:
    """`tensor`, which is new and dense. The advice, which NumPy gives for its arrays too, is for this block alone."""
    if tensor.is_cpu and tensor.nbytes >= _ALWAYS_FRESH and hasattr(mmap, "MADV_HUGEPAGE"):
        skipped = -tensor.data_ptr() % mmap.PAGESIZE
        _madvise()(tensor.data_ptr() + skipped, tensor.nbytes - skipped, mmap.MADV_HUGEPAGE)
    return tensor


def keep_freed_memory() -> None:
    """Let the next pass reuse this one's pages. It affects the whole process, so only our commands ask for it."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold, libc = -1, -3, ctypes.CDLL(None)
        libc.mallopt(mmap_threshold, _ALWAYS_FRESH)
        libc.mallopt(trim_threshold, 512 << 20)


@functools.cache
def reuse_band_memory() -> None:
    """Stop glibc from returning a band's scratch to the kernel, which the next band would then fault in again.

    glibc returns memory once twice the largest block that it has seen freed lies unused. The block here is never
    touched, and has the effect that freeing any tensor of its size has.
    """
    bytes(_ALWAYS_FRESH - (1 << 20))
