"""The structures of `kernels.c`, and tensors in their terms."""

import ctypes
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ...._errors import ShapeError

DTYPES = (torch.float32, torch.bfloat16)
ACTIVATIONS = (None, "silu", "relu")
"""In the order of their numbers."""
_Index, _Pointer = ctypes.c_int64, ctypes.c_void_p


def _fields(kind: type, names: str) -> list[tuple[str, type]]:
    return [(name, kind) for name in names.split()]


class Piece(ctypes.Structure):
    _fields_ = (("data", _Pointer), *_fields(_Index, "rows by_sample by_frame by_row by_column"))


class Map(ctypes.Structure):
    _fields_ = (("pieces", ctypes.POINTER(Piece)), *_fields(_Index, "samples frames rows columns channels is_bfloat16"))


class Norm(ctypes.Structure):
    _fields_ = (
        *_fields(_Pointer, "centre scale shift"),
        *_fields(_Index, "by_sample divides_by_rms activation"),
        ("eps", ctypes.c_double),
    )


class Weights(ctypes.Structure):
    _fields_ = (*_fields(_Index, "outputs inputs taps depth upsamples"), ("data", _Pointer))


_TURNS = ("turns", _Index * 2)


class NormJob(ctypes.Structure):
    _fields_ = (_TURNS, *_fields(Map, "input output"), ("norm", Norm))


class SumsJob(ctypes.Structure):
    _fields_ = (_TURNS, ("input", Map), ("sums", _Pointer), ("parts", _Index))


class WeightsJob(ctypes.Structure):
    _fields_ = (_TURNS, ("weights", Weights), ("source", _Pointer), ("strides", _Index * 5))


class Job(ctypes.Structure):
    _fields_ = (
        _TURNS,
        *_fields(Map, "input output shortcut"),
        ("norm", Norm),
        ("weights", Weights),
        ("bias", _Pointer),
        *_fields(_Index, "left top frames places splits"),
        ("scratch", _Pointer),
        ("floats_per_thread", _Index),
    )


class NormValues(NamedTuple):
    """activation((x − centre) / rms(x) · scale + shift). The vectors are dense float32, all (C,) or all (B, C)."""

    centre: Tensor | None = None
    scale: Tensor | None = None
    shift: Tensor | None = None
    eps: float | None = None
    """None if the pixels are not divided by their root mean square. Those that are have no centre."""
    activation: str | None = None

    def structure(self, x: Tensor) -> Norm:
        vectors = self.centre, self.scale, self.shift
        for vector in vectors:
            require_one_for_each_channel(vector, x)
        by_sample = max((v.shape[1] for v in vectors if v is not None and v.ndim == 2 and len(v) > 1), default=0)
        activation = ACTIVATIONS.index(self.activation)
        return Norm(*map(address, vectors), by_sample, self.eps is not None, activation, self.eps or 0)


def require_one_for_each_channel(values: Tensor | None, x: Tensor) -> None:
    """C would read past the end of a weight that someone has replaced by a shorter one."""
    if values is not None and values.shape not in (x.shape[1:2], (1, x.shape[1]), x.shape[:2]):
        raise ShapeError(f"A layer has weights of the shape {tuple(values.shape)} for {x.shape[1]} channels.")


def address(tensor: Tensor | None) -> int | None:
    return None if tensor is None else tensor.data_ptr()


def map_of(pieces: Sequence[Tensor]) -> Map:
    """Consecutive rows, whose channels are innermost. No pieces make a map without rows."""
    if not pieces:
        return Map()
    described = (Piece * len(pieces))()
    for number, piece in enumerate(pieces):
        by_sample, _, *by_frame, by_row, by_column = (stride * piece.itemsize for stride in piece.stride())
        described[number] = Piece(piece.data_ptr(), piece.shape[-2], by_sample, sum(by_frame), by_row, by_column)
    samples, channels, *frames, _, columns = pieces[0].shape
    rows = sum(piece.shape[-2] for piece in pieces)
    return Map(
        described, samples, frames[0] if frames else 1, rows, columns, channels, pieces[0].dtype == torch.bfloat16
    )
