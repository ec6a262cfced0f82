"""Reads quantised layers as plain weights: float8 and int8 with scales. Other quantisations are refused by name."""

import functools
import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from .._errors import CheckpointError
from . import recognize
from .files import Container

_DESCRIPTION = "comfy_quant"
_HEADER = "_quantization_metadata"
_SCALES = ("weight_scale", "scale_weight")
_OF_ACTIVATIONS = ("input_scale", "scale_input")
"""They serve products in float8, and do not change the weights."""
_OLDER_MARK = "scaled_fp8"
_FORMATS = ("float8_e4m3fn", "float8_e5m2", "int8_tensorwise")
_OTHER_KINDS = {
    r"weight_scale_2$": "NVFP4",
    r"weight_scale_inv$": "float8 in blocks",
    r"(absmax|quant_map|quant_state\..*|SCB|weight_format)$": "bitsandbytes",
    r"(qweight|qzeros|g_idx|wscales)$": "packed integers, as by GPTQ, AWQ or Nunchaku",
    r"weight\._(data|scale|shift)(\..*)?$": "Quanto",
    r"_weight_(qdata|scale)$": "torchao",
    r"(weight_)?(zero_point|packed)$": "integers with a zero point",
}
"""By the ending of a tensor that only such files have."""
_WHAT_LOADS = "Of quantised weights, float8 and int8 with one scale for each row or tensor load, and GGUF"
_SIGNS = re.compile(
    rf"(^|\.)(({'|'.join((_DESCRIPTION, *_SCALES, *_OF_ACTIVATIONS, _OLDER_MARK))})$|{'|'.join(_OTHER_KINDS)})"
)
Finish = Callable[[Tensor], Tensor]


def dequantising(container: Container) -> Container:
    """`container`, with one float32 weight in place of the tensors of each quantised layer of its autoencoder."""
    signs = {name for name in container.tensors if _SIGNS.search(name)}
    if not signs and _HEADER not in container.metadata:
        return container
    inside = recognize.names_in_autoencoder(container.tensors)
    marks = {name for name in signs if name.endswith(_OLDER_MARK)}
    signs = (signs & inside) - marks
    with_signs = {name.rpartition(".")[0] for name in signs}
    in_bytes = {name.removesuffix(".weight") for name in inside if container.tensors[name].itemsize == 1} - signs
    settings = _settings_of(container, sorted(with_signs | in_bytes))
    layers = [layer for layer, described in settings.items() if described or layer in with_signs]
    for layer in layers:
        if (format_ := settings[layer].get("format", _FORMATS[0])) not in _FORMATS:
            raise _lacking(layer, repr(format_)[:40])
    for ending, kind in _OTHER_KINDS.items():
        if found := sorted(name for name in signs if re.search(rf"\.{ending}", name)):
            raise _lacking(re.sub(rf"(\.weight)?\.{ending}", "", found[0]), kind)

    tensors = {name: tensor for name, tensor in container.tensors.items() if name not in signs and name not in marks}
    scales: dict[str, str] = {}
    rotations: dict[str, Finish] = {}
    for layer in layers:
        name, scale = f"{layer}.weight", next((f"{layer}.{end}" for end in _SCALES if f"{layer}.{end}" in signs), None)
        if name not in tensors or scale is None:
            raise CheckpointError(
                f"has the quantised layer {layer} without its {'scale' if name in tensors else 'weight'}"
            )
        weight = tensors[name]
        if not (weight.is_floating_point() or weight.dtype == torch.int8):
            raise _lacking(layer, f"values that are packed into {weight.dtype}")
        if not _is_by_rows(container.tensors[scale], weight):
            raise _lacking(layer, f"blocks, with scales of the shape {tuple(container.tensors[scale].shape)}")
        if settings[layer].get("convrot"):
            rotations[name] = _rotation(layer, weight, settings[layer].get("convrot_groupsize", 256))
        scales[name] = scale
        tensors[name] = weight.float()
    scaled = with_scaled_rows(container, scales, rotations)
    return replace(scaled, tensors=tensors, readers={n: read for n, read in scaled.readers.items() if n in tensors})


