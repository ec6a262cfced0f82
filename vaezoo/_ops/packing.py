"""Keeps convolutions' prepared weights between the chunks of a call, and with `vae.prepack()` between calls."""

import contextlib
import weakref
from collections.abc import Callable, Hashable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._kernels.replay import as_one_call
from .._kernels.tensors import is_eager
from .._kernels.torch_private import version_of
from . import scope


class _Packed(NamedTuple):
    version: int
    sample: Any
    prepared: Any


layers = weakref.WeakSet[nn.Module]()
"""Those that pack."""
_packed = weakref.WeakKeyDictionary[Any, dict[Hashable, _Packed]]()
"""By a weight's storage: casting, moving or replacing the weight frees what was packed from it."""


def set_packing(chosen: Iterable[nn.Module], enabled: bool) -> None:
    """Either way, drop what the layers have packed."""
    for layer in chosen:
        (layers.add if enabled else layers.discard)(layer)
        if (weight := layer._parameters.get("weight")) is not None and is_eager(weight):
            _packed.pop(weight.untyped_storage(), None)


def packs(layer: nn.Module) -> bool:
    """True if `prepared` will keep the weights of `layer`."""
    if torch.compiler.is_compiling() or layer not in layers:
        return False
    weight = layer._parameters.get("weight")
    if weight is None or not is_eager(weight):
        return False
    if weight.is_inference():
        _start_counting_edits(weight)
    return not weight.is_inference()


def _start_counting_edits(weight: Tensor) -> None:
    """An inference tensor keeps no count of its edits. This makes the same object an ordinary tensor, on its memory."""
    with torch.inference_mode(False), torch.no_grad():
        ordinary = torch.empty(0, dtype=weight.dtype, device=weight.device)
        ordinary.set_(weight.untyped_storage(), weight.storage_offset(), weight.shape, weight.stride())
        if isinstance(weight, nn.Parameter):
            ordinary = nn.Parameter(ordinary, weight.requires_grad)
        vars(ordinary).update(vars(weight))
        with contextlib.suppress(RuntimeError):  # torch refuses while something else refers to the weight.
            torch.utils.swap_tensors(weight, ordinary)


@as_one_call
def prepared_in_call(weight: Tensor, form: Hashable, prepare: Callable[[Tensor], Any]) -> Any:
    """`prepare(weight)`, or what that gave for an earlier chunk of the running call."""
    kept: Any = scope.current().prepared
    if (key := (weight.untyped_storage(), weight.storage_offset(), form)) not in kept:
        kept[key] = prepare(weight)
    return kept[key]


@as_one_call
def prepared(weight: Tensor, form: Hashable, prepare: Callable[[Tensor], Any]) -> Any:
    """`prepare(weight)`, or what it gave before if `weight` has not changed since."""
    forms = _packed.setdefault(weight.untyped_storage(), {})
    key, sample = (form, weight.storage_offset(), weight.stride()), _sample(weight)
    old = forms.get(key)
    if old and old.version == version_of(weight) and (sample is None or torch.equal(sample, old.sample)):
        return old.prepared
    if old:
        forms.clear()
    with torch.inference_mode(False), torch.no_grad():
        result = prepare(weight)
    # A view of the weight would keep its own entry alive for ever, and costs nothing to make again.
    if not (
        isinstance(result, Tensor) and not result.is_mkldnn and result.untyped_storage() is weight.untyped_storage()
    ):
        forms[key] = _Packed(version_of(weight), sample, result)
    return result


def _sample(weight: Tensor) -> Tensor | None:
    """A few values, which show most edits made through `.data`. Comparing them on a GPU would wait for the device."""
    return weight[:: max(1, len(weight) // 8), 0].float().clone() if weight.is_cpu else None
