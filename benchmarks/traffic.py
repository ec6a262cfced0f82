"""Counts what a call asks of a GPU, on the meta device: kernel launches, and bytes read and written.

Every operator is one launch and one pass over each tensor that it takes or gives. Three costs that CUDA hides inside
an operator are added: cuDNN adds a bias in a pass of its own, it transposes the input and the result of a
half-precision convolution that is not channels-last, and a group norm reads its input twice.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import vaezoo

from . import contenders
from .rows import Row

PRODUCTS = {"convolution", "mm", "addmm", "bmm", "baddbmm", "attention"}
_NO_KERNEL = {
    "empty",
    "empty_like",
    "empty_strided",
    "new_empty",
    "new_empty_strided",
    "_unsafe_view",
    "detach",
    "lift_fresh",
}
_ONLY_WRITE_FIRST = {"copy_", "fill_", "zero_"}


@dataclass
class Traffic:
    launches: int = 0
    product_bytes: int = 0
    """Moved by convolutions, matrix products and attention."""
    other_bytes: int = 0
    """Moved by everything between those."""

    def add(self, name: str, *tensors: Any) -> None:
        size = sum(_touched(t) for t in tree_leaves(tensors) if isinstance(t, Tensor))
        self.launches += 1
        self.product_bytes += size * (name in PRODUCTS)
        self.other_bytes += size * (name not in PRODUCTS)


def _touched(x: Tensor) -> int:
    """An axis that is broadcast is read once."""
    return x.itemsize * math.prod(n if stride else min(n, 1) for n, stride in zip(x.shape, x.stride()))


def _is_channels_last(x: Tensor) -> bool:
    return x.shape[1] > 1 and x.stride(1) == 1


class _Counter(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.traffic = Traffic()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **(kwargs or {})), func.overloadpacket.__name__
        on_device = any(isinstance(t, Tensor) and t.is_meta for t in tree_leaves((args, result)))
        if func.is_view or name in _NO_KERNEL or not on_device:
            return result
        read = [value for key, value in (kwargs or {}).items() if key != "out"]
        again = args[0] if name == "native_group_norm" else None
        self.traffic.add(name, args[name in _ONLY_WRITE_FIRST :], read, again, result)
        return self._as_cudnn(result, *args[:3]) if name == "convolution" else result

    def _as_cudnn(self, y: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        pointwise = math.prod(weight.shape[2:]) == 1
        if _is_channels_last(x) or (_is_channels_last(weight) and not pointwise):
            y = y.new_empty(len(y), *y.shape[2:], y.shape[1]).movedim(-1, 1)  # The meta device forgets the layout.
        elif x.itemsize == 2 and not pointwise:
            self.traffic.add("transpose", x, x)
            self.traffic.add("transpose", y, y)
        if bias is not None:
            self.traffic.add("bias", y, y)
        return y


def counted(fn: Callable[[], object]) -> Traffic:
    def attention(query: Tensor, key: Tensor, value: Tensor, *_: Any, **__: Any) -> Tensor:
        """One kernel, as on a GPU. On the meta device torch would run the formula."""
        y = query.new_empty(*query.shape[:-1], value.shape[-1])
        counter.traffic.add("attention", query, key, value, y)
        return y

    with (
        torch.no_grad(),
        mock.patch("torch.nn.functional.scaled_dot_product_attention", attention),
        _Counter() as counter,
    ):
        fn()
    return counter.traffic


def of_row(row: Row) -> Iterator[tuple[str, Traffic]]:
    """The counts of both GPU backends, and then those of diffusers if it has the model, in bfloat16."""
    vae = contenders.ours(row, "meta", torch.bfloat16)
    x = contenders.input_of(vae, row)
    for backend in ("triton", "torch"):
        with vaezoo.backend(backend):
            found = counted(lambda: contenders.call(vae, row.task)(x))
        yield backend, found
    if contenders.diffusers_has(vae):
        model = contenders.theirs(vae)
        yield "diffusers", counted(lambda: contenders.call(model, row.task)(x))


def measure(row: Row, *_: Any) -> dict[str, Any]:
    found = dict(of_row(row))
    ours = found["triton"]
    if row.section == "tiles":
        ratio = max(ours.launches / found["diffusers"].launches, ours.other_bytes / found["diffusers"].other_bytes)
    else:
        ratio = ours.other_bytes / (ours.product_bytes if row.section == "overhead" else 1e9)
    return {name: vars(traffic) for name, traffic in found.items()} | {"ratio": ratio}