def with_scaled_rows(
    container: Container, scales: Mapping[str, str], finishes: Mapping[str, Finish] | None = None
) -> Container:
    """`container`, which reads each tensor in `scales` times the tensor named there, in at least float32."""
    if not scales:
        return container
    for name, scale in scales.items():
        if not _is_by_rows(container.tensors[scale], container.tensors[name]):
            raise CheckpointError(f"has the misshapen tensor {scale}, which must have a value for each row of {name}")

    def read(names: Sequence[str]) -> dict[str, Tensor]:
        found = container.read(list(dict.fromkeys([*names, *(scales[name] for name in names)])))
        products = {name: _product(found[name], found[scales[name]]) for name in names}
        return {name: (finishes or {}).get(name, lambda same: same)(one) for name, one in products.items()}

    return replace(container, readers=container.readers | dict.fromkeys(scales.keys() & container.readers.keys(), read))


def _product(values: Tensor, scale: Tensor) -> Tensor:
    wide = torch.float64 if values.dtype == torch.float64 else torch.float32
    return values.to(wide) * scale.to(wide).reshape(-1, *[1] * (values.ndim - 1))


def _is_by_rows(scale: Tensor, values: Tensor) -> bool:
    if not scale.is_floating_point() or not values.ndim:
        return False
    return scale.numel() == 1 or scale.numel() == len(scale) == len(values)


def _lacking(layer: str, kind: str) -> CheckpointError:
    return CheckpointError(f"has {layer[:120]} quantised as {kind}, which is not supported. {_WHAT_LOADS}")


def _settings_of(container: Container, layers: Sequence[str]) -> dict[str, dict[str, Any]]:
    """What ComfyUI says of each layer, in a tensor beside its weight or in the header. Empty if it says nothing."""
    names = [name for layer in layers if (name := f"{layer}.{_DESCRIPTION}") in container.readers]
    tensors = container.read(names)
    settings = {}
    source = _HEADER
    try:
        in_header = json.loads(container.metadata.get(source, "{}")).get("layers", {})
        for layer in layers:
            if (source := f"{layer}.{_DESCRIPTION}") in tensors:
                found = json.loads(bytes(tensors[source].flatten().tolist()))
            else:  # The header may name a layer without the prefix that the autoencoder has in a full checkpoint.
                source, parts = _HEADER, layer.split(".")
                endings = (".".join(parts[first:]) for first in range(len(parts)))
                found = next((in_header[ending] for ending in endings if ending in in_header), {})
            found = {"format": found} if isinstance(found, str) else found
            settings[layer] = found.get("params", {}) | found
    except (ValueError, TypeError, AttributeError, RecursionError) as error:
        raise CheckpointError(f"has a damaged {source[:120]}") from error
    return settings


def _rotation(layer: str, weight: Tensor, group: object) -> Finish:
    """What undoes the rotation of each `group` consecutive columns."""
    if group not in [4**n for n in range(1, 7)] or weight.ndim != 2 or weight.shape[1] % group:  # type: ignore[operator]
        raise CheckpointError(f"has the misshapen quantised layer {layer}")
    size = int(group)  # type: ignore[call-overload]
    return lambda rotated: (rotated.reshape(-1, size) @ _hadamard(size).to(rotated)).view_as(rotated)


@functools.cache
def _hadamard(size: int) -> Tensor:
    """A Kronecker power of the 4×4 matrix that has −1 on its antidiagonal and else 1. It is its own inverse."""
    four = (1 - 2 * torch.eye(4, dtype=torch.float32, device="cpu").flip(0)) / 2
    return four if size == 4 else torch.kron(four, _hadamard(size // 4))
