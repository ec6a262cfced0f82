"""Plain lists of layers, as the tiny autoencoders have them."""

from torch import Tensor, nn

from .._kernels.tensors import from_frames, to_frames
from .activations import activate
from .blocks import Block, run
from .calling import Invoke, call
from .cells import Cell, unfold
from .conv import conv
from .maps import FeatureMap
from .ordinary import base_of, is_ordinary


class LayerSequence(Block, nn.Sequential):
    """Convolutions, activations, upsamplings and blocks, one after the other."""

    def forward(self, x: FeatureMap) -> FeatureMap:
        layers, i = list(self), 0
        while i < len(layers):
            merges = repeats_pixels(layers[i]) and i + 1 < len(layers) and _convolves(layers[i + 1])
            x = conv(layers[i + 1], x, upsample=True) if merges else run_layer(layers[i], x)
            i += 1 + merges
        return x


def run_layer(layer: nn.Module, x: FeatureMap) -> FeatureMap:
    """`layer(x)`, for any of the kinds that `LayerSequence` holds."""
    if isinstance(layer, Block):
        return run(layer, x)
    if _convolves(layer):
        return conv(layer, x)
    if repeats_pixels(layer):
        return unfold(x, Cell(space=2), x.shape[1])
    if not isinstance(layer, nn.Upsample):
        return activate(layer, x)

    def on_frames(invoke: Invoke, rows: Tensor) -> Tensor:
        return from_frames(invoke(to_frames(rows)), rows) if rows.ndim == 5 else invoke(rows)

    return call(layer, x, around=on_frames, shape=(*x.shape[:-2], 2 * x.shape[-2], 2 * x.shape[-1]))


def doubles_sides(layer: nn.Module) -> bool:
    return isinstance(layer, nn.Upsample) and layer.scale_factor == 2


def repeats_pixels(layer: nn.Module) -> bool:
    """True for an ordinary layer that repeats every pixel 2×2."""
    return doubles_sides(layer) and is_ordinary(layer, nn.Upsample) and layer.mode in ("nearest", "nearest-exact")


def _convolves(layer: nn.Module) -> bool:
    return isinstance(base_of(layer), nn.Conv2d)
