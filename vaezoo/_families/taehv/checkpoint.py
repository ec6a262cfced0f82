"""Its layouts, its recogniser, and its sizes from shapes."""

import math
import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ..._errors import CheckpointError
from ..family import Family, Names
from ..in_comfyui import InComfyUI
from ..shapes import Config, Shapes
from .model import DECODER_WIDTHS, ENCODER_WIDTH, TAEHVArch


def _claims(tensors: Mapping[str, Tensor]) -> bool:
    """A memory block's first convolution takes two frames, or in the super decoder is depthwise."""
    first = [t for name, t in tensors.items() if re.fullmatch(r"(en|de)coder\.\d+\.conv\.0\.weight", name)]
    return bool(first) and all(
        t.ndim == 4 and (2 * t.shape[0] == t.shape[1] or t.shape[1:] == (1, 7, 7)) for t in first
    )


def _infer(shapes: Shapes, base: Config) -> Config:
    config: Config = {"_class_name": TAEHVArch.config_class}
    if "encoder" in shapes.halves:
        pools = [shapes.size(f"encoder.{k}.conv", 1) > shapes.size(f"encoder.{k}.conv") for k in (2, 7, 12)]
        config |= {"encoder_time_downscale": pools, "decoder_time_upscale": pools[::-1]}
        config |= {
            "latent_channels": shapes.size("encoder.17"),
            "patch_size": math.isqrt(shapes.size("encoder.0", 1) // 3),
        }
        config["encoder_width"] = None if shapes.size("encoder.0") == ENCODER_WIDTH else shapes.size("encoder.0")
    if "decoder" in shapes.halves:
        decoder = _decoder(shapes)
        config = {"encoder_time_downscale": decoder["decoder_time_upscale"][::-1]} | config | decoder
    if config.get("arch_variant") and base.get("scaling_factor") is None:  # These all take normalised latents.
        config["scaling_factor"] = 1
    if (config["latent_channels"], config["patch_size"]) == (24, 2):
        config |= {"clip_length": 17, "token_drop": 3}
    return config


def _decoder(shapes: Shapes) -> Config:
    variant: str | None
    if shapes.has("decoder.1.conv"):
        variant, first, grows = "super", "decoder.0", [f"decoder.{k}.conv" for k in (7, 14, 21)]
        widths = shapes.size(first), *(shapes.size(grow, 1) for grow in grows)
    else:
        variant = "wide" if shapes.has("decoder.3.conv.6") else None
        first, grows = "decoder.1", [f"decoder.{k}.conv" for k in (7, 13, 19)]
        widths = tuple(shapes.size(f"decoder.{k}") for k in (1, 8, 14, 20))
    return {
        "arch_variant": variant,
        "latent_channels": shapes.size(first, 1),
        "patch_size": math.isqrt(shapes.size("decoder.22") // 3),
        "decoder_time_upscale": [shapes.size(grow) > shapes.size(grow, 1) for grow in grows],
        "decoder_widths": None if widths == DECODER_WIDTHS[variant] else widths,
    }


def _refuse_misreadings(weights: Mapping[str, Tensor], arch: Any, candidates: Names) -> dict[str, Tensor]:
    """ComfyUI tells the models that have the same shapes by their dtype, or not at all."""
    is_half = any(tensor.dtype == torch.float16 for tensor in weights.values())
    if arch.latent_channels == 16 and is_half and tuple(candidates) != ("taehv",):
        raise CheckpointError(
            "ComfyUI takes a float16 file of these shapes for HunyuanVideo's tiny model. Save it in float32 or "
            "bfloat16 (--dtype)."
        )
    if arch.latent_channels == 16 and not is_half and tuple(candidates) == ("taehv",):
        raise CheckpointError("ComfyUI takes these shapes for Wan's tiny model unless they are float16 (--dtype).")
    if not arch.trim_if_even or (arch.latent_channels == 32 and not arch.negative_slope):
        raise CheckpointError("ComfyUI would take this file for another tiny model of the same shapes.")
    return {}


class _InComfyUI(InComfyUI):
    """ComfyUI's model has functions that take latents to and from those of the network."""

    knows_its_compression = False  # It states 16 for LTX-2's, which has 32.

    def config(self) -> Config:
        slopes = [layer.negative_slope for layer in self.stock.modules() if isinstance(layer, torch.nn.LeakyReLU)]
        return {"negative_slope": max(slopes, default=0), "pixel_range": (-1, 1) if slopes else (0, 1)}

    def to_ours(self, vae: Any, z: Tensor) -> Tensor:
        return self.stock.process_in(z)

    def to_theirs(self, vae: Any, z: Tensor) -> Tensor:
        return self.stock.process_out(z)

    def frames(self, vae: Any, count: int) -> int:
        return min(count, vae.arch.timing.as_in_the_reference(count)) if vae.arch.clip_length else count

    def latent_frames(self, vae: Any, count: int) -> int | None:
        return None if vae.arch.clip_length else -(-count // vae.temporal_factor)

    def decoding(self, vae: Any, z: Tensor) -> tuple[Tensor, dict[str, Any]]:
        return z, {"clamp": vae.arch.clip_length is not None}  # ComfyUI's model clamps only for MiniMax H3.


FAMILY = Family(
    name="taehv",
    archs=(TAEHVArch,),
    claims=_claims,
    layouts={"taehv": lambda names, arch: []},  # Our names are the author's.
    layout_of=lambda names: "taehv",
    infer=_infer,
    in_comfyui=_InComfyUI,
    comfyui=lambda arch: None if getattr(arch, "arch_variant", None) else "taehv",
    comfyui_extras=_refuse_misreadings,
    outside_halves=(),
)
