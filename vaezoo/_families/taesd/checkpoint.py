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
from ..family import Family, Names, arch_of
from ..in_comfyui import InComfyUI
from ..kl.records import RECORDS as KL_RECORDS
from ..names import Layout, Pair, count, mentions, numbers
from ..shapes import STAGES, Config, Shapes
from .model import TAESDArch
from .records import RECORDS


def _locate(names: Names) -> dict[str, str] | None:
    """The author's file for one half, whose names begin with a number, or both as ComfyUI joins them."""
    if mentions(names, r"^taesd_(en|de)coder\.\d"):
        return {name: name.removeprefix("taesd_") for name in names}
    if mentions(names, r"^\d+\.conv\.0\.weight$"):
        return {name: f"{'encoder' if '0.weight' in names else 'decoder'}.{name}" for name in names}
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


def _comfyui_scalars(weights: Mapping[str, Tensor], candidates: Names) -> dict[str, Tensor]:
    """ComfyUI hands a tiny model raw latents, and keeps in its file the statistics of the model that it previews."""
    previewed = [record.previews[0] for record in RECORDS if record.name in candidates]
    if len(previewed) != 1:
        names = ", ".join(candidates or [record.name for record in RECORDS])
        raise CheckpointError(
            f"ComfyUI needs the statistics of the model that this one previews. Load it with like= (--like): {names}."
        )
    large = arch_of(next(record.config for record in KL_RECORDS if record.name == previewed[0])).to_config()
    scalars = {"vae_scale": large["scaling_factor"], "vae_shift": large["shift_factor"] or 0.0}
    return {name: torch.tensor(value, dtype=torch.float32, device="cpu") for name, value in scalars.items()}


def _claims(tensors: Mapping[str, Tensor]) -> bool:
    first = [t for name, t in tensors.items() if re.fullmatch(r"(en|de)coder\.(layers\.)?\d+\.conv\.0\.weight", name)]
    return bool(first) and all(t.ndim == 4 and t.shape[0] == t.shape[1] for t in first)


def _half(shapes: Shapes, half: str) -> tuple[list[int], list[int]]:
    """The plain convolutions' numbers, and how many blocks lie between each two of them."""
    blocks = numbers(shapes.tensors, f"{half}.layers.#.conv")
    convs = numbers(shapes.tensors, f"{half}.layers.#.weight")
    if len(convs) < 2:
        raise CheckpointError(f"is missing the first or the last convolution of its {half}")
    return convs, [sum(a < k < b for k in blocks) for a, b in itertools.pairwise(convs)]


def _infer(shapes: Shapes, base: Config) -> Config:
    config: Config = {"_class_name": TAESDArch.config_class}
    blocks_of = {
        half: [t for name, t in shapes.tensors.items() if re.match(rf"{half}.*\.conv\.0\.weight", name)]
        for half in STAGES
    }
    strided_stem = "encoder.layers.2.bias" in shapes.tensors
    if strided_stem or any(len({len(t) for t in found}) > 1 for found in blocks_of.values()):
        raise CheckpointError("is an unsupported autoencoder: a tiny one whose stages differ in width, such as taesana")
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
    archs=(TAESDArch,),
    claims=_claims,
    layouts={"taesd": _taesd, "joined": _joined},
    layout_of=lambda names: "diffusers" if mentions(names, r"\.layers\.") else "taesd",
    infer=_infer,
    in_comfyui=_InComfyUI,
    comfyui=lambda arch: "joined",
    comfyui_extras=_comfyui_scalars,
    outside_halves=(),
    unread=("vae_scale", "vae_shift"),
    locate=_locate,
)
