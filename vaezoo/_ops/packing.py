"""Keeps convolutions' prepared weights between the chunks of a call, and with `vae.prepack()` between calls."""

import weakref
from collections.abc import Callable, Hashable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._kernels.replay import as_one_call
from .._kernels.tensors import is_eager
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
    if weight.is_inference():  # Such a tensor has no record of its edits. An ordinary one on the same memory has.
        with torch.inference_mode(False), torch.no_grad():
            alias = torch.empty(0, dtype=weight.dtype, device=weight.device)
            alias.set_(weight.untyped_storage(), weight.storage_offset(), weight.shape, weight.stride())
            layer._parameters["weight"] = nn.Parameter(alias, weight.requires_grad)
    return True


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
    if old and old.version == weight._version and (sample is None or torch.equal(sample, old.sample)):
        return old.prepared
    if old:
        forms.clear()
    with torch.inference_mode(False), torch.no_grad():
        result = prepare(weight)
    # A view of the weight would keep its own entry alive for ever, and costs nothing to make again.
    if not (
        isinstance(result, Tensor) and not result.is_mkldnn and result.untyped_storage() is weight.untyped_storage()
    ):
        forms[key] = _Packed(weight._version, sample, result)
    return result


def _sample(weight: Tensor) -> Tensor | None:
    """A few values, which show most edits made through `.data`. Comparing them on a GPU would wait for the device."""
    return weight[:: max(1, len(weight) // 8), 0].float().clone() if weight.is_cpu else None
