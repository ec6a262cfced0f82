"""A convolution as a node of a graph."""

import functools
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from torch import Tensor

from ..._bands.graph import SUM, LazyMap, Operation, Window
from ..._kernels.convolution import Applied, ConvBand, ConvKernel, Pad
from ..._kernels.torch.padding import padded
from ..offloading import is_offloaded
from .call import ConvCall

MAX_BAND_FOR_WEIGHTS = 8 << 20
"""A band grows to the size of the weights that it reads, but no further than this."""
MakeNorm = Callable[..., Any] | None
"""What `ConvKernel.norm_before` gives."""


def record(call: ConvCall, kernel: ConvKernel, x: LazyMap, with_bias: bool) -> LazyMap:
    graph, shape, given, field = x.graph, kernel.spec.output_shape, x.shape, call.field
    pads_by_copy = any(call.pad) and call.modes != ("zeros", "zeros")
    takes_pieces = kernel.takes_pieces and not pads_by_copy
    # A layer that is offloaded by itself is fetched when its turn comes. Any other may be in place only now.
    early = None if graph.dry or is_offloaded(call.layer) else call.stored_weights()

    def open_(make_norm: MakeNorm, has_shortcut: bool) -> Callable[..., Tensor]:
        weight, bias = early or call.stored_weights()
        prepared, bias = call.prepared(kernel, weight), call.bias_for(kernel, bias if with_bias else None)
        fused: dict[str, Any] = {}

        def convolve(window: Window, band: Any, *others: Any) -> Tensor:
            """`others` are the shortcut, if there is one, and then the norm's reduced values."""
            pad = window_pad(call, window)
            if not takes_pieces:
                band, pad = padded(band, pad, band_modes(call))
            if make_norm is not None and "norm" not in fused:
                fused["norm"] = make_norm(*others[has_shortcut:])
            shortcut = {"shortcut": as_pieces(others[0])} if has_shortcut else {}
            tables = graph.tables if window.repeats else None
            return kernel(as_pieces(band), prepared, bias, pad, tables, **fused, **shortcut)

        return convolve

    def as_pieces(band: Any) -> Any:
        return band if takes_pieces else [band]

    def band_of(window: Window) -> ConvBand:
        low, high = field.rows(window.start, window.stop)
        left, right, top, bottom = window_pad(call, window)
        zeros = [mode == "zeros" for mode in call.modes]
        return ConvBand(
            input_shape=(*given[:-2], high - low, left + given[-1] + right),
            output_shape=(*shape[:-2], window.stop - window.start, shape[-1]),
            pad=(left * zeros[0], right * zeros[0], top * zeros[1], bottom * zeros[1]),
            dense=window.dense or (pads_by_copy and not zeros[0]),
            repeats=window.repeats,
        )

    def workspace(window: Window) -> float:
        band, size = band_of(window), kernel.spec.dtype.itemsize
        read, written = math.prod(band.input_shape) * size, math.prod(band.output_shape) * size
        running = kernel.workspace(band) + read * pads_by_copy
        preparing = 0 if kernel.spec.prepacked else kernel.preparing_bytes() + _summing_bytes(call, kernel)
        return max(running, 2 * read * pads_by_copy - written, preparing - written)

    operation = Operation(
        functools.partial(open_, None, False),
        workspace,
        prepared_bytes=0 if kernel.spec.prepacked else kernel.prepared_bytes(),
        min_band_bytes=min(kernel.weight_bytes, MAX_BAND_FOR_WEIGHTS),
        tile_rows=kernel.tile_rows,
        takes_pieces=takes_pieces,
        tables=lambda window: kernel.table_bytes(band_of(window)),
    )
    if kernel.takes_shortcut:
        operation = replace(operation, fused_with=functools.partial(_fused, operation, kernel, open_, None))
    return LazyMap(graph, shape, kernel.spec.dtype, operation, ((x, field),))


def _fused(
    plain: Operation, kernel: ConvKernel, open_: Callable[..., Any], make_norm: MakeNorm, applied: Applied
) -> Operation | None:
    """`Operation.fused_with`. A convolution takes in a norm first, if any, and then a sum."""
    if applied is SUM:
        return replace(plain, open=functools.partial(open_, make_norm, True))
    make_norm = kernel.norm_before(applied)
    if make_norm is None:
        return None
    with_shortcut = functools.partial(_fused, plain, kernel, open_, make_norm)
    return replace(plain, open=functools.partial(open_, make_norm, False), fused_with=with_shortcut)


def window_pad(call: ConvCall, window: Window) -> Pad:
    return *call.pad[:2], window.above, window.below


def band_modes(call: ConvCall) -> tuple[str, str]:
    """Circular rows reach a band as its halo. Only a whole tensor is padded with its own opposite edge."""
    return call.modes[0], "zeros" if call.modes[1] == "circular" else call.modes[1]


def _summing_bytes(call: ConvCall, kernel: ConvKernel) -> int:
    """The slices of a weight in half precision are summed from a float32 copy."""
    weight = call.layer.weight
    return (
        4
        * (weight.numel() + math.prod(kernel.spec.weight_shape))
        * (call.lone_frame == "copies" and weight.itemsize < 4)
    )
