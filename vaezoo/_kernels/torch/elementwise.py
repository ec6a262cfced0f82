"""Sums, activations and gates."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..tensors import at_least_fp32, may_overwrite, per_channel, written

_IN_PLACE = {"silu": F.silu, "mish": F.mish, "relu": F.relu}


def activated(x: Tensor, activation: str | None, fresh: bool) -> Tensor:
    """`fresh` says that nobody else holds `x`."""
    if activation is None:
        return x
    return F.gelu(x) if activation == "gelu" else _IN_PLACE[activation](x, inplace=fresh and may_overwrite(x))


def summed(x: Tensor, bias: Tensor | None, other: Tensor | None = None) -> Tensor:
    """`x` plus a bias for each channel plus another map, in at least float32 if there is anything to add."""
    if bias is not None:
        x = at_least_fp32(x) + per_channel(bias, x)
    return x if other is None else at_least_fp32(x) + other


def finish(
    x: Tensor,
    *,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    activation: str | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """activation(x + bias + residual)."""
    fresh = bias is not None or residual is not None
    return written(activated(summed(x, bias, residual), activation, fresh).to(x.dtype), out)


def finish_workspace(dtype: torch.dtype, **_: Any) -> float:
    return 0  # A backend that does not fuse is only asked for the activation.


def gate(x: Tensor, *, activation: str, bias: Tensor | None = None, out: Tensor | None = None) -> Tensor:
    """The first half of the channels of x + bias, times the activation of the second."""
    values, gates = summed(x, bias).chunk(2, 1)
    return written((values * activated(gates, activation, False)).to(x.dtype), out)


def gate_workspace(dtype: torch.dtype, **_: Any) -> float:
    return 0.5
