"""Reads the state of a model's layers in every call, and finds out once for each state how they can run."""

import weakref
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, NamedTuple, TypeVar

from torch import Tensor, nn

from .._kernels.replay import Tapes
from .._ops import Block, Cell, PixelNorm, RMSNorm, packing
from .._ops.activations import is_dropping
from .._ops.conv import has_known_geometry
from .._ops.offloading import casting_dtype, is_offloaded
from .._ops.ordinary import HOOKED, adapters_of, base_of, global_hooks, is_lora, why_called
from .._ops.sequences import doubles_sides, repeats_pixels

T = TypeVar("T")
MOST_STATES, MOST_ANSWERS = 4, 256
"""What is kept for each half of a model, and for each of its states."""
_PLAIN_VALUES = frozenset({bool, int, float, str, Cell})
_BASE_ATTRIBUTES = len(vars(nn.Module()))
"""Every module begins with these: its mode, and the dicts of its hooks, weights and children."""
_KEEP_THEIR_SHAPE = (nn.GroupNorm, nn.BatchNorm2d, nn.LayerNorm, nn.Identity, PixelNorm, RMSNorm)
_FUSED = (*_KEEP_THEIR_SHAPE, nn.Linear, nn.Dropout, nn.SiLU, nn.ReLU, nn.LeakyReLU, nn.GELU, nn.Mish)


@dataclass(frozen=True, eq=False)
class Survey:
    """What follows from one state of the layers. It holds no module and no tensor."""

    slow_layers: dict[str, str]
    """By path, why each module is called as it is."""
    opaque: str | None
    """The path of one whose result cannot be foreseen, so that no graph can be recorded through it."""
    mixes_samples: bool
    """True if a sample's result depends on the others in its batch, or may."""
    only_hooks_mix_samples: bool
    """True if the samples are independent, provided that each hook only watches."""
    random_layer: str | None
    is_plain: bool
    """True if nothing but our own kernels runs, on weights that stay where they are."""
    tapes: Tapes = field(default_factory=Tapes)
    _answers: dict[Hashable, Any] = field(default_factory=dict)

    def remembered(self, question: Hashable, answer: Callable[[], T]) -> T:
        if (found := self._answers.get(question)) is None:
            if len(self._answers) >= MOST_ANSWERS:
                self._answers.clear()
            found = self._answers[question] = answer()
        return found


class Layers(NamedTuple):
    roots: Mapping[str, nn.Module]
    """What a pass runs, by path."""
    tensors: list[Tensor]
    """All their parameters and buffers."""
    state: Hashable
    """Changes with anything about them that changes the work of a pass, apart from the weights' values."""
    survey: Survey

    def modules(self) -> Iterator[tuple[str, nn.Module]]:
        return (pair for name, root in self.roots.items() for pair in root.named_modules(prefix=name))


_surveys = weakref.WeakKeyDictionary[nn.Module, dict[Hashable, Survey]]()


def layers_of(roots: Mapping[str, nn.Module]) -> Layers:
    """This runs in every call, so it reads the modules' dicts directly."""
    modules, numbers, tensors, states = list(roots.values()), dict[nn.Module, int](), list[Any](), list[Any]()
    for module in modules:
        if module is None or module in numbers:
            states += [module and numbers[module]]
            continue
        own, numbers[module] = module.__dict__, len(states)
        states += [own["training"]]
        states += [item for item in islice(own.items(), _BASE_ATTRIBUTES, None) if type(item[1]) in _PLAIN_VALUES]
        if children := own["_modules"]:
            states += children
            modules += children.values()
        for named in (own["_parameters"], own["_buffers"]):
            if named:
                states += named
                tensors += [tensor for tensor in named.values() if tensor is not None]
        if "dilation" in own:
            states += [repr(own["padding"]), repr(own["stride"]), repr(own["dilation"]), module in packing.layers]
        hooks = (
            own["_forward_hooks"] or own["_forward_pre_hooks"] or own["_backward_hooks"] or own["_backward_pre_hooks"]
        )
        if hooks or "forward" in own or "_conv_forward" in own or "_compiled_call_impl" in own or "scaling" in own:
            states += [_changes_of(module)]
        states += [type(module).__name__]
    kinds = {type(module): None for module in numbers}
    states += [(id(kind), id(kind.forward), id(getattr(kind, "_conv_forward", None))) for kind in kinds]
    states += [(type(t), t.shape, t.stride(), t.dtype, t.device, t.requires_grad) for t in tensors]
    state, known = (*states, global_hooks()), _surveys.setdefault(modules[0], {})
    if (survey := known.get(state)) is None:
        if len(known) >= MOST_STATES:
            known.clear()
        survey = known[state] = _survey(roots)
    return Layers(roots, tensors, state, survey)


def _changes_of(module: nn.Module) -> Hashable:
    adapters = adapters_of(module)
    scales = adapters and tuple((id(adapter.down), adapter.scale) for adapter in adapters)
    hooks = (*module._forward_hooks, *module._forward_pre_hooks)
    return why_called(module), hooks, is_offloaded(module), casting_dtype(module), adapters is None, scales or None


def _survey(roots: Mapping[str, nn.Module]) -> Survey:
    modules = {path: m for name, root in roots.items() for path, m in root.named_modules(prefix=name)}
    findings = [finding for name, root in roots.items() for finding in _findings(name, root)]
    batch_norms = (m for m in modules.values() if isinstance(m, nn.modules.batchnorm._BatchNorm))
    takes_batch_statistics = any(m.training or m.running_mean is None for m in batch_norms)
    mixes_samples = bool(findings) or takes_batch_statistics
    # A wrapped layer drops its packed weights in every call, since PEFT merges into it through `.data`.
    is_special = any(is_offloaded(m) or (is_lora(m) and base_of(m) in packing.layers) for m in modules.values())
    return Survey(
        slow_layers={path: why for path, why, _ in findings},
        opaque=next((path for path, _, foreseeable in findings if not foreseeable), None),
        mixes_samples=mixes_samples,
        only_hooks_mix_samples=not takes_batch_statistics and all(why == HOOKED for _, why, _ in findings),
        random_layer=next((path for path, module in modules.items() if is_dropping(module)), None),
        is_plain=not (mixes_samples or is_special or global_hooks()),
    )


def _findings(path: str, module: nn.Module) -> Iterator[tuple[str, str, bool]]:
    """For each module that is called as it is: its path, why, and whether the shape of its result is known."""
    if isinstance(module, Block | nn.ModuleList | nn.ModuleDict):
        if isinstance(module, Block) and (why := why_called(module)):
            yield path, why, False
        for name, child in module._modules.items():
            yield from _findings(f"{path}.{name}", child) if child is not None else ()
        return
    base = base_of(module)
    convolves = isinstance(base, nn.Conv2d | nn.Conv3d)
    by_pixel = type(base).__module__ in ("torch.nn.modules.activation", "torch.nn.modules.dropout")
    foreseeable = has_known_geometry(base) if convolves else by_pixel or doubles_sides(base) or isinstance(base, _FUSED)
    if is_lora(module) and adapters_of(module) is None:
        yield path, "its adapter has a hook, dropout or a variant such as DoRA", foreseeable
    elif why := why_called(base if is_lora(module) else module):
        yield path, why, foreseeable
    elif not (has_known_geometry(base) or repeats_pixels(base) or isinstance(base, _FUSED)):
        yield path, f"there is no kernel for this {type(base).__name__}", foreseeable
