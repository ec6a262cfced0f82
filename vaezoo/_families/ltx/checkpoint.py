"""Its layouts, its recogniser, and its sizes from shapes."""

import itertools
import json
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ..._arch import Arch
from ..._errors import CheckpointError
from ..family import Family, Names
from ..in_comfyui import Normalised
from ..names import Layout, Pair, count, mentions, numbers
from ..shapes import STAGES, Config, Shapes
from . import description, hidden_settings
from .config import CELLS, DecoderStage, EncoderStage, LTX2Arch, LTXArch, Structure, config_of

_RENAMED = [
    Pair("latents_mean", "per_channel_statistics.mean-of-means"),
    Pair("latents_std", "per_channel_statistics.std-of-means"),
    Pair("decoder.time_embedder", "decoder.last_time_embedder"),
    Pair("decoder.scale_shift_table", "decoder.last_scale_shift_table"),
]
_UNREAD = ("channel", "mean-of-stds", "mean-of-stds_over_std-of-means")


def _is_flat(names: Names) -> bool:
    return mentions(names, r"\.res_blocks\.")


def _entries(names: Names, half: str) -> list[str]:
    """The authors keep each half as one flat list. These are its entries by our names, read from either layout."""
    stages, encodes = STAGES[half], half == "encoder"
    parts = ("resnets", "downsamplers.0", "conv_out") if encodes else ("conv_in", "upsamplers.0", "resnets")
    middle = f"{half}.mid_block.resnets"
    if not _is_flat(names):
        paths = (f"{stages}.{i}.{part}" for i in range(count(names, f"{stages}.#")) for part in parts)
        found = [path for path in paths if any(name.startswith(f"{path}.") for name in names)]
        return [*found, middle] if encodes else [middle, *found]
    blocks, widening = numbers(names, f"{stages}.#.res_blocks"), numbers(names, f"{stages}.#.conv1")
    found = []
    for k in range(count(names, f"{stages}.#")):
        part = "resnets" if k in blocks else parts[2 if encodes else 0] if k in widening else parts[1]
        stage = sum(b <= k for b in blocks) - 1 if encodes else sum(b < k for b in blocks) - 1
        is_middle = part == "resnets" and k == blocks[-1 if encodes else 0]
        found.append(middle if is_middle else f"{stages}.{stage}.{part}")
    return found


def layout(names: Names, arch: Arch | None) -> Layout:
    pairs = []
    for half, flat in STAGES.items():
        for k, ours in enumerate(_entries(names, half)):
            stage = ours.removesuffix(".resnets")
            if stage == ours:
                pairs.append(Pair(ours, f"{flat}.{k}"))
            else:
                pairs += [
                    Pair(ours, f"{flat}.{k}.res_blocks"),
                    Pair(f"{stage}.time_embedder", f"{flat}.{k}.time_embedder"),
                ]
    # Only LTX-Video's class wraps a shortcut's convolution. Its decoders have three upsamplers, and LTX-2.3's four.
    second = isinstance(arch, LTX2Arch) if arch else len(numbers(names, "decoder.up_blocks.#.conv")) > 3
    shortcut = [] if second else [Pair("*.conv_shortcut.conv", "*.conv_shortcut")]
    leaves = [Pair("*.norm3", "*.norm3.norm"), *shortcut] if arch or _is_flat(names) else []
    return [[*_RENAMED, *(pairs if arch or _is_flat(names) else [])], leaves]


def _claims(tensors: Mapping[str, Tensor]) -> bool:
    """Its blocks' norms have no weights."""
    return mentions(tensors, r"\.(resnets|res_blocks)\.\d+\.conv1\.conv\.") and not mentions(tensors, r"\.norm1\.")


def _cell_of(size: int, name: str) -> str:
    for kind, cell in CELLS.items():
        if cell.size == size:
            return kind
    raise CheckpointError(f"has the misshapen tensor {name}.weight, which fits no resampler")


