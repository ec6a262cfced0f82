"""Finds what other nodes have done to a VAE, which we would ignore. Each finding is in words, or is None."""

from typing import Any

from torch import Tensor, nn

from .._hosts.watch import patched_methods
from .._ops.ordinary import has_hooks

_PATCHES = ("patches", "object_patches", "weight_wrapper_patches", "hook_patches", "injections", "wrappers")
"""What other nodes add to a `ModelPatcher`."""
_CALLS = ("encode", "decode", "encode_tiled", "decode_tiled")
WITHOUT_EFFECT = (
    r"_(?!padding).*|.*comfy_.*|(weight|bias|model|lowvram|current)_.*|device|seed_key|decode_(noise_scale|timestep)"
)
"""The attributes in which ComfyUI notes where a layer's weights are, and LTX's settings, which every call reads."""
_STOCK_PACKAGES = ("comfy", "torch")


def of_calls(vae: Any) -> str | None:
    replaced = next((name for name in _CALLS if name in vars(vae)), None)
    return replaced and f"{replaced} of the VAE was replaced"


def of_patcher(vae: Any) -> str | None:
    kind = next((name for name in _PATCHES if getattr(vae.patcher, name, None)), None)
    return kind and f"its patcher has {kind.replace('_', ' ')}"


def of_module(path: str, module: nn.Module) -> str | None:
    if type(module).__module__.partition(".")[0] not in _STOCK_PACKAGES or hasattr(module, "_orig_mod"):
        return f"{path} is a {type(module).__name__}"
    forwards_module = getattr(type(module).forward, "__globals__", {}).get("__name__", "")
    if forwards_module.partition(".")[0] not in _STOCK_PACKAGES:
        return f"forward of the class {type(module).__name__} was replaced"
    if replaced := patched_methods(module):
        return f"{replaced[0]} of {path} was replaced"
    if has_hooks(module):
        return f"{path} has a hook"
    if getattr(module, "padding_mode", None) == "circular":
        return f"{path} pads in a circle"
    return None


def of_model(model: nn.Module) -> str | None:
    changes = (of_module(path, module) for path, module in model.named_modules(prefix="first_stage_model"))
    return next(filter(None, changes), None)


def quantisation(model: nn.Module) -> str | None:
    """ComfyUI has kernels for such weights, and we would have to widen them all in every call."""
    for name, weight in model.named_parameters():
        if type(weight) not in (nn.Parameter, Tensor) or (weight.ndim > 1 and not weight.is_floating_point()):
            return f"{name} is quantised"
    return None
