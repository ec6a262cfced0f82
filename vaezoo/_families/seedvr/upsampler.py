"""A pointwise convolution whose channels unfold into pixels and frames, and then a causal convolution.

Both are linear, so each phase of the result is one convolution of the small input, with 2×2 taps in space. On a GPU
that saves 5/9 to 19/27 of the work. The cache holds frames of the small input too.
"""

import functools
import itertools

import torch
from torch import Tensor, nn

from ..._cache import Cache
from ..._kernels.tensors import at_least_fp32, is_traced, without_autocast
from ..._ops import (
    Block,
    Carried,
    Carry,
    Cell,
    FeatureMap,
    checkpointed,
    concat,
    conv,
    mapped,
    section,
    unfold,
    weights,
    with_history,
)
from ..._ops.conv import conv_with, stands_in_for
from ..._ops.maps import backend_of, is_dry
from ..._ops.offloading import is_offloaded
from ..._ops.ordinary import base_of
from ..framewise import Style

Recipe = list[list[list[tuple[int, int]]]]
"""For each phase in time and each input frame that it reads: pairs of a tap of `conv` and an unfolded frame."""
_FIRST: Recipe = [[[(0, 0), (1, 0), (2, 0)]]]
_SAME_RATE: Recipe = [[[(0, 0)], [(1, 0)], [(2, 0)]]]
_DOUBLED: Recipe = [[[(0, 0), (1, 1)], [(2, 0)]], [[(0, 1)], [(1, 0), (2, 1)]]]
_SECOND: Recipe = [[[(0, 0), (1, 0)], [(2, 0)]], [[(0, 0)], [(1, 0), (2, 1)]]]
"""As `_DOUBLED`, after a clip's first frame, which has no second unfolded frame."""
_ONES = 8
"""Channels of ones carry the first bias, so that it is absent outside the frame. cuDNN wants multiples of 8."""
_PIXELS_PER_CHANNEL = 8
"""On smaller frames, merging the weights costs more than it saves."""


