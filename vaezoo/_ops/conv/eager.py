"""Convolutions."""

import functools
import math
from typing import Any

from torch import Tensor, nn

from ..._bands.graph import LazyMap
from ..._kernels.convolution import LIGHT_WEIGHT, NO_PAD, ConvKernel, Pad
from ..._kernels.recompute import saving_no_input
from ..._kernels.tensors import is_eager, is_traced, needs_grad
from ..._kernels.torch.padding import History, padded
from .. import packing, weights
from ..cells import Cell, unfold
from ..linear import is_readable
from ..maps import FeatureMap, backend_of, cast, computed, graph_of, is_dry
from ..narrowing import narrowed
from ..offloading import is_offloaded
from ..ordinary import adapters_of, base_of, declared_weight, is_ordinary
from ..pending import Pending
from .banded import record
from .call import ConvCall, has_known_geometry
from .hooked import call_as_is


def conv(
    layer: nn.Module | None,
    x: FeatureMap,
    *,
    pad: tuple[int, int] = (0, 0),
    mode: str = "zeros",
    upsample: bool = False,
    lone_frame: History | None = None,
) -> FeatureMap:
    """`layer(x)`. No layer is the identity, and a 2-D layer acts on each frame of a clip.

    Args:
        pad: Lines to add before and after on both image axes, beside the layer's own padding.
        mode: What they hold, as `padding_mode` in torch's layers.
        upsample: Repeat every pixel 2×2 first.
        lone_frame: `x` is one frame with this history, so a 2-D kernel does. Only if `stands_in_for(layer, x)`.
    """
    if layer is None or (pad == (0, 0) and not upsample and is_ordinary(layer, nn.Identity)):
        return x
    x = narrowed(layer, x)
    base, extra = base_of(layer), (*pad, *pad)
    if upsample and has_known_geometry(base) and (not _merges_upsampling(base, pad) or _outweighs(base, x)):
        x, upsample = unfold(x, Cell(space=2), x.shape[1]), False
    call = _geometry(base, extra, mode, upsample, lone_frame)
    if call is not None:
        call = call.wrapped(graph_of(x))
        call.check(tuple(x.shape))
    if call is None or not stands_in_for(layer, x):
        return call_as_is(layer, x, call, extra, mode, upsample, weights.compute_dtype(layer, x.dtype, x.device))
    if layer is base:
        return _convolve(call, x)
    if packing.packs(base):  # PEFT merges through `.data`, which would leave packed weights stale.
        packing.set_packing([base], True)
    y = _convolve(call._replace(packable=False), x)
    for down, up, scale in adapters_of(layer) or ():
        narrow: Any = _geometry(down, extra, mode, upsample, lone_frame)
        small = _convolve(narrow.wrapped(graph_of(x))._replace(packable=False), x)
        y = y + cast(_convolve(ConvCall(up, NO_PAD, ("zeros", "zeros"), False, None, scale, False), small), y.dtype)
    return y


class _Computed:
    """In the place of a layer whose weight was computed from those of others."""

    bias, groups, stride = None, 1, (1, 1, 1)

    def __init__(self, weight: Tensor) -> None:
        self.weight = weight


def conv_with(weight: Tensor, x: FeatureMap, pad: Pad) -> FeatureMap:
    """A 3-D convolution without a bias, with zeros around each frame and none in time."""
    if (graph := graph_of(x)) is not None:
        graph.resident += weight.nbytes
    return _convolve(
        ConvCall(_Computed(weight), pad, ("zeros", "zeros"), False, None, packable=False).wrapped(graph), x
    )


def stands_in_for(layer: nn.Module, x: FeatureMap) -> bool:
    """True if our kernels compute `layer`, with its LoRA if it has one, instead of calling it."""
    base, adapters = base_of(layer), adapters_of(layer)
    if layer is not base and (adapters is None or layer.base_layer is not base):
        return False
    parts: list[Any] = [base, *(part for adapter in adapters or () for part in adapter[:2])]
    return all(is_readable(part, x, nn.Conv2d, nn.Conv3d) and has_known_geometry(part) for part in parts)


