"""The words that models are written in: `conv`, `norm`, `fold` and so on. Each takes any kind of `FeatureMap`."""

from .activations import ACTIVATIONS, activate, activation_layer, dropout, gate
from .attention import linear_attention, softmax_attention
from .blocks import Block, Chain, checkpointed, entry_point, run
from .carry import Carried, Carry, run_with_cache
from .cells import Cell, fold, repeat_frames, unfold
from .conv import conv
from .linear import linear, linear_joined
from .maps import FeatureMap, cast, concat, constant, mapped, no_frames, section, with_history
from .norms import FrameNorm, PixelNorm, RMSNorm, norm
from .ordinary import is_ordinary
from .sequences import LayerSequence, repeats_pixels, run_layer
from .weights import cast_for

__all__ = [
    "ACTIVATIONS",
    "Block",
    "Carried",
    "Carry",
    "Cell",
    "Chain",
    "FeatureMap",
    "FrameNorm",
    "LayerSequence",
    "PixelNorm",
    "RMSNorm",
    "activate",
    "activation_layer",
    "cast",
    "cast_for",
    "checkpointed",
    "concat",
    "constant",
    "conv",
    "dropout",
    "entry_point",
    "fold",
    "gate",
    "is_ordinary",
    "linear",
    "linear_attention",
    "linear_joined",
    "mapped",
    "no_frames",
    "norm",
    "repeat_frames",
    "repeats_pixels",
    "run",
    "run_layer",
    "run_with_cache",
    "section",
    "softmax_attention",
    "unfold",
    "with_history",
]
