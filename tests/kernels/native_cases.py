"""Seeded random cases of the C kernels. `python -m tests.kernels.native_cases FLAG...` runs them on that build."""

import random
import sys

import torch
import torch.nn.functional as F

from vaezoo._kernels.cpu.native import building, norms, winograd
from vaezoo._kernels.cpu.native.library import Library
from vaezoo._kernels.torch import norms as formulas
from vaezoo._kernels.torch.elementwise import activated

WIDTHS = (1, 3, 15, 16, 17, 33, 64, 70, 130, 261)
TOLERANCES = {torch.float32: 2e-5, torch.bfloat16: 4e-3}
"""Of the largest value. A result in bfloat16 is rounded once, by at most 2⁻⁸."""


def assert_near(found, exact):
    assert found.shape == exact.shape
    assert (found - exact).abs().max() <= TOLERANCES[found.dtype] * exact.abs().max().clamp_min(1)


def random_map(draw, shape, dtype):
    """Channels-last or not, and perhaps a slice of a larger tensor."""
    margin = draw.choice([0, 0, 1])
    larger = torch.randn(*shape[:-1], shape[-1] + margin).to(dtype)
    if draw.random() < 0.8:
        larger = larger.movedim(1, -1).contiguous().movedim(-1, 1)
    return larger[..., margin:]


def random_norm(draw, x):
    """Its values for the kernels, and its result in float64."""
    kind, activation = draw.choice(["none", "pixel", "group"]), draw.choice([None, "silu", "relu"])
    if kind == "none":
        return norms.of_activation(activation=activation), activated(x.double(), activation, False)
    if kind == "group":
        affine = torch.randn(4, *x.shape[:2])
        exact = formulas.scale_shift(x.double(), affine=affine.double(), activation=activation)
        return norms.of_scale_shift(affine, activation=activation), exact
    shape = draw.choice([x.shape[:2], x.shape[1:2]])
    weight, shift = draw.choice([(None, None), (torch.randn(shape), None), (torch.randn(shape), torch.randn(shape))])
    settings = {"eps": draw.choice([0.0, 1e-2]), "activation": activation}
    wide = {name: v if v is None else v.double() for name, v in (("weight", weight), ("shift", shift))}
    exact = formulas.pixel_norm(x.double(), **wide, **settings)
    return norms.of_pixel_norm(weight=weight, shift=shift, **settings), exact


def check_case(kernels, seed):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    torch.set_num_threads(draw.choice([1, 2, 3]))
    dtype, upsamples, taps = draw.choice(list(TOLERANCES)), draw.random() < 0.3, draw.choice([0, 0, 1, 2, 3])
    inputs, outputs = draw.choice(WIDTHS), draw.choice(WIDTHS[: 7 if taps else None])
    frames = [taps - 1 + draw.choice([1, 2, 5, 11])] if taps else []
    sides = draw.randint(3, 9), draw.randint(3, 9 if taps else 41)
    x = random_map(draw, (draw.randint(1, 2), inputs, *frames, *sides), dtype)
    norm, exact = random_norm(draw, x)
    assert_near(norms.normalised(kernels, x, norm), exact)
    for found, expected in zip(norms.moments(kernels, x), formulas.moments(x.double())):
        assert_near(found, expected)

    weight = torch.randn(inputs, outputs, *[taps] * (taps > 1), 3, 3).transpose(0, 1) / (3 * inputs**0.5)
    bias = draw.choice([None, torch.randn(outputs)])
    pad = tuple(draw.randint(0, 1 if upsamples else 2) for _ in range(4))
    exact = F.pad(exact, pad)
    if upsamples:
        exact = exact.repeat_interleave(2, -1).repeat_interleave(2, -2)[..., 1:-1, 1:-1]
    full_weight = weight.unsqueeze(2) if taps == 1 else weight
    exact = (F.conv3d if taps else F.conv2d)(exact, full_weight.double(), None if bias is None else bias.double())
    shortcut = random_map(draw, exact.shape, dtype).split(draw.randint(1, 9), -2) if draw.random() < 0.5 else ()
    layer = winograd.Layer.of(weight.shape, upsamples, kernels)
    pieces, weights = x.split(draw.randint(1, 9), -2), winograd.transformed(kernels, layer, weight)
    y = winograd.convolved(kernels, layer, pieces, weights, bias, pad, norm=norm, shortcut=shortcut)
    assert_near(y, exact + torch.cat(shortcut, -2) if shortcut else exact)


if __name__ == "__main__":
    library = Library(building.built(sys.argv[1:]))
    for number in range(100):
        check_case(library, number)
    print(f"{library.lanes} lanes passed")
