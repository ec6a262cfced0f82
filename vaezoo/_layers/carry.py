"""Threads the temporal cache through a block."""

from typing import Any

import torch
from torch import Tensor, nn

from .._cache import Cache, below, under
from .._rows.graph import Map, Rows, rowwise, tap
from .conv import conv
from .conv_site import History
from .leaves import base_of, input_dtype, is_plain_conv
from .reshape import concat, with_history


class Carry:
    """Lives for one call of `module`: reads the old cache, and collects the new one in `cache`."""

    def __init__(self, module: nn.Module, cache: Cache | None, history: History = "zeros") -> None:
        self._module, self._old, self._history = module, cache, history
        self.cache: Cache | None = None if cache is None else {}
        self.first = not cache
        """Whether this chunk starts the clip."""

    def block(self, child: nn.Module | None, x: Map, *context: Any, only: int | None = None) -> Map:
        """Run a block `y, cache = block(x, *context, cache=cache)`, or those of a `ModuleList`: all, or `only` one."""
        if child is None:
            return x
        name = self._name(child)
        blocks = (
            [(f"{name}.{i}", b) for i, b in enumerate(child)] if isinstance(child, nn.ModuleList) else [(name, child)]
        )
        for path, block in blocks if only is None else [blocks[only]]:
            x, cache = block(x, *context, cache=below(self._old, path))
            if self.cache is not None:
                self.cache.update(under(cache, path))
        return x

    def conv(self, layer: nn.Module, x: Map) -> Map:
        """A causal convolution: each frame sees itself and the two before it."""
        past, copies = self.past(layer), self._history == "copies"
        if past is not None:
            clip = concat([past, x], 2)
        elif x.shape[2] == 1 and is_plain_conv(layer):
            if self.cache is not None:
                self.cache[self._name(layer)] = tap(lambda band: with_history(band, 1, copies), x)
            return conv(layer, x, lone_frame=self._history)
        else:
            shape = (*x.shape[:2], x.shape[2] + 2, *x.shape[3:])
            clip = rowwise(lambda band: with_history(band, 2, copies), x, shape=shape, copies=(not copies) / shape[2])
        self.keep(layer, clip, 2)
        return conv(layer, clip)

    def past(self, layer: nn.Module) -> Map | None:
        """The frames that the last chunk kept for `layer`."""
        return self._old.get(self._name(layer)) if self._old else None

    def keep(self, layer: nn.Module, x: Map, frames: int) -> None:
        """Keep the last `frames` of `x` for `layer` in the next chunk."""
        if self.cache is not None:
            self.cache[self._name(layer)] = tap(lambda band: band[:, :, -frames:], x)

    def bypass(self, layer: nn.Module, x: Map, zeros: int = 0) -> Map:
        """Let a clip's first frame `x` pass `layer` by, leaving it `zeros` frames of zeros as history."""
        if self.cache is not None and zeros:
            # Made from `x`, so that it needs gradients when later entries do, and one compiled graph serves both.
            self.cache[self._name(layer)] = tap(lambda band: torch.cat([band * 0] * zeros, 2), x)
        if isinstance(x, Rows) or not torch.is_grad_enabled():
            return x
        return x + _nothing_from(layer, x)

    def _name(self, child: nn.Module) -> str:
        for name, module in self._module.named_children():
            if module is child:
                return name
        raise AssertionError("not a child of this block")


def _nothing_from(layer: nn.Module, x: Tensor) -> Tensor:
    """A zero that depends on the layer's weights. DDP expects a gradient for each, even from a batch of images."""
    base = base_of(layer)
    blank = x.new_zeros(1, base.in_channels, *base.kernel_size, dtype=input_dtype(layer, x.dtype, x.device))
    return (layer(blank) * 0).sum().to(x.dtype)
