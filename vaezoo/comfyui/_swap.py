"""`swap`: a copy of ComfyUI's VAE object around our model, or the object itself if we would not give its values."""

import copy
import functools
import logging
from typing import Any

from torch import Tensor, nn

from .._errors import CheckpointError, UsageError
from .._ops.ordinary import has_own_hooks
from .._run.options import parse_bytes
from ._model import Served

_PATCHES = ("patches", "object_patches", "weight_wrapper_patches", "hook_patches", "injections", "wrappers")
"""What other nodes add to a `ModelPatcher`."""
_CALLS = ("encode", "decode", "encode_tiled", "decode_tiled", "forward", "_conv_forward")


def swap(comfy_vae: Any, max_memory: int | str | None = None) -> Any:
    """A new VAE object that encodes and decodes through vaezoo. It shares the weights, and changes nothing.

    If vaezoo lacks the model, or another node has patched it, this logs why and returns `comfy_vae` itself.

    Args:
        comfy_vae: What ComfyUI's VAE loader gives.
        max_memory: A ceiling on the working memory, as for `decode`. Calls also stay within what is free.
    """
    ceiling = None if max_memory is None else parse_bytes(max_memory)
    if not hasattr(comfy_vae, "first_stage_model"):
        return _passed_through(comfy_vae, f"it is a {type(comfy_vae).__name__}, and none of ComfyUI's own VAEs")
    if not isinstance(comfy_vae.first_stage_model, nn.Module):
        return _passed_through(comfy_vae, "it has no model")
    is_ours = isinstance(comfy_vae.first_stage_model, Served)
    original: Any = comfy_vae.first_stage_model.original if is_ours else comfy_vae
    if patch := _patch_of(comfy_vae):
        return _passed_through(comfy_vae, f"another node has patched it ({patch})")
    try:
        served = Served(original, ceiling)
    except (CheckpointError, UsageError) as error:
        return _passed_through(comfy_vae, f"its model {str(error).rstrip('.')}")
    import comfy.model_patcher

    vae, patcher = copy.copy(original), original.patcher
    vae.__class__, vae.first_stage_model = _without_tiles(original.__class__), served
    # ComfyUI's default patcher may page layers in as they are called, and we call none.
    vae.patcher = comfy.model_patcher.ModelPatcher(
        served, load_device=patcher.load_device, offload_device=patcher.offload_device
    )
    vae.disable_offload, vae.handles_tiling, vae.size = True, True, None
    vae.memory_used_encode = functools.partial(served.memory_used, "encode")
    vae.memory_used_decode = functools.partial(served.memory_used, "decode")
    return vae


def _passed_through(vae: Any, reason: str) -> Any:
    logging.getLogger("vaezoo").warning("vaezoo leaves this VAE to ComfyUI, because %s.", reason)
    return vae


def _patch_of(vae: Any) -> str | None:
    """In words, something that another node did to `vae`, and that our model would ignore."""
    if kind := next((name for name in _PATCHES if getattr(vae.patcher, name, None)), None):
        return f"its patcher has {kind.replace('_', ' ')}"
    for path, part in [("the VAE", vae), *vae.first_stage_model.named_modules(prefix="first_stage_model")]:
        if replaced := next((name for name in _CALLS if name in vars(part)), None):
            return f"{replaced} of {path} was replaced"
        if type(part).__module__.partition(".")[0] not in ("comfy", "torch", "vaezoo") or hasattr(part, "_orig_mod"):
            return f"{path} is a {type(part).__name__}"
        if isinstance(part, nn.Module) and has_own_hooks(part):
            return f"{path} has a hook"
        if getattr(part, "padding_mode", None) == "circular":
            return f"{path} pads in a circle"
    return None


@functools.cache
def _without_tiles(kind: type) -> type:
    def decode_tiled(self: Any, samples: Tensor, *_: Any, **__: Any) -> Tensor:
        return self.decode(samples)

    def encode_tiled(self: Any, pixel_samples: Tensor, *_: Any, **__: Any) -> Tensor:
        return self.encode(pixel_samples)

    return type(kind.__name__, (kind,), {"decode_tiled": decode_tiled, "encode_tiled": encode_tiled})