class Upsample(Block):
    def __init__(self, style: Style, width: int, temporal: bool) -> None:
        super().__init__()
        self.cell = Cell(1 + temporal, 2, "h w t c")
        self.upscale_conv, self.conv = nn.Conv3d(width, self.cell.size * width, 1), style.conv(width, width)

    @checkpointed
    def forward(self, x: FeatureMap, cache: Cache | None = None) -> Carried:
        carry = Carry(self, cache)
        past, doubles = carry.past(self.conv, x), self.cell.time == 2
        # A doubling upsampler keeps one frame, or two copies of it if it is the clip's first.
        follows_first = doubles and (past is None or past.shape[2] == 2)
        if past is None and x.shape[2] == 1:
            if cache is not None:
                carry.keep(self.conv, with_history(x, "copies", 1), 2)
            return self._of_first(x), carry.cache
        if doubles:
            clip = x if past is None else concat([section(past, 2, 0, 1), x], 2)
        else:
            clip = with_history(x, "copies", 2) if past is None else concat([past, x], 2)
        carry.keep(self.conv, clip, 1 if doubles else 2)
        if not self._merges(x):
            return self._plain(clip, follows_first, starts=past is None), carry.cache
        if not follows_first:
            return self._merged(clip, _DOUBLED if doubles else _SAME_RATE), carry.cache
        parts = [self._merged(section(clip, 2, 0, 1), _FIRST)] if past is None else []
        parts.append(self._merged(section(clip, 2, 0, 2), _SECOND))
        if clip.shape[2] > 2:
            parts.append(self._merged(section(clip, 2, 1, clip.shape[2]), _DOUBLED))
        return concat(parts, 2), carry.cache

    def _of_first(self, x: FeatureMap) -> FeatureMap:
        if self._merges(x):
            return self._merged(x, _FIRST)
        u = section(unfold(conv(self.upscale_conv, x), self.cell), 2, 0, 1)
        return Carry(self, None, "copies").conv(self.conv, u)

    def _plain(self, clip: FeatureMap, follows_first: bool, starts: bool) -> FeatureMap:
        u = unfold(conv(self.upscale_conv, clip), self.cell)
        if follows_first:
            first = with_history(section(u, 2, 0, 1), "copies", 1 + starts)
            u = concat([first, section(u, 2, 2, u.shape[2])], 2)
        return conv(self.conv, u)

    def _merges(self, x: FeatureMap) -> bool:
        """A CPU's kernels save more on the plain form."""
        layers = (self.upscale_conv, self.conv)
        if is_traced() or backend_of(x).prefers_bands or self.conv.__dict__.get("padding_mode") != "zeros":
            return False
        is_plain = all(
            base_of(layer) is layer and stands_in_for(layer, x) and not is_offloaded(layer) for layer in layers
        )
        return is_plain and x.shape[-2] * x.shape[-1] >= _PIXELS_PER_CHANNEL * x.shape[1]

    def _merged(self, clip: FeatureMap, recipe: Recipe) -> FeatureMap:
        given = [t for layer in (self.upscale_conv, self.conv) for t in weights.read(layer, clip, "weight", "bias")]
        pointwise, first_bias, kernel, bias = (at_least_fp32(t.to("meta") if is_dry(clip) else t) for t in given)
        width, dtype = len(kernel), weights.compute_dtype(self.conv, clip.dtype, clip.device)
        ones = (first_bias / _ONES)[:, None].expand(-1, _ONES)
        unfolding = torch.cat([pointwise.flatten(1), ones], 1).view(2, 2, self.cell.time, width, -1)
        shape = (clip.shape[0], width + _ONES, *clip.shape[2:])
        x = mapped(_with_ones, clip, shape=shape)
        phases = []
        for row, column in itertools.product(range(2), repeat=2):
            weight = _phase_weight(kernel, unfolding, bias, recipe, row, column).to(dtype)
            phases.append(conv_with(weight, x, (1 - column, column, 1 - row, row)))
        return unfold(concat(phases, 1), Cell(len(recipe), 2, "h w t c"))


def _with_ones(x: Tensor) -> Tensor:
    y = x.new_empty(len(x), *x.shape[2:], x.shape[1] + _ONES).movedim(-1, 1)
    y[:, :-_ONES], y[:, -_ONES:] = x, 1
    return y


def _phase_weight(kernel: Tensor, unfolding: Tensor, bias: Tensor, recipe: Recipe, row: int, column: int) -> Tensor:
    """For the output pixels (2h + `row`, 2w + `column`): (phases in time × c, c + ones, frames, 2, 2)."""
    # Tap i of `kernel` reads the unfolded line `row` + i − 1, which is one phase of one of two small lines.
    read = [unfolding[(row + i - 1) % 2, (column + j - 1) % 2] for i in range(3) for j in range(3)]
    by_tap, taps = torch.stack(read, 1), kernel.flatten(3).permute(2, 3, 0, 1)

    def of_frame(pairs: list[tuple[int, int]]) -> Tensor:
        with without_autocast(kernel.device):
            products = functools.reduce(torch.add, (taps[tap] @ by_tap[frame] for tap, frame in pairs))
        return _joined(_joined(products.unflatten(0, (3, 3)), 0, row), 1, column)

    weight = torch.stack([torch.stack([of_frame(pairs) for pairs in phase]) for phase in recipe])
    weight[:, -1, 1 - row, 1 - column, :, -1] += bias  # That tap always lies inside the frame.
    return weight.permute(0, 4, 5, 1, 2, 3).flatten(0, 1)


def _joined(taps: Tensor, axis: int, phase: int) -> Tensor:
    """Of three taps, the two that read the same small line become one."""
    first, middle, last = taps.unbind(axis)
    return torch.stack([first + middle, last] if phase else [first, middle + last], axis)
