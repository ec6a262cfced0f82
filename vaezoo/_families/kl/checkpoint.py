"""Its layouts, its recogniser, and its sizes from shapes."""

import math
from collections.abc import Mapping

from torch import Tensor

from ..._arch import Arch
from .. import ldm
from ..family import Family, Names
from ..in_comfyui import InComfyUI, Normalised
from ..names import Layout, Pair, mentions
from ..shapes import STAGES, Config, Shapes
from .model import DOWN_BLOCKS, UP_BLOCKS, Flux2Arch, KLArch

OLD_ATTENTION = [
    Pair(f"*.attentions.#.{ours}", f"*.attentions.#.{old}")
    for ours, old in zip(ldm.ATTENTION_MAPS, ("query", "key", "value", "proj_attn"))
]
"""The names of early versions of diffusers."""


def _ldm(names: Names, arch: Arch | None) -> Layout:
    return [[*ldm.blocks(names), ldm.NORM_OUT], [ldm.SHORTCUT, *ldm.attention(rank=4)]]


def _bfl(names: Names, arch: Arch | None) -> Layout:
    nested = [Pair("quant_conv", "encoder.quant_conv"), Pair("post_quant_conv", "decoder.post_quant_conv")]
    return [nested, *_ldm(names, arch)]


def _layout_of(names: Names) -> str:
    if not ldm.is_in_use(names):
        return "diffusers"
    return "bfl" if mentions(names, r"^(encoder\.quant_conv|decoder\.post_quant_conv)\.") else "ldm"


def _claims(tensors: Mapping[str, Tensor]) -> bool:
    kernels = (name for name, tensor in tensors.items() if tensor.ndim == 4)
    return mentions(kernels, r"\.(resnets|block)\.\d+\.conv[12]\.weight") and not mentions(tensors, r"\.gamma$")


def _infer(shapes: Shapes, base: Config) -> Config:
    first, last = shapes.halves[0], shapes.halves[-1]
    widths, depth = shapes.widths(first), shapes.depth(first)
    config = shapes.channels() | shapes.quant_convs()
    config |= {
        "block_out_channels": widths,
        "layers_per_block": depth,
        "decoder_block_out_channels": None if shapes.widths(last) == widths else shapes.widths(last),
        "decoder_layers_per_block": None if shapes.depth(last) == depth else shapes.depth(last),
        "mid_block_add_attention": any(shapes.has(f"{half}.mid_block.attentions") for half in shapes.halves),
    }
    for half, key, kinds in (
        ("encoder", "down_block_types", DOWN_BLOCKS),
        ("decoder", "up_block_types", UP_BLOCKS),
    ):
        config[key] = [kinds[shapes.has(f"{STAGES[half]}.{i}.attentions")] for i in range(len(widths))]
    if (statistics := shapes.tensors.get("bn.running_mean")) is not None:
        area = statistics.numel() // max(1, config["latent_channels"])
        fits = math.prod(base.get("patch_size", (2, 2))) == area
        return config | {"_class_name": "AutoencoderKLFlux2"} | ({} if fits else {"patch_size": [math.isqrt(area)] * 2})
    return config | {"_class_name": base.get("_class_name", "AutoencoderKL")}


def _in_comfyui(stock: object) -> InComfyUI:
    is_flux2 = getattr(stock, "bn", None) is not None
    return Normalised(stock) if is_flux2 else InComfyUI(stock)


FAMILY = Family(
    name="kl",
    archs=(KLArch, Flux2Arch),
    claims=_claims,
    layouts={"ldm": _ldm, "bfl": _bfl},
    layout_of=_layout_of,
    infer=_infer,
    in_comfyui=_in_comfyui,
    comfyui=lambda arch: "bfl" if isinstance(arch, Flux2Arch) else "ldm",
    reading=lambda names: [*_bfl(names, None), OLD_ATTENTION],
    outside_halves=("quant_conv", "post_quant_conv", "bn"),
)
