"""Moves between a cell of neighbouring pixels and frames, and the channels of one pixel."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from einops import rearrange, repeat
from torch import Tensor

from ..tensors import at_least_fp32, channels_second, is_channels_last, is_traced, join, split_axis, written
from .elementwise import summed
from .padding import History, with_history

_MOST_JOINED = 64


class Cell(NamedTuple):
    """`time` frames of `space` × `space` pixels."""

    time: int = 1
    space: int = 1
    order: str = "c t h w"
    """How a folded channel's index is made of the channel and the offsets within the cell, slowest first."""

    @property
    def size(self) -> int:
        return self.time * self.space**2

    def folded(self, shape: Sequence[int], channels: int, lead: int) -> tuple[int, ...]:
        """The shape that `fold` gives."""
        frames = [(shape[2] + lead) // self.time] if len(shape) == 5 else []
        return shape[0], channels, *frames, shape[-2] // self.space, shape[-1] // self.space

    def unfolded(self, shape: Sequence[int], channels: int, skip: int) -> tuple[int, ...]:
        """The shape that `unfold` gives."""
        frames = [shape[2] * self.time - skip] if len(shape) == 5 else []
        return shape[0], channels, *frames, shape[-2] * self.space, shape[-1] * self.space


def fold(
    x: Tensor,
    *,
    cell: Cell,
    channels: int,
    lead: int = 0,
    history: History = "zeros",
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Each cell of x + bias becomes the channels of one pixel, and runs of those are averaged down to `channels`.

    `lead` frames of `history` are put before the clip first. `residual` is added to the result.
    """
    u = summed(x, bias)
    if channels != x.shape[1] or cell.order[0] != "c":
        y = _mean_to(_moved(with_history(u, history, lead) if lead else u, cell, folding=True), channels)
    elif lead:  # Only the first cell needs the history, so only its frames are copied.
        first, rest = with_history(u[:, :, : cell.time - lead], history, lead), u[:, :, cell.time - lead :]
        y = join([_cell_means(part, cell) for part in (first, rest) if part.shape[2]], 2)
    else:
        y = _cell_means(u, cell)
    y = y.clone() if y is x else y
    return written((y if residual is None else y + residual).to(x.dtype), out)


def fold_workspace(dtype: torch.dtype, *, lead: int, frames: int, averages: bool, whole_cells: bool, **_: Any) -> float:
    """`frames` include the `lead`. With `whole_cells`, each output is the mean of one channel over a cell."""
    return frames / (frames - lead) * ((lead > 0) + averages * (2 * (dtype.itemsize < 4) + 2 * (not whole_cells)))


def unfold(
    x: Tensor,
    *,
    cell: Cell,
    channels: int,
    skip: int = 0,
    tiled: bool = False,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """The channels of each pixel of x + bias become a cell of pixels with `channels` each. The inverse of `fold`.

    If they are too few, each is repeated in turn, or with `tiled` the whole run is. The first `skip` frames are
    dropped, and `residual` is added to the rest.
    """
    u = summed(x, bias)
    only_repeats = channels == x.shape[1] and cell.order[0] == "c" and not tiled
    if only_repeats and skip and cell.space == 1 and _may_join_frames(u, cell.time, skip):
        y, skip = _repeated_frames(u, cell.time, skip), 0
    elif only_repeats:
        y = _moved(u, cell, folding=False, broadcast=True)
    else:
        y = _moved(_repeat_to(u, channels * cell.size, tiled), cell, folding=False)
    y = y[:, :, skip:].clone() if skip else y.clone() if y is x else y
    return written((y if residual is None else y + residual).to(x.dtype), out)


def _may_join_frames(x: Tensor, times: int, skip: int) -> bool:
    """A GPU joins that many tensors in one launch. Under autograd, each would get a gradient of the whole size."""
    return not is_traced() and not torch.is_grad_enabled() and 0 < x.shape[2] * times - skip <= _MOST_JOINED


def _repeated_frames(x: Tensor, times: int, skip: int) -> Tensor:
    """One copy, which keeps the layout. Repeating all frames and then dropping the first would take two."""
    last = is_channels_last(x)
    axis = 1 if last else 2
    frames = (x.movedim(1, -1) if last else x).split(1, axis)
    y = torch.cat([frames[index // times] for index in range(skip, len(frames) * times)], axis).contiguous()
    return channels_second(y) if last else y


def unfold_workspace(dtype: torch.dtype, *, skipped_share: float, repeats: bool, **_: Any) -> float:
    """`skipped_share` is the number of dropped frames over that of the kept ones."""
    return (1 + skipped_share) * (repeats + (skipped_share > 0))


def _moved(x: Tensor, cell: Cell, folding: bool, broadcast: bool = False) -> Tensor:
    """One copy, which keeps the layout. With `broadcast`, every pixel of a cell gets the same channels."""
    if cell.size == 1:
        return x
    sizes = {"h": cell.space, "w": cell.space} | ({"t": cell.time} if x.ndim == 5 else {})
    folded = "c" if broadcast else f"({cell.order if x.ndim == 5 else cell.order.replace('t', '')})"
    fine, coarse = ("(T t) (H h) (W w)", "T H W") if x.ndim == 5 else ("(H h) (W w)", "H W")
    last = is_channels_last(x)
    fine, coarse = (f"b {fine} c", f"b {coarse} {folded}") if last else (f"b c {fine}", f"b {folded} {coarse}")
    pattern = f"{fine} -> {coarse}" if folding else f"{coarse} -> {fine}"
    y = (repeat if broadcast else rearrange)(x.movedim(1, -1) if last else x, pattern, **sizes).contiguous()
    return channels_second(y) if last else y


def _cell_means(x: Tensor, cell: Cell) -> Tensor:
    last = is_channels_last(x)
    cells, axes = x.movedim(1, -1) if last else x, []
    for i, size in enumerate([cell.time, cell.space, cell.space][5 - x.ndim :]):
        cells = split_axis(cells, 2 * i + 2 - last, (-1, size))
        axes.append(2 * i + 3 - last)
    return channels_second(cells.mean(axes)) if last else cells.mean(axes)


def _mean_to(x: Tensor, channels: int) -> Tensor:
    """Each output is the mean of consecutive input channels."""
    group = x.shape[1] // channels
    if group == 1:
        return x
    if group > 8 or not (x.is_cpu and is_channels_last(x)):
        return split_axis(x, 1, (channels, group)).mean(2)
    # On a CPU, a reduction over so short an innermost axis is several times slower than adding its slices.
    parts = split_axis(x, 1, (channels, group)).unbind(2)
    total = at_least_fp32(parts[0])
    for part in parts[1:]:
        total = total + part
    return total / group


def _repeat_to(x: Tensor, channels: int, tiled: bool) -> Tensor:
    """An expand and a reshape, because ONNX export trips on `repeat_interleave`."""
    copies, last = channels // x.shape[1], is_channels_last(x)
    if copies == 1:
        return x
    u, axis = (x.movedim(1, -1), x.ndim - 1) if last else (x, 1)
    u = u.unsqueeze(axis + (not tiled))
    y = u.expand(*(copies if i == axis + (not tiled) else -1 for i in range(u.ndim))).flatten(axis, axis + 1)
    return channels_second(y) if last else y
