"""Its layouts, its recogniser, and its sizes from shapes."""

import itertools
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ..._arch import Arch
from ..family import Family, Names
from ..in_comfyui import Normalised
from ..ltx import checkpoint as ltx
from ..names import Layout, Pair, mentions
from ..shapes import Config, Shapes
from . import description
from .config import FACTOR, STAGES, LTX25Arch

_DECODER = [
    Pair(tuple(f"*.attn.to_{part}" for part in "qkv"), "*.attn.qkv"),
    Pair("*.attn.to_out.0", "*.attn.proj"),
    Pair("*.attn.norm_q", "*.attn.q_norm"),
    Pair("*.attn.norm_k", "*.attn.k_norm"),
    Pair("decoder.t_embedder.timestep_embedder.linear_1", "decoder.t_embedder.mlp.0"),
    Pair("decoder.t_embedder.timestep_embedder.linear_2", "decoder.t_embedder.mlp.2"),
]
_GATED_LAYERS = {"gate_msa": "attn.proj", "gate_mlp": "mlp.w_down", "gate_ctx": "context_proj"}


def _layout(names: Names, arch: Arch | None) -> Layout:
    return [*ltx.layout(names, arch), _DECODER]


def _claims(tensors: Mapping[str, Tensor]) -> bool:
    return mentions(tensors, r"^decoder\.(conv_in_x_t|diff_blocks)\.")


def _absorbed(names: Names) -> dict[str, list[str]]:
    """Older files have a gate after some layers, and a coarse head that nothing reads."""
    found: dict[str, list[str]] = {name: [] for name in names if name.startswith("decoder.coarse_")}
    for name in names:
        if match := re.fullmatch(rf"(decoder\.diff_blocks\.\d+)\.({'|'.join(_GATED_LAYERS)})", name):
            layer = f"{match[1]}.{_GATED_LAYERS[match[2]]}"
            if f"{layer}.weight" in names:
                found[name] = [part for part in (f"{layer}.weight", f"{layer}.bias") if part in names]
    return found


def _infer(shapes: Shapes, base: Config) -> Config:
    stages = [*(f"decoder.det_stages.{number}" for number in range(STAGES - 1)), "decoder.diff_blocks"]
    widths = [shapes.size(f"{stage}.0.norm1") for stage in stages]
    colours = base.get("out_channels", LTX25Arch.out_channels)
    patch = math.isqrt(shapes.size("decoder.conv_out") // colours)
    config = {
        "_class_name": LTX25Arch.config_class,
        "latent_channels": shapes.size("decoder.conv_in", 1),
        "patch_size": patch,
        "spatial_compression_ratio": FACTOR * patch,
        "decoder_head_dim": shapes.size("decoder.diff_blocks.0.attn.norm_q"),
        "decoder_stage_channels": widths,
        "decoder_stage_depths": [shapes.count(f"{stage}.#") for stage in stages],
        "decoder_upsample_channel_reductions": [wide // narrow for wide, narrow in itertools.pairwise(widths)],
        "decoder_t_emb_dim": shapes.size("decoder.shared_adaln.proj", 1),
    }
    if "encoder" in shapes.halves:
        encoder, middle_blocks = ltx.encoder_stages(shapes)
        config["encoder_block_out_channels"] = [stage.outputs for stage in encoder]
        config["encoder_layers_per_block"] = [*(stage.blocks for stage in encoder), middle_blocks]
    return config


class _InComfyUI(Normalised):
    def config(self) -> Config:
        return description.as_comfyui_reads(self.stock.config)

    def left_to_comfyui(self, direction: str, shape: Sequence[int]) -> str | None:
        sizes = (1, *shape[2:])[-3:]
        if direction == "decode" and LTX25Arch.from_config(self.config()).computed_latents("decode", sizes) != sizes:
            return "the latents are smaller than the windows, which ComfyUI shrinks where the authors pad"
        return None

    def decoding(self, vae: Any, z: Tensor) -> tuple[Tensor, dict[str, Any]]:
        return z, {"generator": torch.Generator(z.device).manual_seed(0)}


FAMILY = Family(
    name="ltx25",
    archs=(LTX25Arch,),
    claims=_claims,
    layouts={"ltx": _layout},
    layout_of=lambda names: "ltx" if mentions(names, r"\.attn\.qkv\.") else "diffusers",
    infer=_infer,
    in_comfyui=_InComfyUI,
    comfyui=lambda arch: "ltx",
    outside_halves=ltx.FAMILY.outside_halves,
    unread=ltx.FAMILY.unread,
    zeros_if_absent=ltx.FAMILY.zeros_if_absent,
    passed_on=("decoder.type_emb",),
    absorbed=_absorbed,
    config_in_metadata=description.read,
    metadata=lambda arch, layout: description.write(arch) if layout == "ltx" else {},  # type: ignore[arg-type]
    refuse_guessing=description.refuse_guessing,
)
