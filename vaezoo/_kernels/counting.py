"""Counts the bytes that code with gradients would take on a device, by running it on the meta device."""

import contextlib
import contextvars
import math
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from .._lru import LRU
from .devices import unfolds_convolutions
from .torch_private import TorchDispatchMode, convolution_takes_onednn, unwatched

_device = contextvars.ContextVar[torch.device | None]("vaezoo.counted_device", default=None)
_results = LRU[tuple[bool, list[Any]]](20_000)
"""By operator and arguments: whether it gives a tuple, and each result's layout, or () for its first argument."""
_THREAD_SCRATCH = 96 << 10
"""An allowance in bytes for each of a CPU's threads."""


def device() -> torch.device | None:
    """The device that the meta device stands for, while bytes are counted."""
    return _device.get()


@contextlib.contextmanager
def counted(real: torch.device) -> Iterator["LiveBytes"]:
    """Whoever watches the caller's operators does not see these."""
    token = _device.set(real)
    try:
        with unwatched(), LiveBytes(real) as counter:
            yield counter
    finally:
        _device.reset(token)


class LiveBytes(TorchDispatchMode):
    """`live` are the bytes of the tensors that were made and still exist. `peak` also has the kernels' workspaces."""

    def __init__(self, real: torch.device) -> None:
        super().__init__()
        self.live = self.peak = 0
        self._real, self._known = real, set[int]()

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # No count is compiled, and torch's guard against that takes a sixth of a count's time.

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = _on_meta(func, args, kwargs or {}), func.overloadpacket.__name__
        if func.is_view or name.endswith("_"):
            return result
        results = [t for t in (result if isinstance(result, tuple | list) else [result]) if isinstance(t, Tensor)]
        workspace = 0.0
        if name in ("convolution", "convolution_backward"):
            y, x, weight, *rest = (result, *args) if name == "convolution" else args
            workspace = _convolution_workspace(self._real, x, weight, y, rest, backward=name != "convolution")
        given = {id(t.untyped_storage()) for t in args if isinstance(t, Tensor)}
        for storage in (t.untyped_storage() for t in results):
            if id(storage) not in given and id(storage) not in self._known:
                self._known.add(id(storage))
                self.live += storage.nbytes()
                weakref.finalize(storage, self._free, id(storage), storage.nbytes())
        self.peak = max(self.peak, self.live + int(workspace))
        return result

    def _free(self, key: int, size: int) -> None:
        self._known.discard(key)
        self.live -= size


def _on_meta(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """`func(*args, **kwargs)`. torch works out most shapes in slow Python, so those of each call are remembered."""
    first = args[0][0] if func is torch.ops.aten.cat.default else args and args[0]
    if func.is_view or not (isinstance(first, Tensor) and first.is_meta) or func.namespace != "aten":
        return func(*args, **kwargs)
    key = func, _described((*args, *kwargs.items()))
    if (known := _results.get(key)) is not None:
        made = [None if one is None else args[0] if one == () else _blank(*one) for one in known[1]]
        return tuple(made) if known[0] else made[0]
    result = func(*args, **kwargs)
    several = isinstance(result, tuple)
    if func._schema.is_mutable:
        if result is args[0] and torch.Tag.inplace_view not in func.tags:
            _results.put(key, (False, [()]))
    elif all(t is None or _is_new(t, first) for t in (result if several else [result])):
        layouts = [t if t is None else (t.shape, t.stride(), t.dtype) for t in (result if several else [result])]
        _results.put(key, (several, layouts))
    return result


def _described(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype, value.is_meta
    return tuple(map(_described, value)) if isinstance(value, tuple | list) else (type(value), value)


def _is_new(result: Any, given: Tensor) -> bool:
    return isinstance(result, Tensor) and result.is_meta and result.untyped_storage() is not given.untyped_storage()


def _blank(shape: Any, strides: Any, dtype: torch.dtype) -> Tensor:
    return torch.empty_strided(shape, strides, dtype=dtype, device="meta")


def _convolution_workspace(
    real: torch.device, x: Tensor, weight: Tensor, y: Tensor, rest: Any, backward: bool
) -> float:
    if unfolds_convolutions(real):  # One sample at a time, and the side with the fewer pixels.
        pixels = math.prod((x if rest[4] else y).shape[2:])
        return x.nbytes + y.nbytes + weight.nbytes + pixels * math.prod(weight.shape[1:]) * x.itemsize
    if real.type != "cpu":  # An allowance, as cuDNN chooses its algorithm itself.
        return max(x.nbytes, y.nbytes * backward) + weight.nbytes
    blank_x, blank_weight = (torch.empty((), dtype=t.dtype, device="cpu").expand(t.shape) for t in (x, weight))
    if not convolution_takes_onednn(blank_x, blank_weight, rest[1:7]):
        # torch unfolds the side with the fewer pixels for a matrix product.
        pixels = min(t.numel() // t.shape[1] for t in (x, y)) if rest[4] else y.numel() // y.shape[1]
        return x.nbytes + y.nbytes + weight.nbytes + pixels * math.prod(weight.shape[1:]) * x.itemsize
    # oneDNN copies each operand into blocks of 16 channels, and sums the weights' gradient in each thread, in float32.
    maps = sum(4 * t.numel() // t.shape[1] * (-(-t.shape[1] // 16) * 16) for t in (x, y))
    groups = rest[6]
    blocks = groups * math.prod(-(-n // 16) * 16 for n in (len(weight) // groups, weight.shape[1]))
    weights = 4 * (blocks if weight.shape[1] > 1 else 16 * len(weight)) * math.prod(weight.shape[2:])
    threads = torch.get_num_threads()
    if backward and groups > 1:  # For some grouped kernels it unfolds the input instead.
        maps += 4 * x.numel() // x.shape[1] * (-(-x.shape[1] // 64) * 64) * math.prod(weight.shape[2:]) * threads
    return maps + weights * (1 + threads * backward) + threads * (_THREAD_SCRATCH + 2 * x.nbytes * rest[4])


def fuses_attention(real: torch.device, dtype: torch.dtype) -> bool:
    return real.type in ("cpu", "meta") or (real.type == "cuda" and dtype != torch.float64)


class FusedAttention(torch.autograd.Function):
    """Takes the memory of a fused kernel. On the meta device torch would build the matrix of scores."""

    @staticmethod
    def forward(ctx: Any, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        y = torch.empty_like(queries)
        ctx.save_for_backward(queries, keys, values, y, _attention_scratch(queries, keys)[1])
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, ...]:  # type: ignore[override]
        inputs = ctx.saved_tensors[:3]
        grads = tuple(map(torch.empty_like, inputs))
        _attention_scratch(*inputs[:2])
        return grads


def _attention_scratch(queries: Tensor, keys: Tensor) -> tuple[Tensor, Tensor]:
    """Sums in float32, with two blocks of scores for each of a CPU's threads; and what is saved for each query."""
    is_cpu = _device.get() == torch.device("cpu")
    blocks = 2 * torch.get_num_threads() * min(queries.shape[-2], 256) * min(keys.shape[-2], 512) * is_cpu
    wide = torch.promote_types(queries.dtype, torch.float32)
    return queries.new_empty(queries.numel() + 2 * keys.numel() + blocks, dtype=wide), queries.new_empty(
        queries.shape[:-1], dtype=wide
    )
