"""Reads the state of a model's modules in every call, so that each state is surveyed only once.

This runs before every pass, so it reads the modules' dicts directly.
"""

import weakref
from collections.abc import Hashable, Iterator, Mapping
from itertools import islice
from typing import NamedTuple

from torch import Tensor, nn

from .._lru import LRU
from .._ops import Cell, packing
from .._ops.offloading import casting_dtype, is_offloaded
from .._ops.ordinary import adapters_of, fallback_reason, global_hooks
from .survey import Survey, assigned_weights, named_modules

MOST_STATES = 4
"""The surveys that are kept for each half of a model."""
_SETTING_TYPES = frozenset({bool, int, float, str, Cell})
BASE_ATTRIBUTES = len(vars(nn.Module()))
"""Every module begins with this many attributes: its mode, and the dicts of its hooks, weights and children."""
_SIGNS_OF_CHANGE = frozenset({"forward", "_conv_forward", "_compiled_call_impl", "scaling"})
"""The attributes of a module that was patched or compiled, and of PEFT's LoRA."""
_surveys = weakref.WeakKeyDictionary[nn.Module, LRU[Survey]]()


class ModuleSnapshot(NamedTuple):
    """The modules that a pass runs, as they are at one moment."""

    roots: Mapping[str, nn.Module]
    """By path: the encoder or the decoder, and its quant convolution."""
    tensors: list[Tensor]
    """All their weights and buffers."""
    survey: Survey

    def modules(self) -> Iterator[tuple[str, nn.Module]]:
        return named_modules(self.roots)


def snapshot_of(roots: Mapping[str, nn.Module]) -> ModuleSnapshot:
    modules = _with_descendants(list(roots.values()))
    distinct = dict.fromkeys(modules)
    tensors: list[Tensor] = []
    state: list[Hashable] = [global_hooks()]
    for module in distinct:
        _read_module(module, state, tensors)
    state += map(_class_state, dict.fromkeys(map(type, distinct)))
    state += _tensor_states(tensors)
    if len(distinct) < len(modules):  # A module that is used in two places might be another one next time.
        state += map(modules.index, modules)
    surveys = _surveys.get(modules[0])
    if surveys is None:
        surveys = _surveys[modules[0]] = LRU(MOST_STATES)
    survey = surveys.cached(tuple(state), lambda: Survey(roots, _states_by_path(roots)))
    return ModuleSnapshot(roots, tensors, survey)


def _with_descendants(modules: list[nn.Module]) -> list[nn.Module]:
    for module in modules:
        if children := module.__dict__["_modules"]:
            modules += [child for child in children.values() if child is not None]
    return modules


def _read_module(module: nn.Module, state: list[Hashable], tensors: list[Tensor]) -> None:
    """Adds to `state` whatever about the module itself changes the work of a pass, and its weights to `tensors`."""
    own = module.__dict__
    state += (type(module).__name__, own["training"], *own["_modules"])
    weights = {**own["_parameters"], **own["_buffers"]} if own["_buffers"] else own["_parameters"]
    for attribute in islice(own.items(), BASE_ATTRIBUTES, None):
        kind = type(attribute[1])
        if kind in _SETTING_TYPES:
            state += attribute
        elif kind is not tuple and issubclass(kind, Tensor):
            weights = {**weights, **assigned_weights(module)}
    if weights:
        state += weights
        tensors += [weight for weight in weights.values() if weight is not None]
    if "dilation" in own:
        state += (repr((own["padding"], own["stride"], own["dilation"])), module in packing.layers)
    has_hooks = own["_forward_hooks"] or own["_forward_pre_hooks"] or own["_backward_hooks"]
    if has_hooks or own["_backward_pre_hooks"] or not _SIGNS_OF_CHANGE.isdisjoint(own):
        state += (_changes_of(module),)


def _changes_of(module: nn.Module) -> Hashable:
    """The state of a module's hooks, patches, offloading and adapters."""
    adapters = adapters_of(module)
    scales = None if adapters is None else tuple([(id(adapter.down), adapter.scale) for adapter in adapters])
    hooks = (*module._forward_hooks, *module._forward_pre_hooks, *module._backward_hooks, *module._backward_pre_hooks)
    return fallback_reason(module), hooks, is_offloaded(module), casting_dtype(module), scales


def _class_state(kind: type[nn.Module]) -> Hashable:
    return id(kind), id(kind.forward), id(getattr(kind, "_conv_forward", None))


def _tensor_states(tensors: list[Tensor]) -> list[Hashable]:
    return [(type(t), t.shape, t.stride(), t.dtype, t.device, t.requires_grad, not t._backward_hooks) for t in tensors]


def _states_by_path(roots: Mapping[str, nn.Module]) -> dict[str, Hashable]:
    """The same state for each module by itself, so that an error can say which one has changed."""
    states: dict[str, Hashable] = {}
    for path, module in named_modules(roots):
        state: list[Hashable] = [global_hooks(), _class_state(type(module))]
        tensors: list[Tensor] = []
        _read_module(module, state, tensors)
        states[path] = (*state, *_tensor_states(tensors))
    return states
