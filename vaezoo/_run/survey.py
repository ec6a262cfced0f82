"""The one rule for other people's code.

Replaying a call, recomputing it, and cutting its batch or its clip all assume that we know the whole function. So one
survey says of each module that it is ours, of a known kind such as a LoRA or an offloader, or unknown. Every shortcut
asks the survey. With unknown code:

- A call with no option takes the plain way: autograd records it, nothing is replayed, and the code sees the same
  tensors however much memory is free.
- If an option rules the plain way out, the result is right, or the call raises and names the module.
  `_ops/witness.py` and `_ops/calling.py` see to that.
"""

from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import NamedTuple, TypeVar, cast

from torch import Tensor, nn

from .._kernels.replay import Tapes
from .._kernels.torch_private import BatchNorm
from .._lru import LRU
from .._ops import Block, PixelNorm, RMSNorm, packing
from .._ops.activations import is_dropping
from .._ops.conv import has_known_geometry
from .._ops.offloading import is_offloaded
from .._ops.ordinary import (
    COMPILED,
    HOOKED,
    SUBCLASSED_WEIGHTS,
    adapters_of,
    base_of,
    fallback_reason,
    global_hooks,
    is_changed_lora,
    is_lora,
    weight_names,
)
from .._ops.sequences import doubles_sides, repeats_pixels

T = TypeVar("T")
MOST_ANSWERS = 2048
"""The plans and counts that are kept for one survey. One size of input takes from one to a few dozen."""
_NORMS = (nn.GroupNorm, nn.BatchNorm2d, nn.LayerNorm, nn.RMSNorm, PixelNorm, RMSNorm)
_ACTIVATIONS = (nn.SiLU, nn.ReLU, nn.LeakyReLU, nn.GELU, nn.Mish)
_HAVE_KERNELS = (*_NORMS, *_ACTIVATIONS, nn.Identity, nn.Linear, nn.Dropout)
_BY_PIXEL_PACKAGES = ("torch.nn.modules.activation", "torch.nn.modules.dropout")


class Finding(NamedTuple):
    """A module that is called as it is, instead of through our kernels."""

    path: str
    reason: str
    is_unknown: bool
    """False for a known kind, whose result depends only on its input, its weights and torch's random numbers."""
    has_known_shape: bool
    """False if the shape of its result cannot be foreseen, so that no graph of bands can be recorded through it."""


class Survey:
    """What follows from one state of a model's modules. It holds no module and no tensor."""

    def __init__(self, roots: Mapping[str, nn.Module], module_states: Mapping[str, Hashable]) -> None:
        modules = dict(named_modules(roots))
        findings = [finding for path, root in roots.items() for finding in _findings(path, root)]
        self.module_states = module_states
        """By path, what the survey was made for."""
        self.slow_layers = {finding.path: finding.reason for finding in findings}
        """By path, why each module is called as it is."""
        self.unknown_layers = [finding.path for finding in findings if finding.is_unknown]
        self.opaque = next((finding.path for finding in findings if not finding.has_known_shape), None)
        """The path of a module that must be called on whole tensors."""
        self.random_layer = _first_path(modules, is_dropping)
        self.has_offloading = _first_path(modules, is_offloaded) is not None
        self._takes_batch_statistics = _first_path(modules, _takes_batch_statistics) is not None
        self._has_packed_lora = _first_path(modules, _is_packed_lora) is not None
        self._has_borrowed_weights = _first_path(modules, _has_borrowed_weights) is not None
        self._has_global_hooks = bool(global_hooks())
        self.tapes = Tapes()
        self._answers = LRU[object](MOST_ANSWERS)

    @property
    def may_replay(self) -> bool:
        """True if nothing but our own kernels runs, on weights that stay where they are."""
        if self.slow_layers or self._has_global_hooks or self._takes_batch_statistics:
            return False
        return not (self.has_offloading or self._has_packed_lora)

    @property
    def may_recompute(self) -> bool:
        """True if a call with no option may run a part of itself again in its backward pass, to save memory."""
        return not (self.unknown_layers or self.opaque or self._has_borrowed_weights)

    @property
    def may_split_batch(self) -> bool:
        """True if no sample's result can depend on the others in its batch."""
        return not (self.slow_layers or self._takes_batch_statistics)

    @property
    def may_choose_chunks(self) -> bool:
        """True if no result can depend on where a clip is cut, or on how many tiles are one batch."""
        return not self.unknown_layers

    @property
    def may_cut_if_hooks_only_watch(self) -> bool:
        """True if only hooks stand against cutting the batch and the clip freely."""
        return not self._takes_batch_statistics and set(self.slow_layers.values()) == {HOOKED}

    def cached(self, key: Hashable, compute: Callable[[], T]) -> T:
        return cast(T, self._answers.cached(key, compute))


