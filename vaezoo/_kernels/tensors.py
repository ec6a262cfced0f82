"""Helpers for tensors with the axes (B, C, H, W) or (B, C, T, H, W), which every backend uses."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .replay import as_one_call
from .torch_private import is_transformed


def wide_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype in which sums over values of `dtype` are taken."""
    return torch.float64 if dtype == torch.float64 else torch.float32


def at_least_fp32(x: Tensor) -> Tensor:
    return x.to(wide_dtype(x.dtype))


def split_axis(x: Tensor, dim: int, sizes: Sequence[int]) -> Tensor:
    """`x.unflatten(dim, sizes)`, for which the tracing ONNX exporter infers wrong sizes when axes are dynamic."""
    dim %= x.ndim
    return x.view(*x.shape[:dim], *sizes, *x.shape[dim + 1 :]) if torch.jit.is_tracing() else x.unflatten(dim, sizes)


def channels_second(x: Tensor) -> Tensor:
    """`x.movedim(-1, 1)`, for which the tracing ONNX exporter writes an invalid permutation."""
    return x.movedim(x.ndim - 1, 1)


def to_frames(x: Tensor) -> Tensor:
    """(b, c, t, h, w) as (b·t, c, h, w). Images pass unchanged."""
    if x.ndim == 4:
        return x
    if is_traced() or not is_channels_last(x):
        return x.transpose(1, 2).flatten(0, 1)
    # torch reads the layout from every stride, that of a batch of one included, and this order gets that stride right.
    return x.movedim(1, -1).flatten(0, 1).movedim(-1, 1)


def from_frames(y: Tensor, like: Tensor) -> Tensor:
    """Undo `to_frames` for a result computed from the clips `like`."""
    return y if like.ndim == 4 else split_axis(y, 0, (like.shape[0], -1)).transpose(1, 2)


def is_channels_last(x: Tensor) -> bool:
    return x.stride(1) == 1


def _channels_last_strides(shape: Sequence[int]) -> tuple[int, ...]:
    strides = [max(shape[1], 1)]
    for size in reversed(shape[2:]):
        strides.append(strides[-1] * max(size, 1))
    return strides[-1], 1, *strides[-2::-1]


def to_channels_last(x: Tensor) -> Tensor:
    """`x` without gaps, and with the channels innermost."""
    if not is_traced() and x.stride() == _channels_last_strides(x.shape):
        return x
    return channels_second(x.movedim(1, -1).contiguous())


def empty_channels_last(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.empty_strided(shape, _channels_last_strides(shape), dtype=dtype, device=device)


def join(parts: Sequence[Tensor], dim: int) -> Tensor:
    """`torch.cat`, channels-last if the last part is. torch would fall back to its default layout for mixed parts."""
    if len(parts) == 1:
        return parts[0]
    if not is_channels_last(parts[-1]):
        return torch.cat(list(parts), dim)
    dim %= parts[0].ndim
    return channels_second(torch.cat([part.movedim(1, -1) for part in parts], -1 if dim == 1 else max(dim - 1, 0)))


def per_channel(values: Tensor, like: Tensor) -> Tensor:
    """(C,) or (B, C) values, shaped to broadcast against `like`."""
    return values.reshape(*values.shape, *(1,) * (like.ndim - 2))


def written(result: Tensor, out: Tensor | None) -> Tensor:
    """The result of a kernel, in `out` if its caller named a place for it."""
    return result if out is None else out.copy_(result)


def write_at(whole: Tensor, piece: Tensor, row: int) -> None:
    """Copy `piece` to the rows of `whole` from `row` on."""
    whole.narrow(-2, row, piece.shape[-2]).copy_(piece)


def overlap(
    piece: Sequence[int], whole: Sequence[int], position: Sequence[int]
) -> tuple[tuple[slice, ...], tuple[slice, ...]]:
    """For two shapes, of which `piece` begins at `position` in `whole`: the index of their common part in each."""
    in_piece, in_whole = [], []
    for piece_size, whole_size, start in zip(piece, whole, position):
        first = min(max(start, 0), whole_size)
        length = max(0, min(start + piece_size, whole_size) - first)
        skipped = max(-start, 0)
        in_piece.append(slice(skipped, skipped + length))
        in_whole.append(slice(first, first + length))
    return tuple(in_piece), tuple(in_whole)


def to_bytes(pixels: Tensor) -> Tensor:
    """From [-1, 1] to 0 to 255."""
    return pixels.detach().to(torch.float32, copy=True).clamp_(-1, 1).add_(1).mul_(127.5).round_().to(torch.uint8)


def is_traced() -> bool:
    """True while a compiler or an exporter records the operations instead of only running them."""
    return torch.compiler.is_compiling() or torch.jit.is_tracing()


def is_eager(x: Tensor) -> bool:
    """True if operations on `x` simply run: no tracer, tensor subclass or `torch.func` transform is involved."""
    return not is_traced() and type(x) in (Tensor, nn.Parameter) and not is_transformed()


def may_overwrite(x: Tensor) -> bool:
    """True if `x`, which the caller has just made, may be changed in place."""
    return not torch.is_grad_enabled() and is_eager(x)


def needs_grad(*values: object) -> bool:
    """True if autograd would record an operation on any of `values`."""
    return torch.is_grad_enabled() and any(isinstance(value, Tensor) and value.requires_grad for value in values)


def autocast_dtype(device: torch.device) -> torch.dtype | None:
    """What autocast computes in on `device`, or None if it is off."""
    enabled = device.type != "meta" and torch.is_autocast_enabled(device.type)
    return torch.get_autocast_dtype(device.type) if enabled else None


def without_autocast(device: torch.device) -> Any:
    if not autocast_dtype(device):
        return contextlib.nullcontext()
    return torch.autocast(device.type, enabled=False) if is_traced() else _autocast_paused(device.type)


@contextlib.contextmanager
def _autocast_paused(device_type: str) -> Iterator[None]:
    """Unlike `torch.autocast`, it switches through calls that a tape repeats."""
    _switch_autocast(device_type, False)
    try:
        yield
    finally:
        _switch_autocast(device_type, True)


@as_one_call
def _switch_autocast(device_type: str, enabled: bool) -> None:
    torch.set_autocast_enabled(device_type, enabled)
