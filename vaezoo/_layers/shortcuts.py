"""Parameter-free shortcuts around a resampler. A cell is `time` frames of `space` × `space` pixels, each 1 or 2."""

import torch
from torch import Tensor

from .._rows.graph import Map, rowwise
from .reshape import move, shuffle, unshuffle, with_history

_CELLS, _CHANNELS = "b (t q) (h i) (w j) c", "b t h w (c q i j)"


def averaging_shortcut(x: Map, width: int, space: int = 1, time: int = 1, first: bool = False) -> Map:
    """Each cell becomes channels, which are averaged down to `width`. A clip's first frame follows one of zeros."""

    def apply(band: Tensor) -> Tensor:
        if band.ndim == 4:
            return _mean_to(unshuffle(band) if space == 2 else band, width)
        band = with_history(band, 1, copies=False) if first and time == 2 else band
        return _mean_to(move(band, _CELLS, _CHANNELS, q=time, i=space, j=space), width)

    return rowwise(apply, x, copies=2 if x.ndim == 4 else 3)


def repeating_shortcut(x: Map, width: int, space: int = 1, time: int = 1, first: bool = False) -> Map:
    """Channels are repeated until they fill a cell of `width`. A clip's first frame gives only the later of its two."""

    def apply(band: Tensor) -> Tensor:
        band = _repeat_to(band, width * time * space**2)
        if band.ndim == 4:
            return shuffle(band) if space == 2 else band
        y = move(band, _CHANNELS, _CELLS, q=time, i=space, j=space)
        return y[:, :, 1:].clone() if first and time == 2 else y

    return rowwise(apply, x, copies=space > 1 if x.ndim == 4 else 2)


def _mean_to(x: Tensor, channels: int) -> Tensor:
    """Each output is the mean of consecutive input channels."""
    group = x.shape[1] // channels
    if group == 1:
        return x.clone()
    if group > 8:
        return x.movedim(1, -1).unflatten(-1, (channels, group)).mean(-1).movedim(-1, 1)
    # A reduction over so short an axis is several times slower than adding its slices.
    parts = x.unflatten(1, (channels, group)).unbind(2)
    total = parts[0].to(torch.promote_types(x.dtype, torch.float32))
    for part in parts[1:]:
        total = total + part
    return (total / group).to(x.dtype)


def _repeat_to(x: Tensor, channels: int) -> Tensor:
    """Adjacent copies of each channel. An expand and a reshape, because ONNX export trips on `repeat_interleave`."""
    last = x.movedim(1, -1).unsqueeze(-1)
    return last.expand(*last.shape[:-1], channels // x.shape[1]).flatten(-2).movedim(-1, 1)
