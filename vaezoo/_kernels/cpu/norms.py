"""The CPU's norms. Outside autograd they are one pass in C. In training they save only their input."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..recompute import saving_only_inputs
from ..tensors import from_frames, is_channels_last, is_eager, may_overwrite, needs_grad, per_channel, to_frames
from ..torch import norms
from ..torch.elementwise import activated
from .native import library, operators
from .native import norms as native
from .native.structures import ACTIVATIONS, DTYPES


def _runs_in_c(dtype: torch.dtype, activation: str | None = None) -> bool:
    return dtype in DTYPES and activation in ACTIVATIONS and not torch.is_grad_enabled() and bool(library.current())


def _takes_to_c(x: Tensor, activation: str | None = None) -> bool:
    return is_eager(x) and x.ndim in (4, 5) and x.numel() > 0 and _runs_in_c(x.dtype, activation)


def pixel_norm(x: Tensor, *, weight: Tensor | None, shift: Tensor | None, **settings: Any) -> Tensor:
    def formula(x: Tensor, weight: Tensor | None, shift: Tensor | None) -> Tensor:
        return norms.pixel_norm(x, weight=weight, shift=shift, **settings)

    if _takes_to_c(x, settings["activation"]):
        return operators.normalised(x, *native.of_pixel_norm(weight=weight, shift=shift, **settings))
    if not (_is_bfloat16(x) and weight is not None):
        return _run(formula, x, weight, shift)
    length, root = torch.linalg.vector_norm(x, dim=1, keepdim=True).float(), x.shape[1] ** 0.5  # It sums in float32.
    inverse = root / (length.square() + settings["eps"] * x.shape[1]).sqrt().clamp_min(norms.MIN_LENGTH)
    y, weight = x * inverse.to(x.dtype), per_channel(weight.to(x.dtype), x)
    y = y.mul_(weight) if shift is None else torch.addcmul(per_channel(shift.to(x.dtype), x), y, weight, out=y)
    return activated(y, settings["activation"], True)


def pixel_norm_workspace(dtype: torch.dtype, **settings: Any) -> float:
    if _runs_in_c(dtype, settings["activation"]):
        return 0
    narrow = dtype == torch.bfloat16 and settings["weight"] is not None
    return (
        norms.pixel_norm_workspace(torch.float32 if narrow else dtype, **settings) + 8 * narrow / settings["channels"]
    )


def moments(x: Tensor) -> Tensor:
    if _takes_to_c(x):
        return operators.moments(x)
    if not _is_bfloat16(x):
        return norms.moments(x)
    # A batch norm takes them in float32. Its sums are less exact than the formula's, but far more so than the input.
    unused = torch.zeros(2, x.shape[1], dtype=torch.float32, device=x.device)
    samples = (to_frames(sample) for sample in x.split(1))
    mean, variance = map(
        torch.stack, zip(*(torch.batch_norm_update_stats(s, unused[0], unused[1], 0.0) for s in samples))
    )
    return torch.stack([torch.full_like(mean, x.shape[2:].numel()), mean, variance]).unsqueeze(2)


def moments_workspace(dtype: torch.dtype, **settings: Any) -> float:
    if _runs_in_c(dtype):  # Each thread's sums in float64, and their total.
        return 32 * settings["channels"] / native.LEAST_PER_THREAD / dtype.itemsize
    return 1 if dtype == torch.bfloat16 else norms.moments_workspace(dtype)


def scale_shift(x: Tensor, *, affine: Tensor, activation: str | None, **maps: Tensor) -> Tensor:
    if not maps and _takes_to_c(x, activation):
        return operators.normalised(x, *native.of_scale_shift(affine, activation=activation))
    if not _is_bfloat16(x) or len(x) > 1 or maps:
        return norms.scale_shift(x, affine=affine, activation=activation, **maps)
    centre, scale, shift, _ = affine[:, 0]
    y = F.batch_norm(to_frames(x), centre, torch.ones_like(scale), scale, shift, eps=1e-30)  # One pass, in float32.
    return activated(from_frames(y, x), activation, True)


def scale_shift_workspace(dtype: torch.dtype, *, samples: int, **settings: Any) -> float:
    if not settings["map_share"] and _runs_in_c(dtype, settings["activation"]):
        return 0
    narrow = dtype == torch.bfloat16 and samples == 1 and not settings["map_share"]
    return 1 if narrow else norms.scale_shift_workspace(dtype, **settings)


def _is_bfloat16(x: Tensor) -> bool:
    return x.dtype == torch.bfloat16 and x.is_cpu and may_overwrite(x)


def group_norm(
    x: Tensor,
    *,
    weight: Tensor | None,
    shift: Tensor | None,
    scale_map: Tensor | None = None,
    shift_map: Tensor | None = None,
    **settings: Any,
) -> Tensor:
    def formula(x: Tensor, weight: Any, shift: Any, scale_map: Any, shift_map: Any) -> Tensor:
        x = _centred(x, settings["groups"]) if is_channels_last(x) else x
        return norms.group_norm(x, weight=weight, shift=shift, scale_map=scale_map, shift_map=shift_map, **settings)

    return _run(formula, x, weight, shift, scale_map, shift_map)


def _run(formula: Any, *inputs: Tensor | None) -> Tensor:
    if needs_grad(*inputs) and all(x is None or is_eager(x) for x in inputs):
        return saving_only_inputs(formula, formula, *inputs)
    return formula(*inputs)


def _centred(x: Tensor, groups: int) -> Tensor:
    """Each group less its mean, which does not change a group norm. torch's channels-last kernel sums raw squares."""
    if x.itemsize < 4:  # In half precision, rounding outweighs the cancellation that this avoids.
        return x
    with torch.no_grad():
        means = x.mean(list(range(2, x.ndim)), keepdim=True).unflatten(1, (groups, -1))
    return x - means.mean(2, keepdim=True).expand_as(means).flatten(1, 2)
