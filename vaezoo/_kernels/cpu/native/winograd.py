"""Winograd's convolution in C: how its work is shared out, and the memory that it takes."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ...convolution import Pad
from ...tensors import empty_channels_last
from ..pages import empty_in_huge_pages
from . import norms
from .library import Library
from .structures import Job, NormValues, Weights, WeightsJob, address, map_of, require_one_for_each_channel

TILE, ROWS, OUTPUTS, MOST_PRODUCTS, SKEW = 4, 6, 64, 36, 16
"""As in `kernels.c`."""
MOST_TILES = 48
"""In an item. Their products stay in the second-level cache, and share one reading of the weights."""
LIGHT_WEIGHTS = 2 << 20
"""Floats. Fewer stay in the third-level cache, so half the tiles do, and the threads' last items end closer."""
MOST_FRAMES = 12
"""In a place. The two frames of history before them are transformed once more."""
MOST_DEPTH = 128
"""The inputs in a run. Longer runs are hardly faster, and their sums round more."""


class Layer(NamedTuple):
    """What the layout of the transformed weights follows from."""

    outputs: int
    inputs: int
    taps: int
    """In time."""
    upsamples: bool
    lanes: int

    @classmethod
    def of(cls, weight_shape: Sequence[int], upsamples: bool, kernels: Library) -> "Layer":
        return cls(weight_shape[0], weight_shape[1], math.prod(weight_shape[2:-2]), upsamples, kernels.lanes)

    @property
    def products(self) -> int:
        return 25 if self.upsamples else MOST_PRODUCTS

    @property
    def depth(self) -> int:
        return _rounded_up(math.ceil(self.inputs / math.ceil(self.inputs / MOST_DEPTH)), self.lanes)

    @property
    def floats(self) -> int:
        return self.products * self.taps * self.inputs * _rounded_up(self.outputs, self.lanes)

    def structure(self, transformed: Tensor) -> Weights:
        return Weights(self.outputs, self.inputs, self.taps, self.depth, self.upsamples, transformed.data_ptr())


class Shares(NamedTuple):
    """How one call is cut into items, as in the C structure `Job`."""

    frames: int
    places: int
    splits: int
    threads: int
    floats_per_thread: int


@functools.lru_cache(1024)
def shares_of(layer: Layer, output_shape: tuple[int, ...], threads: int) -> Shares:
    all_frames = math.prod(output_shape[2:-2])
    groups = math.ceil(all_frames / MOST_FRAMES) if layer.taps > 1 else all_frames
    frames = math.ceil(all_frames / groups)
    all_places = output_shape[0] * groups * math.ceil(output_shape[-2] / TILE) * math.ceil(output_shape[-1] / TILE)
    most_tiles = MOST_TILES // 2 if layer.floats <= LIGHT_WEIGHTS and frames == 1 else MOST_TILES
    runs = math.ceil(all_places * frames / most_tiles)
    # With few tiles, threads share the outputs, so that each reads only a part of the weights.
    splits = min(max(1, threads // runs), math.ceil(layer.outputs / OUTPUTS))
    runs = _rounded_up(runs, max(1, threads // splits))
    places = min(_rounded_up(math.ceil(all_places / runs), ROWS // math.gcd(frames, ROWS)), all_places)
    threads = min(threads, math.ceil(all_places / places) * splits)
    return Shares(frames, places, splits, threads, _floats_per_thread(layer, frames, places))


def _floats_per_thread(layer: Layer, frames: int, places: int) -> int:
    """What `buffers_of` in `kernels.c` hands out."""
    inputs = _rounded_up(layer.inputs, layer.lanes)
    tiles = _rounded_up(places * frames, ROWS)
    pixels_and_columns = 7 * inputs + 6 * (6 * inputs + SKEW)
    by_product = _rounded_up(inputs, layer.depth) * (tiles + (layer.taps - 1) * places) + SKEW
    return _rounded_up(pixels_and_columns + tiles * MOST_PRODUCTS * OUTPUTS + layer.products * by_product, SKEW)


def _rounded_up(count: int, unit: int) -> int:
    return count + -count % unit


def transformed(kernels: Library, layer: Layer, weight: Tensor) -> Tensor:
    """`weight` is float32, with any strides."""
    result = empty_in_huge_pages(layer.floats, device=weight.device)
    if not weight.is_meta:
        strides = weight.stride() if weight.ndim == 5 else weight.unsqueeze(2).stride()
        job = WeightsJob(weights=layer.structure(result), source=weight.data_ptr(), strides=strides)
        kernels.run("transform_weights", job, min(torch.get_num_threads(), math.ceil(layer.outputs / OUTPUTS)))
    return result


def convolved(
    kernels: Library,
    layer: Layer,
    pieces: Sequence[Tensor],
    weights: Tensor,
    bias: Tensor | None,
    pad: Pad,
    *,
    norm: NormValues = NormValues(),  # noqa: B008
    shortcut: Sequence[Tensor] = (),
) -> Tensor:
    """convolution(norm(x)) + bias + shortcut, for the consecutive rows `pieces` of x. `bias` is float32."""
    x, scale = pieces[0], 2 if layer.upsamples else 1
    frames = [x.shape[2] - layer.taps + 1] if x.ndim == 5 else []
    height = scale * (sum(piece.shape[-2] for piece in pieces) + pad[2] + pad[3] - 2)
    shape = (len(x), layer.outputs, *frames, height, scale * (x.shape[-1] + pad[0] + pad[1] - 2))
    pieces, shortcut = ([norms.readable(piece) for piece in rows] for rows in (pieces, shortcut))
    y = empty_channels_last(shape, x.dtype, x.device)
    shares = shares_of(layer, shape, torch.get_num_threads())
    scratch = x.new_empty(shares.threads * shares.floats_per_thread, dtype=torch.float32)
    if x.is_meta:
        return y
    require_one_for_each_channel(bias, y)
    bias = None if bias is None else bias.contiguous()
    job = Job(
        input=map_of(pieces),
        output=map_of([y]),
        shortcut=map_of(shortcut),
        norm=norm.structure(x),
        weights=layer.structure(weights),
        bias=address(bias),
        left=pad[0],
        top=pad[2],
        frames=shares.frames,
        places=shares.places,
        splits=shares.splits,
        scratch=scratch.data_ptr(),
        floats_per_thread=shares.floats_per_thread,
    )
    kernels.run("convolve", job, shares.threads)
    return y
