"""The decoder's blocks. Tokens are held as feature maps, (B, width, frames, rows, columns)."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..._kernels.tensors import at_least_fp32, may_overwrite
from ..._ops import Block, Cell, FeatureMap, checkpointed, linear, mapped, norm, run, unfold
from ..._ops.linear import linear_of_vectors
from ..._ops.window_attention import Windows, in_one_band, rotated_heads, window_attention
from .config import INNER_WIDTH

EPSILON = 1e-6
MODULATION_ROWS = 7
"""Rows 0 and 1 are the scale and the shift before attention, and 3 and 4 those before the feed-forward layer."""
Modulation = dict[str, Any]
"""Keywords of `norm`."""


class Attention(Block):
    def __init__(self, width: int, windows: Windows) -> None:
        super().__init__()
        self.windows = windows
        self.to_q, self.to_k, self.to_v = (nn.Linear(width, width) for _ in range(3))
        self.to_out = nn.ModuleList([nn.Linear(width, width), nn.Dropout(0.0)])
        self.norm_q, self.norm_k = (nn.RMSNorm(windows.head, EPSILON) for _ in range(2))

    def forward(self, x: FeatureMap, before_norm: FeatureMap) -> FeatureMap:
        queries = rotated_heads(self.norm_q, linear(self.to_q, x), self.windows.head)
        keys = rotated_heads(self.norm_k, linear(self.to_k, x), self.windows.head)
        y = window_attention(queries, keys, linear(self.to_v, x), self.windows, source=before_norm)
        del queries, keys
        return linear(self.to_out[0], y)


class FeedForward(Block):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.w_up, self.w_gate = (nn.Linear(width, INNER_WIDTH * width, bias=False) for _ in range(2))
        self.w_down = nn.Linear(INNER_WIDTH * width, width, bias=False)

    def forward(self, x: FeatureMap) -> FeatureMap:
        return linear(self.w_down, mapped(_gated, linear(self.w_up, x), linear(self.w_gate, x)))


def _gated(values: Tensor, gates: Tensor) -> Tensor:
    opened = nn.functional.silu(gates)
    return opened.mul_(values) if may_overwrite(opened) else opened * values


class TransformerBlock(Block):
    def __init__(self, width: int, windows: Windows) -> None:
        super().__init__()
        self.norm1, self.attn = nn.RMSNorm(width, EPSILON), Attention(width, windows)
        self.norm2, self.mlp = nn.RMSNorm(width, EPSILON), FeedForward(width)

    @checkpointed
    def forward(self, x: FeatureMap) -> FeatureMap:
        return self._fed_forward(self._attended(x, {}), {})

    def _attended(self, x: FeatureMap, modulation: Modulation) -> FeatureMap:
        return x + run(self.attn, norm(self.norm1, x, **modulation), x)

    def _fed_forward(self, x: FeatureMap, modulation: Modulation) -> FeatureMap:
        return in_one_band(x + run(self.mlp, norm(self.norm2, x, **modulation)), source=x)


class DiffusionBlock(TransformerBlock):
    own_weights = ("scale_shift_table",)

    def __init__(self, width: int, windows: Windows) -> None:
        super().__init__(width, windows)
        self.context_proj = nn.Linear(width, width)
        self.scale_shift_table = nn.Parameter(torch.randn(MODULATION_ROWS, width) / width**0.5)

    @checkpointed
    def forward(self, x: FeatureMap, context: FeatureMap, embedding: Tensor | None) -> FeatureMap:  # type: ignore[override]
        """`embedding` is that of the noise level, (B, 7 · width). A pass that is only measured has none."""
        before_attention, before_feeding = self._modulations(embedding)
        x = mapped(torch.add, x, linear(self.context_proj, context))  # In this order, no band of the context waits.
        x = self._attended(x, before_attention)
        return self._fed_forward(x, before_feeding)

    def _modulations(self, embedding: Tensor | None) -> list[Modulation]:
        if embedding is None:
            return [{}, {}]
        shared = at_least_fp32(embedding).view(-1, *self.scale_shift_table.shape)
        rows = (shared + self.scale_shift_table.to(shared)).unbind(1)
        return [{"scale": 1 + rows[first], "shift": rows[first + 1]} for first in (0, 3)]


def stage(kind: type[TransformerBlock], depth: int, width: int, window: tuple[int, ...], head: int) -> nn.ModuleList:
    leads = (later_blocks * (window[1] // 2) for later_blocks in reversed(range(depth)))
    return nn.ModuleList(kind(width, Windows(window, head, lead)) for lead in leads)


class Upsample(Block):
    def __init__(self, inputs: int, outputs: int, stride: Sequence[int]) -> None:
        super().__init__()
        self.cell = Cell(time=stride[0], space=stride[1])
        self.proj = nn.Linear(inputs, outputs * self.cell.size)

    def forward(self, x: FeatureMap, starts_clip: bool = True) -> FeatureMap:
        """Where time doubles, a clip's first frame is dropped."""
        return unfold(linear(self.proj, x), self.cell, skip=(self.cell.time - 1) * starts_clip)


class SharedModulation(Block):
    def __init__(self, inputs: int, width: int) -> None:
        super().__init__()
        self.proj = nn.Linear(inputs, MODULATION_ROWS * width)

    def forward(self, embedding: Tensor) -> Tensor:
        return linear_of_vectors(self.proj, nn.functional.silu(embedding))