def named_modules(roots: Mapping[str, nn.Module]) -> Iterator[tuple[str, nn.Module]]:
    for path, root in roots.items():
        yield from root.named_modules(prefix=path)


def assigned_weights(module: nn.Module) -> dict[str, Tensor]:
    """The weights that are plain attributes, as after `del layer.weight; layer.weight = w + delta`.

    A pre-hook, such as that of `torch.nn.utils.prune`, assigns them anew in each call. Those are left to the hook.
    """
    own = module.__dict__
    if own["_forward_pre_hooks"]:
        return {}
    return {name: own[name] for name in weight_names(type(module)) if isinstance(own.get(name), Tensor)}


def _first_path(modules: Mapping[str, nn.Module], holds: Callable[[nn.Module], bool]) -> str | None:
    return next((path for path, module in modules.items() if holds(module)), None)


def _takes_batch_statistics(module: nn.Module) -> bool:
    return isinstance(module, BatchNorm) and (module.training or module.running_mean is None)


def _is_packed_lora(module: nn.Module) -> bool:
    """Such a layer drops its packed weights in every call, since PEFT merges into it through `.data`."""
    return is_lora(module) and base_of(module) in packing.layers


def _has_borrowed_weights(module: nn.Module) -> bool:
    """True if a weight may be gone by the backward pass, as after `functional_call`, or has a gradient hook."""
    weights = [weight for weight in module._parameters.values() if weight is not None]
    is_borrowed = any(not isinstance(weight, nn.Parameter) or weight._backward_hooks for weight in weights)
    return is_borrowed or bool(assigned_weights(module))


def _findings(path: str, module: nn.Module) -> Iterator[Finding]:
    if not isinstance(module, Block | nn.ModuleList | nn.ModuleDict):
        if reason := _layers_fallback_reason(module):
            yield Finding(path, reason, not _is_known_kind(module), _has_known_shape(base_of(module)))
        return
    if isinstance(module, Block) and (reason := fallback_reason(module)):
        yield Finding(path, reason, not _is_known_kind(module), has_known_shape=False)
    for name, child in module._modules.items():
        if child is not None and name != "parametrizations":
            yield from _findings(f"{path}.{name}", child)


def _layers_fallback_reason(layer: nn.Module) -> str | None:
    base = base_of(layer)
    if is_lora(layer) and adapters_of(layer) is None:
        return "its adapter has a hook, dropout or a variant such as DoRA"
    if reason := fallback_reason(base if is_lora(layer) else layer):
        return reason
    if has_known_geometry(base) or repeats_pixels(base) or isinstance(base, _HAVE_KERNELS):
        return None
    return f"there is no kernel for this {type(base).__name__}"


def _is_known_kind(module: nn.Module) -> bool:
    """True for PEFT's own LoRA, for our code after compiling, and for our code under FSDP."""
    if is_lora(module):
        return all(map(_is_stock_part_of_lora, module.modules()))
    reason = fallback_reason(module)
    if reason == HOOKED:
        return not global_hooks() and all(map(_is_from_fsdp, _hooks_of(module)))
    if reason == SUBCLASSED_WEIGHTS:
        return all(hasattr(weight, "device_mesh") for weight in module.parameters(recurse=False))
    return reason == COMPILED


def _is_stock_part_of_lora(part: nn.Module) -> bool:
    if type(part).__module__.startswith("peft."):
        return not is_changed_lora(part)
    return isinstance(part, nn.ModuleDict | nn.ParameterDict) or fallback_reason(part) is None


def _hooks_of(module: nn.Module) -> Iterator[Callable[..., object]]:
    for hooks in (module._forward_hooks, module._forward_pre_hooks, module._backward_hooks, module._backward_pre_hooks):
        yield from hooks.values()


def _is_from_fsdp(hook: Callable[..., object]) -> bool:
    return getattr(hook, "__module__", "").startswith("torch.distributed.fsdp.")


def _has_known_shape(layer: nn.Module) -> bool:
    if isinstance(layer, nn.Conv2d | nn.Conv3d):
        return has_known_geometry(layer)
    return type(layer).__module__ in _BY_PIXEL_PACKAGES or doubles_sides(layer) or isinstance(layer, _HAVE_KERNELS)
