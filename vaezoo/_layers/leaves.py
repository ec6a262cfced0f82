"""When a fast route may read a layer's weights instead of calling it."""

from typing import Any

import torch
from torch import Tensor, nn

_CONVOLUTIONS = (nn.Conv2d, nn.Conv3d)


def is_hooked(module: nn.Module) -> bool:
    """Whether calling `module` does more than its class's `forward`."""
    return has_hooks(module) or "forward" in module.__dict__  # accelerate and diffusers replace the method.


def has_hooks(module: nn.Module) -> bool:
    return bool(
        module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks
    )


def is_plain(layer: nn.Module, *kinds: type) -> bool:
    """Whether `layer` is exactly one of `kinds`, with ordinary weights: not wrapped, subclassed or hooked."""
    if type(layer) not in kinds or is_hooked(layer) or getattr(layer, "padding_mode", "zeros") != "zeros":
        return False
    return torch.compiler.is_compiling() or all(type(p) in (nn.Parameter, Tensor) for p in layer.parameters())


def is_plain_conv(layer: nn.Module) -> bool:
    return is_plain(layer, *_CONVOLUTIONS)


def base_of(layer: nn.Module) -> Any:
    """The convolution or linear layer inside a wrapper such as PEFT's, or `layer` itself."""
    for module in layer.modules():
        if isinstance(module, (*_CONVOLUTIONS, nn.Linear)):
            return module
    return layer


def input_dtype(layer: nn.Module, given: torch.dtype, device: torch.device) -> torch.dtype:
    """The dtype in which to hand `layer` an input that has the dtype `given`."""
    base = base_of(layer)
    stored = base.weight.dtype
    # Layerwise casting stores one dtype and computes in another, which only its hook knows.
    registry = base.__dict__.get("_diffusers_hook")
    if registry is not None and "layerwise_casting" in registry.hooks:
        return registry.hooks["layerwise_casting"].compute_dtype
    if stored.itemsize == 1 or not stored.is_floating_point or autocasts(device):
        return given
    return stored


def autocasts(device: torch.device) -> bool:
    return device.type != "meta" and torch.is_autocast_enabled(device.type)


def is_eager(x: Tensor) -> bool:
    """Whether operations on `x` simply run, with no compiler, tracer or function transform looking on."""
    if torch.compiler.is_compiling() or torch.jit.is_tracing():
        return False
    return type(x) in (Tensor, nn.Parameter) and not torch._C._are_functorch_transforms_active()


def may_overwrite(x: Tensor) -> bool:
    """Whether a fresh result `x` may be changed in place."""
    return is_eager(x) and not torch.is_grad_enabled()