def _merges_upsampling(layer: Any, pad: tuple[int, int]) -> bool:
    keeps_size = declared_weight(layer).shape[-1] == 3 and pad[0] == pad[1] and pad[0] + layer.padding[-1] == 1
    return keeps_size and layer.groups == 1 and max(layer.stride) == 1


def _outweighs(upsampler: Any, x: FeatureMap) -> bool:
    """True on the `triton` backend if the upsampler's weight is larger than its input and its output together.

    Merging takes several copies of the weight, and would then be most of the call's memory.
    """
    if is_traced() or not backend_of(x).fuses or packing.packs(upsampler):
        return False
    return declared_weight(upsampler).numel() > max(5 * math.prod(x.shape), LIGHT_WEIGHT)


def _geometry(layer: Any, extra: Pad, mode: str, upsample: bool, lone_frame: History | None) -> ConvCall | None:
    """None if the kernels cannot express the layer."""
    if not has_known_geometry(layer):
        return None
    own = layer.padding[-1]
    if own and any(extra) and (mode, layer.padding_mode) != ("zeros", "zeros"):
        return None
    mode = layer.padding_mode if own else mode
    # The reflection of a doubled map repeats its outermost pixel, as the small map's replication does.
    mode = "replicate" if upsample and mode == "reflect" else mode
    pad: Any = tuple(own + lines for lines in extra)
    return ConvCall(layer, pad, (mode, mode), upsample, lone_frame)


def _convolve(call: ConvCall, x: FeatureMap) -> FeatureMap:
    x = cast(x, weights.compute_dtype(call.layer, x.dtype, x.device))
    kernel, lazy = call.kernel_for(x), graph_of(x) is not None
    if kernel.takes_input_bias and not any(call.pad) and isinstance(x, Pending) and x.has_only_bias and not lazy:
        # conv(x + b) is conv(x) + conv(b), which saves a pass over x.
        (term, pending), (weight, bias) = x.less_bias(), call.stored_weights()
        prepared = call.prepared(kernel, weight)
        moved = nn.functional.linear(pending.to(x.dtype), prepared.flatten(1), call.bias_for(kernel, bias))  # type: ignore[union-attr]
        return Pending(x.backend, kernel([term], prepared, moved, NO_PAD))  # type: ignore[list-item]
    # A later pass adds the bias for free. That of an offloaded layer is not at hand yet while a graph is recorded.
    defers_bias = isinstance(x, Pending) and not kernel.adds_bias_for_free and not (lazy and is_offloaded(call.layer))
    if lazy:
        source: LazyMap = computed(x)
        y: Any = record(call, kernel, source, with_bias=not defers_bias)
        bias = call.layer.bias if is_dry(x) or not defers_bias else call.bias_for(kernel, call.stored_weights()[1])
    else:
        weight, bias = call.stored_weights()
        bias = call.bias_for(kernel, bias)
        y = _on_tensor(call, kernel, x, weight, None if defers_bias else bias)
    return Pending(x.backend, y, bias if defers_bias else None) if isinstance(x, Pending) else y


def _on_tensor(call: ConvCall, kernel: ConvKernel, x: Any, weight: Tensor, bias: Tensor | None) -> Tensor:
    left, right, top, bottom = pad = call.pad
    if not isinstance(x, Pending):
        x, pad = padded(x, pad, call.modes)
    elif any(pad) and (left != right or top != bottom or call.modes != ("zeros", "zeros")):
        # A convolution itself can only pad evenly, and with zeros.
        x, pad = x.backend.fill_border(x.computed_inside(pad), pad=pad, modes=call.modes), NO_PAD
    prepared = call.prepared(kernel, weight)
    if not (isinstance(x, Tensor) and needs_grad(x) and not weight.requires_grad and is_eager(x)):
        return kernel([computed(x)], prepared, bias, pad)
    with saving_no_input(weight, prepared, functools.partial(call.prepared, kernel, weight.detach())):
        return kernel([x], prepared, bias, pad)
