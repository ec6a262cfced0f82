"""Its layouts, its recogniser, and its sizes from shapes."""

from ..._arch import Arch
from .. import ldm
from ..family import Family, Names
from ..names import Layout, Pair, mentions
from ..shapes import Config, Shapes
from .model import Hunyuan15Arch


def _hunyuan(names: Names, arch: Arch | None) -> Layout:
    maps = [Pair(f"*.attentions.#.to_{name}", f"*.attentions.#.{name}") for name in "qkv"]
    return [list(ldm.blocks(names, reverse_decoder=False)), [ldm.SHORTCUT, *maps]]


def _infer(shapes: Shapes, base: Config) -> Config:
    half = shapes.halves[0]
    widths = shapes.widths(half, ".conv")
    config = shapes.channels(".conv") | {"_class_name": Hunyuan15Arch.config_class, "block_out_channels": widths}
    for half in shapes.halves:
        way, stages = "down" if half == "encoder" else "up", shapes.stages(half)
        resampled = [stage for stage in stages if shapes.has(f"{stage}.{way}samplers")]
        # A resampler's convolution gives a quarter or four times what the next stage takes, or an eighth or eight
        # times.
        pairs = [
            (shapes.size(f"{stage}.{way}samplers.0.conv.conv"), shapes.size(f"{following}.resnets.0.conv1.conv", 1))
            for stage, following in zip(resampled, stages[1:])
        ]
        config["spatial_compression_ratio"] = 2 ** len(pairs)
        config["temporal_compression_ratio"] = 2 ** sum(max(pair) == 8 * min(pair) for pair in pairs)
        config[f"{way}sample_match_channel"] = not any(
            shapes.has(f"{s}.resnets.0.conv_shortcut") for s in stages[1 : len(pairs) + 1]
        )
        config["layers_per_block"] = shapes.depth(half)
    return config


def _from_authors(config: Config) -> Config:
    ratios = {
        f"{axis}_compression_ratio": config[f"ffactor_{axis}"]
        for axis in ("spatial", "temporal")
        if f"ffactor_{axis}" in config
    }
    return config | ratios | {"_class_name": Hunyuan15Arch.config_class}


_UNUSED_IN_COMFYUI = tuple(
    f"{half}.mid.block_{number}.temb_proj.{leaf}"
    for half in ("encoder", "decoder")
    for number in (1, 2)
    for leaf in ("weight", "bias")
)
"""Layers that ComfyUI builds and saves, but never calls."""

FAMILY = Family(
    name="hunyuan15",
    archs=(Hunyuan15Arch,),
    claims=lambda tensors: mentions(tensors, r"\.norm1\.gamma$") and mentions(tensors, r"\.conv1\.conv\.weight$"),
    layouts={"hunyuan": _hunyuan},
    layout_of=lambda names: "hunyuan" if ldm.is_in_use(names) else "diffusers",
    infer=_infer,
    unread=_UNUSED_IN_COMFYUI,
    comfyui=lambda arch: "hunyuan",
    outside_halves=(),
    foreign_configs={"AutoencoderKLConv3D": _from_authors},
)
