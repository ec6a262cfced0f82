"""Convolutions that several video families wrap in a module of their own, under the name `conv`."""

from torch import nn

from .._cache import Cache
from .._ops import Block, Carried, Carry, FeatureMap, conv


class CausalConv(Block):
    """3×3×3. Before a clip it sees copies of the first frame, and around a frame what `border` says."""

    def __init__(
        self, inputs: int, outputs: int, stride: tuple[int, int, int] = (1, 1, 1), border: str = "zeros"
    ) -> None:
        super().__init__()
        # As in diffusers, a repeated border is added before the layer, and the others are the layer's own.
        self.repeats_border = border == "replicate"
        own = {} if self.repeats_border else {"padding": (0, 1, 1), "padding_mode": border}
        self.conv = nn.Conv3d(inputs, outputs, 3, stride, **own)  # type: ignore[arg-type]

    def forward(self, x: FeatureMap, cache: Cache | None = None, upsample: bool = False) -> Carried:
        """With `upsample`, every pixel is repeated 2×2 first."""
        carry, border = (
            Carry(self, cache, history="copies"),
            {"pad": (1, 1), "mode": "replicate"} if self.repeats_border else {},
        )
        return carry.conv(self.conv, x, upsample=upsample, **border), carry.cache


class Pointwise(Block):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.conv = nn.Conv3d(inputs, outputs, 1)

    def forward(self, x: FeatureMap) -> FeatureMap:
        return conv(self.conv, x)