def encoder_stages(shapes: Shapes) -> tuple[list[EncoderStage], int]:
    """With the number of middle blocks."""
    paths, stages = [*shapes.stages("encoder"), "encoder.mid_block"], []
    for path, following in itertools.pairwise(paths):
        width, outputs = (shapes.size(f"{p}.resnets.0.conv1.conv") for p in (path, following))
        sampler = f"{path}.downsamplers.0"
        folds = shapes.has(f"{sampler}.conv.conv")
        kind = (
            _cell_of(outputs // shapes.size(f"{sampler}.conv.conv"), sampler)
            if folds
            else "conv"
            if shapes.has(sampler)
            else None
        )
        stages.append(EncoderStage(width, shapes.count(f"{path}.resnets.#"), kind, outputs))
    return stages, shapes.count("encoder.mid_block.resnets.#")


def _decoder(shapes: Shapes) -> list[DecoderStage]:
    stages = []
    for path in ["decoder.mid_block", *shapes.stages("decoder")]:
        width, sampler = shapes.size(f"{path}.resnets.0.conv1.conv"), f"{path}.upsamplers.0.conv.conv"
        kind = _cell_of(shapes.size(sampler) // width, sampler) if shapes.has(sampler) else None
        factor, noisy = (
            shapes.size(sampler, 1) // width if kind else 1,
            f"{path}.resnets.0.per_channel_scale1" in shapes.tensors,
        )
        stages.append(DecoderStage(width, shapes.count(f"{path}.resnets.#"), kind, factor, factor > 1, noisy))
    # As published: a shortcut goes with an upsampler that narrows, except in 2.3, which has upsamplers of all kinds.
    mixed = any(stage.upsampler not in (None, "spatiotemporal") for stage in stages)
    return [stage._replace(residual=False) for stage in stages] if mixed else stages


def _infer(shapes: Shapes, base: Config) -> Config:
    encodes, decodes = (half in shapes.halves for half in STAGES)
    patch = base.get("patch_size", 4)
    inputs = shapes.size("encoder.conv_in.conv", 1) if encodes else shapes.size("decoder.conv_out.conv")
    outputs = shapes.size("decoder.conv_out.conv") if decodes else inputs
    latents = shapes.size("decoder.conv_in.conv", 1) if decodes else shapes.size("encoder.conv_out.conv") - 1
    encoder, middle = encoder_stages(shapes) if encodes else (None, 0)
    found = Structure.completed(encoder, middle, _decoder(shapes) if decodes else None)
    timed = shapes.has("decoder.time_embedder") if decodes else bool(base.get("timestep_conditioning"))
    mixed = any(stage.upsampler not in (None, "spatiotemporal") for stage in found.decoder)
    second = not timed and found.encoder[0].width == latents and not any(s.downsampler == "conv" for s in found.encoder)
    reflects = any(base.get(f"{half}_spatial_padding_mode", "zeros") != "zeros" for half in STAGES)
    kind = base.get("_class_name") or (LTX2Arch if second or mixed or reflects else LTXArch).config_class
    guessed: Config = {"decoder_causal": False, "decoder_spatial_padding_mode": "zeros" if mixed else "reflect"}
    config: Config = (
        guessed | base | config_of(found, kind, patch) | {"timestep_conditioning": timed, "latent_channels": latents}
    )
    given: Any = base.get("upsample_residual")
    if isinstance(given, bool) or len(given or ()) == len(config["upsample_residual"]):
        config["upsample_residual"] = given
    return config | {"in_channels": inputs // patch**2, "out_channels": outputs // patch**2}


class _InComfyUI(Normalised):
    def config(self) -> Config:
        found = description.read({"config": json.dumps({"vae": self.stock.config})}, ()) or {}
        for half in STAGES:  # Where the description names no border, ComfyUI has a default of its own.
            layers = (m for m in getattr(self.stock, half).modules() if hasattr(m, "padding_mode"))
            found[f"{half}_spatial_padding_mode"] = next(layers).padding_mode
        return found | {"scaling_factor": 1.0}

    def decoding(self, vae: Any, z: Tensor) -> tuple[Tensor, dict[str, Any]]:
        if not self.stock.timestep_conditioning:
            return z, {}
        share = self.stock.decode_noise_scale
        return torch.randn_like(z) * share + (1 - share) * z, {"timestep": self.stock.decode_timestep}


FAMILY = Family(
    name="ltx",
    archs=(LTXArch, LTX2Arch),
    claims=_claims,
    layouts={"ltx": layout},
    layout_of=lambda names: "ltx" if _is_flat(names) else "diffusers",
    infer=_infer,
    in_comfyui=_InComfyUI,
    comfyui=lambda arch: "ltx",
    outside_halves=("latents_mean", "latents_std", "per_channel_statistics"),
    unread=tuple(f"per_channel_statistics.{name}" for name in _UNREAD),
    zeros_if_absent=("latents_mean",),
    config_in_metadata=description.read,
    metadata=lambda arch, name: description.write(arch) if name == "ltx" else {},
    refuse_guessing=hidden_settings.refuse_guessing,
)
