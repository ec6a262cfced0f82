"""`swap`: a copy of ComfyUI's VAE object, with the same model and patcher, that decides in each call who computes."""

import copy
import functools
import logging
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .._chunking import Direction
from .._errors import CheckpointError, UsageError
from .._run.options import parse_bytes
from . import _changes
from ._served import HandBack, Served

_logger = logging.getLogger("vaezoo")
_FIGURES = ("memory_used_encode", "memory_used_decode")


def swap(comfy_vae: Any, max_memory: int | str | None = None) -> Any:
    """A new VAE object that encodes and decodes through vaezoo. It shares the model, and changes nothing.

    If vaezoo lacks the model, or another node has patched it, this logs why and returns `comfy_vae` itself. A call that
    vaezoo cannot do, after a later patch or for lack of memory, is left to ComfyUI in the same way.

    Args:
        comfy_vae: What ComfyUI's VAE loader gives.
        max_memory: A ceiling on the working memory, as for `decode`. Calls also stay within what is free.
    """
    ceiling = None if max_memory is None else parse_bytes(max_memory)
    plain = comfy_vae._plain() if isinstance(comfy_vae, _ThroughVaezoo) else comfy_vae
    try:
        if not hasattr(plain, "first_stage_model"):
            raise HandBack(f"it is a {type(plain).__name__}, and none of ComfyUI's own VAEs")
        if replaced := _changes.of_calls(plain):
            raise HandBack(f"another node has patched it ({replaced})")
        served = _served_for(plain, ceiling)
    except HandBack as reason:
        _logger.warning("vaezoo leaves this VAE to ComfyUI, because %s.", str(reason))
        return comfy_vae
    vae = copy.copy(plain)
    comfyui_class: type = type(plain)
    vae.__class__ = _subclass_of(comfyui_class)
    vae._vaezoo_served = served
    vae._comfyui_figures = {name: getattr(plain, name) for name in _FIGURES}
    for name in _FIGURES:
        vars(vae).pop(name, None)
    return vae


def _served_for(vae: Any, ceiling: int | None) -> Served:
    model = vae.first_stage_model
    if not isinstance(model, nn.Module):
        raise HandBack("it has no model")
    if patch := _changes.of_patcher(vae) or _changes.of_model(model):
        raise HandBack(f"another node has patched it ({patch})")
    if quantisation := _changes.quantisation(model):
        raise HandBack(quantisation)
    try:
        return Served(vae, ceiling)
    except (CheckpointError, UsageError) as error:
        raise HandBack(f"its model {str(error).rstrip('.')}") from None


@functools.cache
def _subclass_of(kind: type) -> type:
    return type(kind.__name__, (_ThroughVaezoo, kind), {"_comfyui_class": kind})


class _ThroughVaezoo:
    """The calls of ComfyUI's VAE object. Whoever computes, ComfyUI's own methods load the model and convert pixels."""

    _comfyui_class: Any
    _comfyui_figures: dict[str, Any]
    _vaezoo_served: Served
    first_stage_model: Any

    def encode(self, pixel_samples: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return self._call("encode", "encode", pixel_samples, args, kwargs)

    def decode(self, samples_in: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return self._call("decode", "decode", samples_in, args, kwargs)

    def encode_tiled(self, pixel_samples: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return self._call("encode", "encode_tiled", pixel_samples, args, kwargs)

    def decode_tiled(self, samples: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return self._call("decode", "decode_tiled", samples, args, kwargs)

    def memory_used_encode(self, shape: Sequence[int], dtype: torch.dtype) -> float:
        return self._memory_used("encode", shape, dtype)

    def memory_used_decode(self, shape: Sequence[int], dtype: torch.dtype) -> float:
        return self._memory_used("decode", shape, dtype)

    def _call(self, direction: Direction, method: str, x: Tensor, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        try:
            if method == direction and any((*args, *kwargs.values())):
                raise HandBack("it was given options for ComfyUI's model")
            if torch.is_grad_enabled() and x.requires_grad:
                raise HandBack("it needs gradients")
            return getattr(self._comfyui_class, direction)(self._around(self._served()), x)
        except HandBack as reason:
            _logger.warning("vaezoo leaves this call to ComfyUI, because %s.", str(reason))
        return getattr(self._comfyui_class, method)(self._plain(), x, *args, **kwargs)

    def _memory_used(self, direction: Direction, shape: Sequence[int], dtype: torch.dtype) -> float:
        try:
            return self._served().memory_used(direction, shape)
        except HandBack:
            return self._comfyui_figures[f"memory_used_{direction}"](shape, dtype)

    def _served(self) -> Served:
        """Raises `HandBack` unless the model is as it was loaded. A later node may have loaded it again."""
        if self.first_stage_model is not self._vaezoo_served.stock:
            self._vaezoo_served = _served_for(self._plain(), self._vaezoo_served.ceiling)
        served = copy.copy(self._vaezoo_served)
        served.vae = self
        if change := _changes.of_patcher(self) or _changes.of_module("first_stage_model", served.stock):
            raise HandBack(f"another node has patched it ({change})")
        if change := served.watch.change():
            raise HandBack(f"another node has changed it ({change})")
        return served

    def _plain(self) -> Any:
        """This VAE as it would be without our node."""
        vae = object.__new__(self._comfyui_class)
        own = {name: value for name, value in vars(self).items() if name not in ("_vaezoo_served", "_comfyui_figures")}
        vars(vae).update(self._comfyui_figures | own)
        return vae

    def _around(self, served: Served) -> Any:
        """A VAE for one call, whose patcher loads ComfyUI's model, and whose inner calls reach ours."""
        vae = self._plain()
        vae.first_stage_model = served
        vae.memory_used_encode = lambda shape, dtype: served.memory_used("encode", shape)
        vae.memory_used_decode = lambda shape, dtype: served.memory_used("decode", shape)
        return vae
