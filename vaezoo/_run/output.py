"""Where the pieces of a result are put together."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .request import Request


class OutputBuffer:
    """One tensor that is filled piece by piece. What falls outside it is cropped."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor

    @classmethod
    def for_pieces(cls, request: Request, shape: Sequence[int], dtype: torch.dtype, frames: int) -> "OutputBuffer":
        """For all of the request's samples and `frames` frames, where one chunk's result has `shape`."""
        whole = (request.shape[0], shape[1], *[frames] * (len(shape) == 5), *shape[-2:])
        sizes = (*whole[:-2], *request.size[-2:]) if request.size else whole
        return cls(torch.empty(sizes, dtype=dtype, device=request.options.output_device or request.device))

    def write(self, piece: Tensor, row: int = 0, *, sample: int = 0, frame: int = 0) -> None:
        origin = (sample, 0, *[frame] * (piece.ndim - 4), row, 0)
        target = self.tensor[tuple(slice(at, at + size) for at, size in zip(origin, piece.shape))]
        target.copy_(piece if piece.shape == target.shape else piece[tuple(slice(size) for size in target.shape)])


def cropped(request: Request, y: Tensor, frames: int) -> Tensor:
    """`y` with at most `frames` frames and the sides that the caller asked for, contiguous and on its device."""
    if y.ndim == 5 and y.shape[2] > frames:
        y = y[:, :, :frames]
    if request.size:
        y = y[..., : request.size[-2], : request.size[-1]]
    return y.to(request.options.output_device or y.device).contiguous()
