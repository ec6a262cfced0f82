"""Compares freshly loaded kernels with the formulas, since a compiler or a processor may be at fault."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from ...torch import norms as formulas
from ...torch.padding import doubled
from ...torch_private import unwatched
from . import norms, winograd
from .building import UnavailableError
from .library import Library

TOLERANCES = {torch.float32: 1e-4, torch.bfloat16: 2e-2}


def check(kernels: Library) -> None:
    """Raises `UnavailableError` if a result is wrong."""
    with unwatched(), torch.no_grad(), torch.autocast("cpu", enabled=False):
        for dtype in TOLERANCES:
            _check_layer(kernels, dtype, upsamples=dtype == torch.bfloat16)


def _check_layer(kernels: Library, dtype: torch.dtype, upsamples: bool) -> None:
    x = _values(1, 18, 3, 5, 6).to(dtype)
    weight, bias, scale = _values(17, 18, 2, 3, 3) / 9, _values(17), _values(18) + 2
    exact = formulas.pixel_norm(x.double(), weight=scale.double(), shift=None, eps=1e-5, activation="silu")
    norm = norms.of_pixel_norm(weight=scale, shift=None, eps=1e-5, activation="silu")
    _compare("norm", norms.normalised(kernels, x, norm), exact)
    _compare("statistics", norms.moments(kernels, x), formulas.moments(x.double()))
    exact = F.conv3d(doubled(exact) if upsamples else exact, weight.double(), bias.double(), padding=(0, 1, 1))
    shortcut = _values(*exact.shape).to(dtype)
    layer = winograd.Layer.of(weight.shape, upsamples, kernels)
    weights = winograd.transformed(kernels, layer, weight)
    y = winograd.convolved(kernels, layer, x.split(3, -2), weights, bias, (1, 1, 1, 1), norm=norm, shortcut=[shortcut])
    _compare("convolution", y, exact + shortcut)


def _values(*shape: int) -> Tensor:
    """They look random, and leave torch's generator alone."""
    steps = torch.arange(math.prod(shape), dtype=torch.float64, device="cpu")
    return steps.square().sin().float().view(shape)


def _compare(name: str, found: Tensor, exact: Tensor) -> None:
    error = ((found - exact).abs() / (1 + exact.abs())).max().item()
    if not error <= TOLERANCES[found.dtype]:
        raise UnavailableError(f"their {name} differs from the formula by {error:.2g}")
