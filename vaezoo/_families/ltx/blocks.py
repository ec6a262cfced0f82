"""The blocks of both halves.

Each takes `flush_lookahead`. None makes its convolutions causal. Otherwise they are centred, and those whose `delay` is
at most that number reach the clip's end. A centred convolution gives a frame late, so a block may get and give no
frames.
"""

import math
from typing import Any

import torch
from torch import Tensor, nn

from ..._cache import Cache
from ..._ops import (
    Block,
    Carried,
    Carry,
    Cell,
    FeatureMap,
    RMSNorm,
    checkpointed,
    constant,
    conv,
    dropout,
    fold,
    mapped,
    no_frames,
    norm,
    run,
    unfold,
    with_history,
)
from ..._ops.calling import invoke
from ..._ops.linear import linear_of_vectors
from ..layers import CausalConv, Pointwise

TIMESTEP_FEATURES = 256


class Conv(CausalConv):
    delay = 0
    """In output frames, summed over this convolution and all before it."""

    def forward(self, x: FeatureMap, cache: Cache | None = None, flush_lookahead: int | None = None) -> Carried:  # type: ignore[override]
        if flush_lookahead is None:
            return super().forward(x, cache)
        carry = Carry(self, cache, history="copies")
        return carry.centred_conv(self.conv, x, ends=self.delay <= flush_lookahead), carry.cache


def pixel_norm() -> RMSNorm:
    return RMSNorm(0, eps=1e-8, affine=False)


class Embedder(Block):
    """A timestep for each sample, (B,), to (B, size)."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.timestep_embedder = _Perceptron(size)

    def forward(self, timestep: Tensor) -> Tensor:
        half = TIMESTEP_FEATURES // 2
        frequencies = torch.exp(torch.arange(half, device=timestep.device) * (-math.log(10000) / half))
        angles = timestep.float()[:, None] * frequencies
        return invoke(self.timestep_embedder, torch.cat([angles.cos(), angles.sin()], 1).to(timestep.dtype))


class _Perceptron(Block):
    def __init__(self, size: int) -> None:
        super().__init__()
        self.linear_1, self.act, self.linear_2 = nn.Linear(TIMESTEP_FEATURES, size), nn.SiLU(), nn.Linear(size, size)

    def forward(self, features: Tensor) -> Tensor:
        return linear_of_vectors(self.linear_2, invoke(self.act, linear_of_vectors(self.linear_1, features)))


def modulations(table: Tensor | None, embedding: Tensor | None) -> list[dict[str, Any]]:
    """The keywords of `norm` for each pair of rows, which are a shift and then a scale."""
    if table is None or embedding is None:
        return [{}, {}]
    rows = (embedding.view(-1, *table.shape) + table.to(embedding)).unbind(1)
    return [{"shift": shift, "scale": 1 + scale} for shift, scale in zip(rows[::2], rows[1::2])]


class Residual(Block):
    own_weights = ("per_channel_scale1", "per_channel_scale2", "scale_shift_table")
    noise_number = 0
    """Of its first map of noise, among the decoder's."""

    def __init__(
        self, arch: Any, inputs: int, outputs: int, border: str, timed: bool = False, noisy: bool = False
    ) -> None:
        super().__init__()
        self.norm1, self.conv1 = pixel_norm(), Conv(inputs, outputs, border=border)
        self.norm2, self.conv2 = pixel_norm(), Conv(outputs, outputs, border=border)
        self.nonlinearity, self.dropout = nn.SiLU(), nn.Dropout(0.0)
        self.norm3 = nn.LayerNorm(inputs, arch.resnet_norm_eps) if inputs != outputs else None
        wrapped = arch.config_class == "AutoencoderKLLTXVideo"
        self.conv_shortcut = self.norm3 and (Pointwise(inputs, outputs) if wrapped else nn.Conv3d(inputs, outputs, 1))
        self.per_channel_scale1, self.per_channel_scale2 = (
            nn.Parameter(torch.zeros(inputs, 1, 1)) if noisy else None for _ in range(2)
        )
        self.scale_shift_table = nn.Parameter(torch.randn(4, inputs) / inputs**0.5) if timed else None

    @checkpointed
    def forward(
        self,
        x: FeatureMap,
        embedding: Tensor | None = None,
        noise: Any = (),
        cache: Cache | None = None,
        flush_lookahead: int | None = None,
    ) -> Carried:
        carry, (first, second) = Carry(self, cache), modulations(self.scale_shift_table, embedding)
        h = norm(self.norm1, x, self.nonlinearity, **first) if x.shape[2] else x
        h = self._noisy(carry.block(self.conv1, h, flush_lookahead=flush_lookahead), self.per_channel_scale1, noise, 0)
        h = dropout(self.dropout, norm(self.norm2, h, self.nonlinearity, **second)) if h.shape[2] else h
        h = self._noisy(carry.block(self.conv2, h, flush_lookahead=flush_lookahead), self.per_channel_scale2, noise, 1)
        shortcut = carry.delayed("shortcut", self._shortcut(x, h.shape[1]), h.shape[2])
        return shortcut + h if h.shape[2] else h, carry.cache

    def _shortcut(self, x: FeatureMap, channels: int) -> FeatureMap:
        if self.norm3 is None or self.conv_shortcut is None:
            return x
        if not x.shape[2]:
            return no_frames(x, channels)
        return (run if isinstance(self.conv_shortcut, Block) else conv)(self.conv_shortcut, norm(self.norm3, x))

    def _noisy(self, h: FeatureMap, scale: Tensor | None, noise: Any, which: int) -> FeatureMap:
        if scale is None or not noise or not h.shape[2]:
            return h
        factors = scale.to(h.device, h.dtype).view(-1, 1, 1, 1)
        return mapped(
            lambda band, values: torch.addcmul(band, values, factors), h, constant(noise[self.noise_number + which], h)
        )


