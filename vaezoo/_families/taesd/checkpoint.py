"""Its layouts, its recogniser, and its sizes from shapes."""

import itertools
import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pixel_shuffle, pixel_unshuffle

from ..._arch import Arch
from ..._errors import CheckpointError
from ..._latents import Statistics
from ..._registry import record_of
from ..family import Family, Names, arch_of
from ..in_comfyui import InComfyUI
from ..names import Layout, Pair, count, mentions, numbers
from ..shapes import STAGES, Config, Shapes
from .model import TAESDArch, VariantArch
from .records import RECORDS


def _locate(names: Names) -> dict[str, str] | None:
    """The author's file for one half, whose names begin with a number, or both as ComfyUI joins them."""
    if mentions(names, r"^taesd_(en|de)coder\.\d"):
        return {name: name.removeprefix("taesd_") for name in names}
    if mentions(names, r"^\d+\.conv\.0\.weight$"):
        encodes = "0.weight" in names or {"1.weight", "3.conv.0.weight", "4.weight"} <= set(names)  # After a shuffle.
        return {name: f"{'encoder' if encodes else 'decoder'}.{name}" for name in names}
    return None


def _taesd(names: Names, arch: Arch | None) -> Layout:
    """The author's decoder gives its tanh the number 0."""
    layers = count(names, "decoder.layers.#", "decoder.#")
    return [
        [
            Pair("encoder.layers.#", "encoder.#"),
            *(Pair(f"decoder.layers.{k}", f"decoder.{k + 1}") for k in range(layers)),
        ]
    ]


def _joined(names: Names, arch: Arch | None) -> Layout:
    return [[Pair(half, f"taesd_{half}") for half in ("encoder", "decoder")], *_taesd(names, arch)]


def _comfyui_scalars(weights: Mapping[str, Tensor], arch: Any, candidates: Names) -> dict[str, Tensor]:
    """ComfyUI hands a tiny model raw latents, and keeps in its file the statistics of the model that it previews."""
    previewed = [record.previews[0] for record in RECORDS if record.name in candidates]
    if len(previewed) != 1:
        names = ", ".join(candidates or [record.name for record in RECORDS])
        raise CheckpointError(
            f"ComfyUI needs the statistics of the model that this one previews. Load it with like= (--like): {names}."
        )
    large = arch_of(record_of(previewed[0]).config).statistics() or Statistics()  # FLUX.2's stay normalised there.
    shift, std = (torch.tensor(values, dtype=torch.float32, device="cpu") for values in (large.mean, large.std))
    shape = (-1, 1, 1) if len(shift) > 1 else ()
    return {"vae_scale": (large.scale / std).reshape(shape), "vae_shift": shift.reshape(shape)}


def _claims(tensors: Mapping[str, Tensor]) -> bool:
    first = [t for name, t in tensors.items() if re.fullmatch(r"(en|de)coder\.(layers\.)?\d+\.conv\.0\.weight", name)]
    return bool(first) and all(t.ndim == 4 and t.shape[1] in (t.shape[0], 1) for t in first)


def _half(shapes: Shapes, half: str) -> tuple[list[int], list[int]]:
    """The plain convolutions' numbers, and how many blocks lie between each two of them."""
    blocks = numbers(shapes.tensors, f"{half}.layers.#.conv")
    convs = numbers(shapes.tensors, f"{half}.layers.#.weight")
    if len(convs) < 2:
        raise CheckpointError(f"is missing the first or the last convolution of its {half}")
    return convs, [sum(a < k < b for k in blocks) for a, b in itertools.pairwise(convs)]


def _variant_of(shapes: Shapes) -> str | None:
    blocks = [t for name, t in shapes.tensors.items() if name.endswith(".conv.0.weight")]
    if mentions(shapes.tensors, r"\.pool\."):
        return "flux_2"
    if "encoder.layers.2.bias" in shapes.tensors or (
        len({len(t) for t in blocks}) > 1 and shapes.has("decoder.layers.28")
    ):
        return "f32"
    widths = [
        {len(t) for name, t in shapes.tensors.items() if re.match(rf"{half}.*\.conv\.0\.weight", name)}
        for half in STAGES
    ]
    return "f16" if any(len(found) > 1 for found in widths) else None


def _infer_variant(shapes: Shapes, variant: str) -> Config:
    half, area = shapes.halves[0], 4 if variant == "f16" else 1
    convs = _half(shapes, half)[0]
    ends = shapes.size(f"{half}.layers.{convs[0]}", 1), shapes.size(f"{half}.layers.{convs[-1]}")
    pixels, latents = ends if half == "encoder" else ends[::-1]
    sizes = {"latent_channels": latents, "image_channels": pixels // area}
    return {"_class_name": VariantArch.config_class, "arch_variant": variant} | sizes


def _infer(shapes: Shapes, base: Config) -> Config:
    if any(tensor.shape[2:] == (7, 7) for tensor in shapes.tensors.values()):
        raise CheckpointError(
            "is an unsupported autoencoder: a tiny one with depthwise blocks, such as taeqi2_1_tinier"
        )
    if variant := _variant_of(shapes):
        return _infer_variant(shapes, variant)
    config: Config = {"_class_name": TAESDArch.config_class}
    for half in shapes.halves:
        convs, blocks = _half(shapes, half)
        first, last = f"{half}.layers.{convs[0]}", f"{half}.layers.{convs[-1]}"
        ends = ("in_channels", "latent_channels") if half == "encoder" else ("latent_channels", "out_channels")
        config |= dict(zip(ends, (shapes.size(first, 1), shapes.size(last))))
        config |= {f"num_{half}_blocks": blocks, f"{half}_block_out_channels": [shapes.size(first)] * len(blocks)}
    if len(shapes.halves) == 1:  # The absent half is taken to mirror the other.
        present, absent = ("encoder", "decoder") if shapes.halves == ["encoder"] else ("decoder", "encoder")
        config[f"num_{absent}_blocks"] = config[f"num_{present}_blocks"][::-1]
        config[f"{absent}_block_out_channels"] = config[f"{present}_block_out_channels"]
    return config


class _InComfyUI(InComfyUI):
    """ComfyUI's latents are those of the large model: raw ones, or for FLUX.2 normalised and packed."""

    def to_ours(self, vae: Any, z: Tensor) -> Tensor:
        z = z if z.shape[1] == vae.latent_channels else pixel_shuffle(z, 2)
        return (z - self.stock.vae_shift.to(z)) * self.stock.vae_scale.to(z)

    def to_theirs(self, vae: Any, z: Tensor) -> Tensor:
        z = z / self.stock.vae_scale.to(z) + self.stock.vae_shift.to(z)
        return pixel_unshuffle(z, 2) if getattr(vae.arch, "arch_variant", None) == "flux_2" else z


FAMILY = Family(
    name="taesd",
    archs=(TAESDArch, VariantArch),
    claims=_claims,
    layouts={"taesd": _taesd, "joined": _joined},
    layout_of=lambda names: "diffusers" if mentions(names, r"\.layers\.") else "taesd",
    infer=_infer,
    in_comfyui=_InComfyUI,
    comfyui=lambda arch: None if getattr(arch, "arch_variant", None) == "f32" else "joined",
    comfyui_extras=_comfyui_scalars,
    comfyui_settings=("vae_scale", "vae_shift"),
    outside_halves=(),
    unread=("vae_scale", "vae_shift"),
    locate=_locate,
)
