"""Parameter-free resampling: between cells of pixels and frames, and channels."""

from .._errors import ShapeError
from .._kernels.torch.cells import Cell
from .._kernels.torch.padding import History
from .maps import FeatureMap, apply, backend_of

__all__ = ["Cell", "fold", "repeat_frames", "unfold"]


def fold(
    x: FeatureMap, cell: Cell, channels: int | None = None, *, lead: int = 0, history: History = "zeros"
) -> FeatureMap:
    """Each cell becomes the channels of one pixel. With `channels`, runs of those are averaged down to that many.

    `lead` frames of `history` are put before a clip first.
    """
    folded = x.shape[1] * cell.size
    channels = channels or folded
    if cell.size == 1 and channels == folded:
        return x
    frames = x.shape[2] + lead if x.ndim == 5 else cell.time
    if folded % channels or frames % cell.time or x.shape[-2] % cell.space or x.shape[-1] % cell.space:
        raise ShapeError(
            f"A map of the shape {tuple(x.shape)} does not fold into {channels} channels by cells of "
            f"{cell.time} frames and {cell.space}x{cell.space} pixels."
        )
    settings = {"cell": cell, "channels": channels, "lead": lead, "history": history}
    how = {
        "shape": cell.folded(x.shape, channels, lead),
        "sizes": {
            "averages": channels < folded,
            "frames": frames,
            "whole_cells": channels == x.shape[1] and cell.order[0] == "c",
        },
    }
    return apply(backend_of(x).fold, x, settings, **how, takes_residual=True)  # type: ignore[arg-type]


def unfold(x: FeatureMap, cell: Cell, channels: int | None = None, *, skip: int = 0, tiled: bool = False) -> FeatureMap:
    """The channels of each pixel become a cell. With `channels`, they are first repeated to give each pixel that many.

    Each channel is repeated in turn, or with `tiled` the whole run is. A clip's first `skip` frames are dropped.
    """
    channels = channels or x.shape[1] // cell.size
    if cell.size == 1 and channels == x.shape[1]:
        return x
    if not channels or channels * cell.size % x.shape[1]:
        raise ShapeError(f"{x.shape[1]} channels do not unfold into cells of {cell.size} pixels with {channels} each.")
    shape = cell.unfolded(x.shape, channels, skip)
    broadcasts = channels == x.shape[1] and cell.order[0] == "c" and not tiled
    repeats = channels * cell.size > x.shape[1] and cell.size > 1 and not broadcasts
    sizes = {"skipped_share": skip / shape[2], "repeats": repeats}
    settings = {"cell": cell, "channels": channels, "skip": skip, "tiled": tiled}
    return apply(backend_of(x).unfold, x, settings, shape=shape, sizes=sizes, takes_residual=True)


def repeat_frames(x: FeatureMap, times: int, first_alone: bool) -> FeatureMap:
    """Every frame `times` times in a row, except with `first_alone` the first."""
    if first_alone and x.shape[2] == 1:
        return x
    return unfold(x, Cell(time=times), x.shape[1], skip=(times - 1) * first_alone)
