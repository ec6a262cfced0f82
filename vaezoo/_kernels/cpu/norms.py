"""The norms of whole tensors on a CPU. In training they save only their input."""

from typing import Any

import torch
from torch import Tensor

from ..recompute import saving_only_inputs
from ..tensors import is_channels_last, is_eager, needs_grad
from ..torch import norms


def pixel_norm(x: Tensor, *, weight: Tensor | None, shift: Tensor | None, **settings: Any) -> Tensor:
    def formula(x: Tensor, weight: Tensor | None, shift: Tensor | None) -> Tensor:
        return norms.pixel_norm(x, weight=weight, shift=shift, **settings)

    return _run(formula, x, weight, shift)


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
