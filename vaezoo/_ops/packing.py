"""Keeps convolutions' prepared weights between calls, for `vae.prepack()`."""

import weakref
from collections.abc import Callable, Hashable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._kernels.tensors import is_eager


class _Packed(NamedTuple):
    version: int
    sample: Any
    prepared: Any


_layers = weakref.WeakKeyDictionary[nn.Module, weakref.WeakKeyDictionary[Any, dict[Hashable, _Packed]]]()
"""By layer, and then by the weight's storage: casting, moving or replacing the weight frees what was packed from it."""


def set_packing(layers: Iterable[nn.Module], enabled: bool) -> None:
    """Either way, drop what the layers have packed."""
    for layer in layers:
        _layers.pop(layer, None)
        if enabled:
            _layers[layer] = weakref.WeakKeyDictionary()


def packs(layer: nn.Module) -> bool:
    """True if `prepared` will keep the weights of `layer`. An inference tensor has no record of its edits."""
    if torch.compiler.is_compiling() or layer not in _layers:
        return False
    weight = layer._parameters.get("weight")
    return weight is not None and is_eager(weight) and not weight.is_inference()


def prepared(layer: nn.Module, weight: Tensor, form: Hashable, prepare: Callable[[], Any]) -> Any:
    """`prepare()`, or what it gave before if `weight` has not changed since."""
    forms = _layers.get(layer, {}).setdefault(weight.untyped_storage(), {})  # type: ignore[call-overload]
    key, sample = (form, weight.storage_offset(), weight.stride()), _sample(weight)
    old = forms.get(key)
    if old and old.version == weight._version and (sample is None or torch.equal(sample, old.sample)):
        return old.prepared
    if old:
        forms.clear()
    with torch.inference_mode(False), torch.no_grad():
        result = prepare()
    # A view of the weight would keep its own entry alive for ever, and costs nothing to make again.
    if not (
        isinstance(result, Tensor) and not result.is_mkldnn and result.untyped_storage() is weight.untyped_storage()
    ):
        forms[key] = _Packed(weight._version, sample, result)
    return result


def _sample(weight: Tensor) -> Tensor | None:
    """A few values, which show most edits made through `.data`. Comparing them on a GPU would wait for the device."""
    return weight[:: max(1, len(weight) // 8), 0].float().clone() if weight.is_cpu else None
