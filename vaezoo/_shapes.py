"""Which shapes a model takes and gives, and one clear line for those that it does not."""

import warnings
from collections.abc import Sequence

import torch
from torch import Tensor

from ._arch import Arch
from ._chunking import Direction, Timing
from ._errors import InputTypeError, ShapeError, UsageError

Shape = tuple[int, ...]


def check_tensor(x: object, name: str) -> None:
    if not isinstance(x, Tensor):
        hint = " Take posterior.sample() or posterior.mode()." if hasattr(x, "logvar") else ""
        raise InputTypeError(f"The {name} must be a torch.Tensor, not {type(x).__name__}.{hint}")
    if not x.is_floating_point():
        hint = " Scale pixels to [-1, 1]: x.float() / 127.5 - 1." if x.dtype == torch.uint8 else ""
        raise InputTypeError(f"The {name} must have a floating-point dtype, not {x.dtype}.{hint}")


def check_axes(arch: Arch, shape: Shape, channels: int, name: str) -> None:
    if len(shape) != 4 and not (arch.has_frame_axis and len(shape) == 5):
        forms = "(B, C, H, W) or (B, C, T, H, W)" if arch.takes_clips else "(B, C, H, W)"
        raise ShapeError(f"The {name} must have the axes {forms}, but got the shape {shape}.")
    if len(shape) == 5 and shape[2] > 1 and not arch.takes_clips:
        raise ShapeError(f"This model takes a single frame, but the {name} of shape {shape} have {shape[2]}.")
    if shape[1] != channels:
        raise ShapeError(f"This model takes {name} with {channels} channels, but the shape {shape} has {shape[1]}.")
    for size in shape:
        if size < 1:
            raise ShapeError(f"The {name} of shape {shape} must not be empty.")


def valid_pixels(arch: Arch, shape: Shape, channels: int, pad: bool) -> Shape:
    """`shape` if it survives the round trip. Otherwise the next that does with `pad`, and an error without."""
    check_axes(arch, shape, channels, "pixels")
    factor, timing, (height, width) = arch.spatial_factor, arch.timing, shape[-2:]
    least = factor * arch.least_latent_side
    if height % factor or width % factor or height < least or width < least:
        lower, upper = ([max(least, (n + up) // factor * factor) for n in (height, width)] for up in (0, factor - 1))
        if not pad:
            nearest = " or ".join(dict.fromkeys(f"{h}x{w}" for h, w in (lower, upper)))
            raise ShapeError(
                f"Height and width must be multiples of {factor} (at least {least}x{least}), but are "
                f"{height}x{width}. The nearest valid size is {nearest}; or pass pad=True, and size= to decode."
            )
        shape = (*shape[:-2], *upper)
    if len(shape) == 4 or timing.is_safe(shape[2]):
        return shape
    frames = shape[2]
    safe = f"{timing.previous_safe(frames)} and {timing.next_safe(frames)}"
    if timing.is_valid(frames):
        if not torch.compiler.is_compiling():
            message = f"With trained weights, a clip of {frames} frames opens ghosted. The nearest safe counts: {safe}."
            warnings.warn(message, stacklevel=3)
        return shape
    if not pad:
        also = [n for n in range(timing.previous_safe(frames) + 1, timing.next_safe(frames)) if timing.is_valid(n)]
        ghosted = f" ({also[0]} is accepted too, but opens ghosted)" if also else ""
        raise ShapeError(
            f"A clip of {frames} frames does not survive the round trip. The nearest valid counts are {safe}{ghosted}; "
            "or pass pad=True, and size= to decode."
        )
    return (*shape[:2], timing.next_safe(frames), *shape[3:])


def output_shape(arch: Arch, timing: Timing, direction: Direction, shape: Shape, channels: int) -> Shape:
    """What a pass over a whole picture or clip gives."""
    factor = arch.spatial_factor
    frames = [timing.total(direction, shape[2])] if len(shape) == 5 else []
    sides = [n // factor if direction == "encode" else n * factor for n in shape[-2:]]
    return shape[0], channels, *frames, *sides


def checked_size(size: Sequence[int] | None, shape: Shape) -> Shape:
    """The `size` that an output of `shape` is to be cropped to: (H, W), or (T, H, W) for a clip. Empty for None."""
    if size is None:
        return ()
    if not isinstance(size, list | tuple) or len(size) not in (2, len(shape) - 2):
        raise ShapeError(f"size must be {'(T, H, W) or ' if len(shape) == 5 else ''}(H, W), not {size!r}.")
    for wanted, available in zip(size, shape[-len(size) :]):
        if not isinstance(wanted, int | torch.SymInt) or not 0 < wanted <= available:
            raise ShapeError(f"size {tuple(size)} must lie within {shape[2:]}, which these latents decode to.")
    return tuple(size)


def checked_region(region: object, shape: Shape) -> tuple[range, ...]:
    """The indices that `region` takes of an output of `shape`, on each axis after the channels."""
    axes = ("frames", "rows", "columns")[5 - len(shape) :]
    if not isinstance(region, list | tuple) or not all(isinstance(part, slice) for part in region):
        raise UsageError(f"region must be a tuple of slices, for the {', '.join(axes)}, not {region!r:.80}.")
    if len(region) != len(axes):
        raise ShapeError(f"region needs {len(axes)} slices here, for the {', '.join(axes)}, but has {len(region)}.")
    found = []
    for name, part, length in zip(axes, region, shape[2:]):
        if part.step not in (None, 1):
            raise UsageError(f"region takes no step, but the slice of its {name} is {part}.")
        try:
            start, stop, _ = part.indices(length)
        except TypeError:
            raise UsageError(f"region takes whole numbers, but the slice of its {name} is {part}.") from None
        if start >= stop:
            raise ShapeError(f"region is empty: {part} takes none of the {length} {name} that these latents decode to.")
        found.append(range(start, stop))
    return tuple(found)
