"""Its layouts, its recogniser, and its sizes from shapes."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ..._errors import CheckpointError
from .. import ldm
from ..family import Family, Names
from ..in_comfyui import Normalised
from ..names import Layout, Pair, mentions
from ..shapes import Config, Shapes
from .config import H3Arch, H3ImageArch, PH3ImageArch

_HEAD = 64
"""The channels of a head, which shapes do not show."""
_STATISTICS = ("latents_mean", "latents_std")


def _is_the_authors(names: Names) -> bool:
    return mentions(names, r"\.x_embedder\.|^encoder\.down\.")


def _minimax(names: Names, arch: Any) -> Layout:
    if arch is None and not _is_the_authors(names):
        return []
    if arch is not None and arch.decoder_attention_head_dim != _HEAD:
        raise CheckpointError(f"The minimax layout has heads of {_HEAD} channels. Save this model as diffusers has it.")
    block = "decoder.transformer_blocks.#"
    pairs = [
        *ldm.blocks(()),
        Pair("decoder.proj_in", "decoder.x_embedder"),
        Pair(tuple(f"{block}.attn.to_{part}" for part in "qkv"), f"{block}.attn.to_qkv", interleave=_HEAD),
        Pair(f"{block}.attn.to_out.0", f"{block}.attn.to_out"),
        Pair(f"{block}.ff.net.0.proj", f"{block}.ff.w1", swaps_halves=True),
        Pair(f"{block}.ff.net.2", f"{block}.ff.w2"),
    ]
    return [pairs, [ldm.SHORTCUT]]


def _locate(names: Names) -> dict[str, str] | None:
    """A decoder's own state dict, which would otherwise pass for a denoiser."""
    if "register_tokens" not in names or "transformer_blocks.0.scale1" not in names:
        return None
    return {name: name if name.startswith("post_quant_conv.") else f"decoder.{name}" for name in names}


def _claims(tensors: Mapping[str, Tensor]) -> bool:
    """A transformer for a decoder, or an encoder of plain 3-D kernels that has no middle block."""
    kernels = (name for name, tensor in tensors.items() if tensor.ndim == 5)
    encodes = mentions(kernels, r"^encoder\.down(_blocks)?\.0\.(resnets|block)\.0\.conv1\.weight$")
    if encodes and not mentions(tensors, r"\.mid(_block)?\.|\.gamma$"):
        return True
    return "decoder.transformer_blocks.0.scale1" in tensors


def _infer(shapes: Shapes, base: Config) -> Config:
    config: Config = {"_class_name": base.get("_class_name", H3Arch.config_class)}
    if "encoder" in shapes.halves:
        strides = [1 + shapes.has(f"{stage}.downsamplers") for stage in shapes.stages("encoder")]
        usual = (*H3Arch.temporal_downsample_factors, *[1] * len(strides))[: len(strides)]
        config |= {
            "block_out_channels": shapes.widths("encoder"),
            "layers_per_block": shapes.depth("encoder"),
            "latent_channels": shapes.size("encoder.conv_out") // 2,
            "spatial_downsample_factors": strides,
            "temporal_downsample_factors": base.get("temporal_downsample_factors", usual),
        }
    elif "block_out_channels" not in base:  # The absent encoder only needs a stage for each stride.
        stages = len(base.get("spatial_downsample_factors", H3Arch.spatial_downsample_factors))
        config["block_out_channels"] = (*H3Arch.block_out_channels, *H3Arch.block_out_channels[-1:] * stages)[:stages]
    if "decoder" not in shapes.halves:
        return config
    side = math.prod((base | config).get("spatial_downsample_factors", H3Arch.spatial_downsample_factors))
    width, rows = shapes.size("decoder.proj_in"), shapes.size("decoder.proj_out")
    if rows not in (3 * side**2, 12 * side**2):
        raise CheckpointError(f"is an unsupported autoencoder: a MiniMax H3 whose proj_out has {rows} rows")
    is_flat = shapes.has("post_quant_conv") and shapes.weight("post_quant_conv").ndim == 4
    kind = H3Arch if rows == 12 * side**2 else H3ImageArch if is_flat else PH3ImageArch
    registers = shapes.tensors.get("decoder.register_tokens", torch.empty(1, 4, 1, device="meta"))
    return config | {
        "_class_name": kind.config_class,
        "latent_channels": shapes.size("decoder.proj_in", 1),
        "decoder_num_layers": shapes.count("decoder.transformer_blocks.#"),
        "decoder_num_attention_heads": width // base.get("decoder_attention_head_dim", _HEAD),
        "decoder_num_register_tokens": math.prod(registers.shape[:-1]),
        "decoder_ffn_mult": shapes.size("decoder.transformer_blocks.0.ff.net.2", 1) // width,
    }


def _picture_rule(metadata: Mapping[str, str], names: Names) -> Config | None:
    if metadata.get("h3_t1_direct", "").lower() != "true":
        return None
    frame = metadata.get("h3_t1_output_slice", "3")
    return {"direct_picture_frame": int(frame) if frame in ("0", "1", "2", "3") else frame}


def _picture_metadata(arch: Any, layout: str) -> dict[str, str]:
    frame = getattr(arch, "direct_picture_frame", None)
    return {} if frame is None else {"h3_t1_direct": "true", "h3_t1_output_slice": str(frame)}


def _mask_token(weights: Mapping[str, Tensor], arch: Any) -> dict[str, Tensor]:
    if isinstance(arch, PH3ImageArch) or "decoder.register_tokens" not in weights:
        return {}
    return {"decoder.mask_token": torch.zeros_like(weights["decoder.register_tokens"][:, :1])}


def _statistics(weights: Mapping[str, Tensor], arch: Any, candidates: Names) -> dict[str, Tensor]:
    if arch.statistics() is None:
        raise CheckpointError("ComfyUI needs the latent statistics. Load the model with like= (--like).")
    return {name: torch.tensor(getattr(arch, name), dtype=torch.float32, device="cpu") for name in _STATISTICS}


class _InComfyUI(Normalised):
    clamps = True

    def left_to_comfyui(self, direction: str, shape: Sequence[int]) -> str | None:
        if direction == "decode" and len(shape) == 5 and shape[2] == 1:
            return "how it decodes a picture depends on its version, and on metadata that only its loader has seen"
        return None

    def frames(self, vae: Any, count: int) -> int:
        return min(count, vae.arch.timing.as_in_the_reference(count)) if vae.causal else count


FAMILY = Family(
    name="h3",
    archs=(H3Arch, H3ImageArch, PH3ImageArch),
    claims=_claims,
    locate=_locate,
    layouts={"minimax": _minimax},
    layout_of=lambda names: "minimax" if _is_the_authors(names) else "diffusers",
    infer=_infer,
    foreign_configs={"AutoencoderKLPImageOSS": lambda config: config | {"_class_name": PH3ImageArch.config_class}},
    comfyui=lambda arch: "minimax" if isinstance(arch, H3Arch) else None,
    comfyui_extras=_statistics,
    in_comfyui=_InComfyUI,
    unread=("decoder.mask_token", *_STATISTICS),
    padding=_mask_token,
    statistics_as_tensors=_STATISTICS,
    config_in_metadata=_picture_rule,
    metadata=_picture_metadata,
)
