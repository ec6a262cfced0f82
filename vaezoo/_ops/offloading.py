"""The hooks of accelerate and diffusers that only move or cast a module's weights.

They replace `forward`, yet change no value. So instead of calling such a module, we let its hooks fetch the weights
and then read those.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from .._kernels.devices import with_index

_OFFLOADING = {
    "AlignDevicesHook",
    "CpuOffload",
    "GroupOffloadingHook",
    "LazyPrefetchGroupOffloadingHook",
    "LayerExecutionTrackerHook",
}
_CASTING = {"LayerwiseCastingHook", "PeftInputAutocastDisableHook"}


def _hooks(module: nn.Module) -> list[Any]:
    """Those of both libraries, in the order in which they run before the module."""
    own = module.__dict__
    found = list(reversed(own["_diffusers_hook"].hooks.values())) if "_diffusers_hook" in own else []
    return found + (list(getattr(own["_hf_hook"], "hooks", [own["_hf_hook"]])) if "_hf_hook" in own else [])


def _is_among(hook: Any, names: set[str]) -> bool:
    return type(hook).__name__ in names and type(hook).__module__.startswith(("accelerate.", "diffusers."))


def forward_under_offloading(module: Any) -> Any:
    """The instance's `forward` without the wrappers of those hooks, if it has no other hooks of the two libraries."""
    forward = module.__dict__["forward"]
    if all(_is_among(hook, _OFFLOADING | _CASTING) for hook in _hooks(module)):
        for _ in range(2):  # Either library may have wrapped the other's.
            wrapper = getattr(getattr(forward, "func", None), "__module__", None)
            if wrapper == "accelerate.hooks":
                forward = module._old_forward
            elif wrapper == "diffusers.hooks.hooks":
                innermost = module._diffusers_hook._fn_refs[0]
                forward = innermost.original_forward or innermost.forward
    return forward


def is_offloaded(module: nn.Module) -> bool:
    return "forward" in module.__dict__ and any(_is_among(hook, _OFFLOADING) for hook in _hooks(module))


def is_group_offloaded(module: nn.Module) -> bool:
    return any(_is_among(hook, {"GroupOffloadingHook"}) for hook in _hooks(module))


@contextlib.contextmanager
def fetched(module: nn.Module) -> Iterator[None]:
    """Have the weights of `module` in place, as they are while it is called."""
    hooks = [hook for hook in _hooks(module) if _is_among(hook, _OFFLOADING)]
    for hook in hooks:
        hook.pre_forward(module)
    try:
        yield
    finally:
        for hook in reversed(hooks):
            hook.post_forward(module, None)


def execution_device(module: nn.Module) -> torch.device | None:
    """Where a hook moves the weights and the input of `module` to, if one does."""
    for hook in _hooks(module):
        device = getattr(getattr(hook, "group", None), "onload_device", getattr(hook, "execution_device", None))
        if device is not None:
            return with_index(torch.device(device))
    return None


def casting_dtype(module: nn.Module) -> torch.dtype | None:
    """The dtype that layerwise casting computes in. The weights are stored in another."""
    return next((hook.compute_dtype for hook in _hooks(module) if hasattr(hook, "compute_dtype")), None)
