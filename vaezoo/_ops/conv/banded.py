"""A convolution as a node of a graph."""

import math
from collections.abc import Callable
from typing import Any

from torch import Tensor

from ..._bands.graph import LazyMap, Operation, Window
from ..._kernels.convolution import ConvBand, ConvKernel, Pad
from ..._kernels.torch.padding import padded
from ..offloading import is_offloaded
from .call import ConvCall

MAX_BAND_FOR_WEIGHTS = 8 << 20
"""A band grows to the size of the weights that it reads, but no further than this."""


def record(call: ConvCall, kernel: ConvKernel, x: LazyMap, with_bias: bool) -> LazyMap:
    graph, shape, given, field = x.graph, kernel.spec.output_shape, x.shape, call.field
    pads_by_copy = any(call.pad) and call.modes != ("zeros", "zeros")
    takes_pieces = kernel.takes_pieces and not pads_by_copy
    # A layer that is offloaded by itself is fetched when its turn comes. Any other may be in place only now.
    early = None if graph.dry or is_offloaded(call.layer) else call.stored_weights()

    def open_() -> Callable[[Window, Any], Tensor]:
        weight, bias = early or call.stored_weights()
        prepared, bias = call.prepared(kernel, weight), call.bias_for(kernel, bias if with_bias else None)

        def convolve(window: Window, band: Any) -> Tensor:
            pad = window_pad(call, window)
            if not takes_pieces:
                band, pad = padded(band, pad, band_modes(call))
            return kernel(
                band if takes_pieces else [band], prepared, bias, pad, graph.tables if window.repeats else None
            )

        return convolve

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
        open_,
        workspace,
        prepared_bytes=0 if kernel.spec.prepacked else kernel.prepared_bytes(),
        min_band_bytes=min(kernel.weight_bytes, MAX_BAND_FOR_WEIGHTS),
        tile_rows=kernel.tile_rows,
        takes_pieces=takes_pieces,
        tables=lambda window: kernel.table_bytes(band_of(window)),
    )
    return LazyMap(graph, shape, kernel.spec.dtype, operation, ((x, field),))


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
