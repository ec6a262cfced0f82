"""Reads ComfyUI's int8 layers as plain weights."""

import functools
import json
from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from .._errors import CheckpointError
from .files import Container

_DESCRIPTION, _SCALE = ".comfy_quant", ".weight_scale"
"""The tensors that such a layer has beside its weight."""


def dequantising(container: Container) -> Container:
    """`container`, with a float32 weight in place of the three tensors of each quantised layer."""
    if not (layers := _layers_in(container.tensors)):
        return container

    def read(names: Sequence[str]) -> dict[str, Tensor]:
        quantised = [layer for name in names if (layer := name.removesuffix(".weight")) in layers]
        parts = [layer + part for layer in quantised for part in (_DESCRIPTION, _SCALE)]
        return dequantised(container.read([*names, *parts]))

    tensors = dequantised(container.tensors)
    return replace(container, tensors=tensors, readers=dict.fromkeys(tensors.keys() & container.readers.keys(), read))


def dequantised(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    plain = dict(tensors)
    for layer in _layers_in(tensors):
        description, scale, weight = (
            plain.pop(layer + _DESCRIPTION),
            plain.pop(layer + _SCALE),
            plain[f"{layer}.weight"],
        )
        if not weight.is_meta:
            group = _rotated_columns(layer, description, weight, scale)
            weight = weight.float() * scale.float().reshape(-1, 1)
            weight = (
                (weight.reshape(-1, group) @ _hadamard(group).to(weight.device)).view_as(weight) if group else weight
            )
        plain[f"{layer}.weight"] = weight.float()
    return plain


def _layers_in(tensors: Mapping[str, Tensor]) -> set[str]:
    layers = (name.removesuffix(_DESCRIPTION) for name in tensors if name.endswith(_DESCRIPTION))
    return {layer for layer in layers if layer + _SCALE in tensors and f"{layer}.weight" in tensors}


def _rotated_columns(layer: str, description: Tensor, weight: Tensor, scale: Tensor) -> int:
    """How many consecutive columns were rotated together. 0 if none were."""
    try:
        settings = json.loads(bytes(description.flatten().tolist()))
        settings = settings.get("params", {}) | settings
    except (ValueError, TypeError, AttributeError) as error:
        raise CheckpointError(f"has a damaged {layer}{_DESCRIPTION}") from error
    if settings.get("format") != "int8_tensorwise":
        raise CheckpointError(f"has {layer} quantised as {settings.get('format')!r:.40}. Only int8_tensorwise loads")
    group = settings.get("convrot_groupsize", 256) if settings.get("convrot") else 0
    is_whole = weight.dtype == torch.int8 and weight.ndim == 2 and scale.numel() in (1, len(weight))
    if not is_whole or (group and (group not in [4**n for n in range(1, 7)] or weight.shape[1] % group)):
        raise CheckpointError(f"has the misshapen quantised layer {layer}")
    return int(group)


@functools.cache
def _hadamard(size: int) -> Tensor:
    """A Kronecker power of the 4×4 matrix that has −1 on its antidiagonal and else 1. It is its own inverse."""
    four = (1 - 2 * torch.eye(4, dtype=torch.float32, device="cpu").flip(0)) / 2
    return four if size == 4 else torch.kron(four, _hadamard(size // 4))
