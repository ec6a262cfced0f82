"""The C kernels as torch's operators. A tracer or a dispatch mode would not see a plain call into C."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from . import library, norms, winograd
from .library import Library
from .structures import NormValues

_NORM = "Tensor? centre, Tensor? scale, Tensor? shift, float? eps, str? activation"
_OPERATORS = torch.library.Library("vaezoo", "FRAGMENT")


def _kernels() -> Library:
    kernels = library.current()
    assert kernels is not None
    return kernels


def _transformed(weight: Tensor, upsamples: bool) -> Tensor:
    return winograd.transformed(_kernels(), winograd.Layer.of(weight.shape, upsamples, _kernels()), weight)


def _convolved(
    pieces: Sequence[Tensor],
    weights: Tensor,
    bias: Tensor | None,
    shortcut: Sequence[Tensor],
    layer: Sequence[Any],
    pad: Any,
    *norm: Any,
) -> Tensor:
    fused: dict[str, Any] = {"norm": NormValues(*norm), "shortcut": shortcut}
    return winograd.convolved(_kernels(), winograd.Layer(*layer), pieces, weights, bias, pad, **fused)


def _normalised(x: Tensor, *norm: Any) -> Tensor:
    return norms.normalised(_kernels(), x, NormValues(*norm))


def _moments(x: Tensor) -> Tensor:
    return norms.moments(_kernels(), x)


def _defined(name: str, arguments: str, function: Any) -> Any:
    """On the meta device, `function` itself is called, so that a count of bytes sees its scratch."""
    _OPERATORS.define(f"{name}({arguments}) -> Tensor")
    for device in ("CPU", "Meta"):
        _OPERATORS.impl(name, function, device)
    operator = getattr(torch.ops.vaezoo, name).default

    def call(first: Any, *others: Any) -> Tensor:
        tensor = first if isinstance(first, Tensor) else first[0]
        return (function if tensor.is_meta else operator)(first, *others)

    return call


transformed = _defined("native_weights", "Tensor weight, bool upsamples", _transformed)
convolved = _defined(
    "native_winograd",
    f"Tensor[] pieces, Tensor weights, Tensor? bias, Tensor[] shortcut, int[] layer, int[] pad, {_NORM}",
    _convolved,
)
normalised = _defined("native_norm", f"Tensor x, {_NORM}", _normalised)
moments = _defined("native_moments", "Tensor x", _moments)