class Downsample(Block):
    """A convolution whose result is folded, plus the mean of the folded input. A clip's first frame counts twice."""

    def __init__(self, inputs: int, outputs: int, cell: Cell, border: str) -> None:
        super().__init__()
        self.cell, self.conv = cell, Conv(inputs, outputs // cell.size, border=border)

    @checkpointed
    def forward(self, x: FeatureMap, cache: Cache | None = None, flush_lookahead: int | None = None) -> Carried:
        carry = Carry(self, cache)
        lead = (self.cell.time - 1) * carry.first
        if flush_lookahead is not None:  # Only for a causal convolution is it the same to repeat the frame afterwards.
            x, lead = with_history(x, "copies", lead), 0
        y = fold(carry.block(self.conv, x, flush_lookahead=flush_lookahead), self.cell, lead=lead, history="copies")
        return y + fold(x, self.cell, y.shape[1], lead=lead, history="copies"), carry.cache


class Upsample(Block):
    """A convolution whose result is unfolded, perhaps plus the unfolded input. A clip's first frame is then dropped."""

    def __init__(self, inputs: int, outputs: int, cell: Cell, residual: bool, border: str) -> None:
        super().__init__()
        self.cell, self.residual, self.conv = cell, residual, Conv(inputs, outputs * cell.size, border=border)

    @checkpointed
    def forward(self, x: FeatureMap, cache: Cache | None = None, flush_lookahead: int | None = None) -> Carried:
        carry = Carry(self, cache)
        starts = carry.first if flush_lookahead is None else carry.frames_kept("conv.conv") < 2
        h = carry.block(self.conv, x, flush_lookahead=flush_lookahead)
        x = carry.delayed("shortcut", x, h.shape[2]) if self.residual else x
        if not h.shape[2]:
            return no_frames(h, h.shape[1] // self.cell.size, self.cell.space), carry.cache
        skip = (self.cell.time - 1) * starts
        y = unfold(h, self.cell, skip=skip)
        return y + unfold(x, self.cell, y.shape[1], skip=skip, tiled=True) if self.residual else y, carry.cache
