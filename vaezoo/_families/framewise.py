"""The blocks that SeedVR2 and MiniMax H3 share: causal convolutions, and group norms of each frame."""

from collections.abc import Callable

from torch import nn

from .._cache import Cache
from .._kernels.torch.padding import History
from .._ops import Block, Carried, Carry, FeatureMap, FrameNorm, activation_layer, checkpointed, conv, norm


class Style:
    """What differs between the two."""

    def __init__(self, groups: int, eps: float, activation: str, border: str, history: History) -> None:
        self.border, self.history = border, history
        self.norm: Callable[[int], nn.Module] = lambda width: FrameNorm(groups, width, eps)
        self.activation: Callable[[], nn.Module] = lambda: activation_layer(activation)

    def conv(self, inputs: int, outputs: int) -> nn.Conv3d:
        return nn.Conv3d(inputs, outputs, 3, padding=(0, 1, 1), padding_mode=self.border)  # type: ignore[arg-type]


class Residual(Block):
    def __init__(self, style: Style, inputs: int, outputs: int) -> None:
        super().__init__()
        self.history = style.history
        self.norm1, self.conv1 = style.norm(inputs), style.conv(inputs, outputs)
        self.norm2, self.conv2 = style.norm(outputs), style.conv(outputs, outputs)
        self.nonlinearity = style.activation()
        self.conv_shortcut = nn.Conv3d(inputs, outputs, 1) if inputs != outputs else None

    @checkpointed
    def forward(self, x: FeatureMap, cache: Cache | None = None) -> Carried:
        carry = Carry(self, cache, self.history)
        h = carry.conv(self.conv1, norm(self.norm1, x, self.nonlinearity))
        h = carry.conv(self.conv2, norm(self.norm2, h, self.nonlinearity))
        return conv(self.conv_shortcut, x) + h, carry.cache


class Downsample(Block):
    """It pads only the bottom and the right. Its kernel spans `frames`."""

    def __init__(self, style: Style, width: int, frames: int, time_stride: int) -> None:
        super().__init__()
        self.history, self.border = style.history, style.border
        self.conv = nn.Conv3d(width, width, (frames, 3, 3), (time_stride, 2, 2))

    @checkpointed
    def forward(self, x: FeatureMap, cache: Cache | None = None) -> Carried:
        carry = Carry(self, cache, self.history)
        return carry.conv(self.conv, x, pad=(0, 1), mode=self.border), carry.cache


class Stage(Block):
    """Residual blocks, and perhaps a resampler."""

    def __init__(
        self, style: Style, inputs: int, width: int, blocks: int, down: Block | None = None, up: Block | None = None
    ) -> None:
        super().__init__()
        self.resnets = nn.ModuleList(Residual(style, width if j else inputs, width) for j in range(blocks))
        self.downsamplers, self.upsamplers = (None if block is None else nn.ModuleList([block]) for block in (down, up))

    def forward(self, x: FeatureMap, cache: Cache | None = None) -> Carried:
        carry = Carry(self, cache)
        for blocks in (self.resnets, self.downsamplers, self.upsamplers):
            x = carry.block(blocks, x)
        return x, carry.cache
