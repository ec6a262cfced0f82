"""Any backend's group norm, on each frame of a clip by itself: the frames become samples."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from .interface import Kernel
from .tensors import from_frames, to_frames


def moments(run: Callable[..., Tensor], x: Tensor, **given: Any) -> Tensor:
    """A `total` among `given` must be channels-last and have no gaps, so that its frames are a view of it."""
    maps = {name: to_frames(given[name]) for name in ("shortcut", "total") if given.get(name) is not None}
    return run(to_frames(x), **given | maps)


def by_frame(kernel: Kernel, channels_last: bool) -> Kernel:
    """For `group_norm` and `scale_shift`. Unless maps are `channels_last`, their frames are copies."""

    def run(x: Tensor, *, out: Tensor | None = None, **given: Any) -> Tensor:
        if out is None:
            y = from_frames(kernel.run(to_frames(x), **given), x)
            return y if channels_last else y.contiguous()
        # A place inside a longer clip has a gap between its samples, which the frames' one axis cannot have.
        for sample, place, affine in zip(x.split(1), out.split(1), given["affine"].split(x.shape[2], 1)):
            kernel.run(to_frames(sample), **given | {"affine": affine}, out=to_frames(place))
        return out

    return Kernel(run, lambda *arguments, **settings: kernel.workspace(*arguments, **settings) + 1)
