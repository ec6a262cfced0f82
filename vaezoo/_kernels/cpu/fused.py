"""The CPU's kernels for a compiled model: the same convolutions, with the passes between them fused by Inductor.

Each is compiled for (pixels, channels) matrices of any size, so one graph serves every layer and every picture.
Winograd's transforms stay as they are: compiled, they were measured to be no faster.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..compiling import compiled_apart
from ..interface import Backend
from ..tensors import at_least_fp32
from ..torch.elementwise import activated
from ..torch.norms import MIN_LENGTH
from . import CPU


def _pixel_norm(
    x: Tensor, weight: Tensor, shift: Tensor | None, eps: Tensor, activation: str | None
) -> tuple[Tensor, Tensor]:
    wide = at_least_fp32(x)
    inverse = ((wide * wide).sum(1, keepdim=True).clamp_min(MIN_LENGTH**2) / x.shape[1] + eps).rsqrt()
    y = wide * inverse * weight
    # Returning `inverse` makes Inductor compute it once for each pixel, and not for each channel.
    return activated(y if shift is None else y + shift, activation, False).to(x.dtype), inverse


def _scale_shift(x: Tensor, affine: Tensor, activation: str | None) -> Tensor:
    return activated((at_least_fp32(x) - affine[0]) * affine[1] + affine[2], activation, False).to(x.dtype)


def _moments(x: Tensor) -> Tensor:
    wide = at_least_fp32(x)
    mean = wide.sum(0) / x.shape[0]
    return torch.stack([torch.zeros_like(mean) + x.shape[0], mean, (wide - mean).square().sum(0) / x.shape[0]])


def _gate(x: Tensor, activation: str) -> Tensor:
    values, gates = at_least_fp32(x).chunk(2, 1)
    return (values * activated(gates, activation, False)).to(x.dtype)


def _is_matrix(x: Tensor) -> bool:
    """True if `x` is a dense (pixels, channels) matrix of which no gradient is wanted."""
    return not torch.is_grad_enabled() and x.is_cpu and x.movedim(1, -1).is_contiguous() and x[0, 0].numel() > 1


def _matrix(x: Tensor) -> Tensor:
    return x.movedim(1, -1).view(-1, x.shape[1]).detach()  # Dynamo would follow a view back to its base.


def _as_map(y: Tensor, like: Tensor) -> Tensor:
    return y.view(len(like), *like.shape[2:], -1).movedim(-1, 1)


def fused_backend(options: dict[str, Any]) -> Backend:
    """`options` are keywords of `torch.compile`."""

    @functools.cache
    def compiled(fn: Callable[..., Any]) -> Callable[..., Any]:
        return compiled_apart(fn, **options | {"dynamic": True})

    def pixel_norm(
        x: Tensor, *, weight: Tensor | None, shift: Tensor | None, eps: float, activation: str | None
    ) -> Tensor:
        if not _is_matrix(x) or (weight is not None and weight.numel() > x.shape[1]):
            return CPU.pixel_norm.run(x, weight=weight, shift=shift, eps=eps, activation=activation)
        vectors = [
            v if v is None else v.flatten().detach()
            for v in (x.new_ones(x.shape[1]) if weight is None else weight, shift)
        ]
        return _as_map(compiled(_pixel_norm)(_matrix(x), *vectors, torch.tensor(eps), activation)[0], x)

    def scale_shift(x: Tensor, *, affine: Tensor, activation: str | None, **maps: Tensor) -> Tensor:
        if not _is_matrix(x) or len(x) > 1 or maps:
            return CPU.scale_shift.run(x, affine=affine, activation=activation, **maps)
        return _as_map(compiled(_scale_shift)(_matrix(x), affine[:, 0].detach(), activation), x)

    def moments(x: Tensor) -> Tensor:
        if not _is_matrix(x) or len(x) > 1:
            return CPU.moments.run(x)
        return compiled(_moments)(_matrix(x))[:, None, None]

    def gate(x: Tensor, *, activation: str) -> Tensor:
        return (
            _as_map(compiled(_gate)(_matrix(x), activation), x)
            if _is_matrix(x)
            else CPU.gate.run(x, activation=activation)
        )

    kernels = {"pixel_norm": pixel_norm, "scale_shift": scale_shift, "moments": moments, "gate": gate}
    fused: dict[str, Any] = {name: dataclasses.replace(getattr(CPU, name), run=run) for name, run in kernels.items()}
    return dataclasses.replace(CPU, **fused)
