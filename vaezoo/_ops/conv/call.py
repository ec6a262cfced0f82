"""One use of a convolution layer: its geometry, and its weights in the form that a kernel takes."""

import functools
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..._bands.graph import Graph, ReceptiveField
from ..._errors import ShapeError
from ..._kernels.convolution import ConvKernel, ConvSpec, Pad
from ..._kernels.tensors import at_least_fp32
from ..._kernels.torch.padding import History, Modes
from .. import packing, scope, weights
from ..maps import FeatureMap, backend_of, graph_of
from ..offloading import is_offloaded
from ..ordinary import LayerError, declared_weight


def has_known_geometry(layer: Any) -> bool:
    """True for a convolution that treats rows and columns alike, is not dilated, and does not pad in time."""
    if not isinstance(layer, nn.Conv2d | nn.Conv3d) or isinstance(layer.padding, str):
        return False
    kernel, stride, padding = declared_weight(layer).shape, layer.stride, layer.padding
    square = kernel[-1] == kernel[-2] and stride[-1] == stride[-2] and padding[-1] == padding[-2]
    return square and max(layer.dilation) == 1 and not any(padding[:-2]) and stride[-1] + padding[-1] <= kernel[-1]


class ConvCall(NamedTuple):
    layer: Any
    pad: Pad
    modes: Modes
    upsample: bool
    lone_frame: History | None
    """The input is a single frame with this history, so that a 2-D kernel does."""
    scale: float = 1
    """A factor on the weight and the bias."""
    packable: bool = True

    @property
    def weight_shape(self) -> tuple[int, ...]:
        """As the kernel gets it: without a time axis, unless it really spans frames."""
        shape = tuple(declared_weight(self.layer).shape)
        spans = len(shape) == 5 and self.lone_frame is None and (shape[2] > 1 or self.layer.stride[0] > 1)
        return shape if spans else (*shape[:2], *shape[-2:])

    @property
    def field(self) -> ReceptiveField:
        stride, above = self.layer.stride[-1], self.pad[2]
        below = self.weight_shape[-1] - stride - above
        return ReceptiveField(2 if self.upsample else 1, stride, above, below, self.modes[1] == "circular")

    def output_shape(self, shape: tuple[int, ...], pad: Pad) -> tuple[int, ...]:
        (outputs, _, *kernel), stride = self.weight_shape, self.layer.stride
        extents = (shape[-2] + pad[2] + pad[3], shape[-1] + pad[0] + pad[1])
        sides = tuple(((n - kernel[-1]) // stride[-1] + 1) * (2 if self.upsample else 1) for n in extents)
        frames = ((shape[2] - kernel[0]) // stride[0] + 1,) if len(kernel) == 3 else shape[2:-2]
        return (shape[0], outputs, *frames, *sides)

    def check(self, shape: tuple[int, ...]) -> None:
        inputs = self.weight_shape[1] * self.layer.groups
        if inputs != shape[1]:
            raise LayerError(self.layer, f"takes {inputs} channels, but the layer before it gives {shape[1]}.")
        for mode, lines, side in zip(self.modes, (max(self.pad[:2]), max(self.pad[2:])), (shape[-1], shape[-2])):
            if mode == "reflect" and side <= lines:
                raise ShapeError(
                    f"This model pads by reflection, which needs maps of at least {lines + 1}x{lines + 1}, but one is "
                    f"{shape[-2]}x{shape[-1]}. Use a larger picture."
                )

    def wrapped(self, graph: Graph | None) -> "ConvCall":
        """With circular padding on the axes that the caller's `wrap` names."""
        if graph is None:
            return self
        wraps = (graph.wrap_columns, graph.wrap_rows)
        modes: Any = tuple("circular" if wrap else mode for mode, wrap in zip(self.modes, wraps))
        return self._replace(modes=modes)

    def kernel_for(self, x: FeatureMap) -> ConvKernel:
        graph, shape, weight = graph_of(x), self.weight_shape, self.layer.weight
        # A frozen layer may still have to pass a gradient on, and a lazy map does not tell.
        needs_grad = torch.is_grad_enabled() and (not isinstance(x, Tensor) or x.requires_grad or self._is_trainable)
        folded = weight.ndim > len(shape) and weight.shape[2] > 1
        spec = ConvSpec(
            weight_shape=shape,
            stride=tuple(self.layer.stride[2 - len(shape) :]),
            groups=self.layer.groups,
            upsample=self.upsample,
            input_shape=tuple(x.shape),
            output_shape=self.output_shape(tuple(x.shape), self.pad),
            dtype=x.dtype,
            device=x.device,
            stored_dtype=None if (folded and self.lone_frame == "copies") or is_offloaded(self.layer) else weight.dtype,
            sliced=folded,
            needs_grad=needs_grad,
            banded=graph is not None and graph.banded,
            prepacked=not needs_grad and self.packable and packing.packs(self.layer) and not is_offloaded(self.layer),
            weight_limit=math.inf if graph is None else graph.weight_limit,
        )
        return backend_of(x).convolution(spec)

    @property
    def _is_trainable(self) -> bool:
        return any(weight is not None and weight.requires_grad for weight in (self.layer.weight, self.layer.bias))

    def prepared(self, kernel: ConvKernel, weight: Tensor) -> Any:
        """The layer's `weight` as `kernel` takes it."""
        spec = kernel.spec
        is_kept = scope.current().prepared is not None and self.lone_frame is None and isinstance(self.layer, nn.Module)
        if not spec.prepacked and not is_kept:
            return _prepare(kernel, self.lone_frame, self.scale, weight)
        prepare = functools.partial(_prepare, kernel, self.lone_frame, self.scale)
        keeping = packing.prepared if spec.prepacked else packing.prepared_in_call
        return keeping(weight, (kernel.form, self.lone_frame, spec.device), prepare)

    def bias_for(self, kernel: ConvKernel, bias: Tensor | None) -> Tensor | None:
        if bias is None:
            return None
        bias = bias.to(kernel.spec.device, kernel.dtype)
        return bias if self.scale == 1 else bias * self.scale

    def stored_weights(self) -> list[Any]:
        return weights.stored(self.layer, "weight", "bias")


def _prepare(kernel: ConvKernel, lone_frame: History | None, scale: float, weight: Tensor) -> Any:
    if weight.ndim > len(kernel.spec.weight_shape) and lone_frame == "copies":
        # A sum accumulates in float32 by itself, so only a result of another dtype needs a cast first.
        weight = (weight if weight.dtype == kernel.dtype else at_least_fp32(weight)).sum(2)
    elif weight.ndim > len(kernel.spec.weight_shape):
        weight = weight[:, :, -1]
    weight = weight.to(kernel.spec.device, kernel.dtype)
    return kernel.prepare(weight if scale == 1 else weight * scale)
