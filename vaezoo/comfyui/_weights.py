"""Fetches the weights of ComfyUI's model as its own layers do. They may rest on the CPU, or in the file's dtype."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn


class Place(NamedTuple):
    """Where ComfyUI's model keeps one tensor."""

    name: str
    layer: nn.Module
    attribute: str

    @property
    def tensor(self) -> Tensor:
        return getattr(self.layer, self.attribute)


def places_in(model: nn.Module) -> Iterator[Place]:
    for path, layer in model.named_modules(remove_duplicate=False):
        for attribute, tensor in (layer._parameters | layer._buffers).items():
            if tensor is not None and attribute not in layer._non_persistent_buffers_set:
                yield Place(f"{path}.{attribute}" if path else attribute, layer, attribute)


def bytes_to_fetch(places: Sequence[Place], device: torch.device, dtype: torch.dtype) -> int:
    """Of the copies that `fetched` would make now."""
    copied = (place for place in places if _is_cast_by_comfyui(place) or not _lies_ready(place.tensor, device, dtype))
    return sum(place.tensor.numel() for place in copied) * dtype.itemsize


def fetched(places: Sequence[Place], device: torch.device, dtype: torch.dtype) -> dict[str, Tensor]:
    """By ComfyUI's names. A tensor that lies ready is not copied."""
    tensors: dict[str, Tensor] = {}
    cast_layers: dict[nn.Module, dict[str, Tensor]] = {}
    for place in places:
        if _is_cast_by_comfyui(place):
            if place.layer not in cast_layers:
                cast_layers[place.layer] = _cast_by_comfyui(place.layer, device, dtype)
            tensors[place.name] = cast_layers[place.layer][place.attribute]
        else:
            tensor = place.tensor
            tensors[place.name] = tensor.to(device, dtype if tensor.is_floating_point() else None)
    return tensors


def _lies_ready(tensor: Tensor, device: torch.device, dtype: torch.dtype) -> bool:
    return tensor.device == device and tensor.dtype == dtype


def _is_cast_by_comfyui(place: Place) -> bool:
    layer: Any = place.layer
    if place.attribute not in ("weight", "bias") or not hasattr(layer, "comfy_cast_weights"):
        return False
    return bool(layer.comfy_cast_weights or layer.weight_function or layer.bias_function)


def _cast_by_comfyui(layer: nn.Module, device: torch.device, dtype: torch.dtype) -> dict[str, Tensor]:
    """ComfyUI lends these from a buffer that the next layer uses too, or from pages that it may evict. So we copy."""
    import comfy.ops

    lent = comfy.ops.cast_bias_weight(layer, dtype=dtype, device=device, bias_dtype=dtype, offloadable=True)
    try:
        weights = zip(("weight", "bias"), lent)
        return {name: tensor.clone() for name, tensor in weights if tensor is not None}
    finally:
        comfy.ops.uncast_bias_weight(layer, *lent)
