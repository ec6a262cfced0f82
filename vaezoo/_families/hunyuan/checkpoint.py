"""Its layouts, its recogniser, and its sizes from shapes."""

from collections.abc import Mapping

from torch import Tensor

from ..._arch import Arch
from .. import ldm
from ..family import Family, Names
from ..names import Layout, mentions, norms_of_residual_blocks
from ..shapes import Config, Shapes
from .model import DOWN_BLOCK, UP_BLOCK, HunyuanArch


def _ldm(names: Names, arch: Arch | None) -> Layout:
    return [[*ldm.blocks(names), ldm.NORM_OUT], [ldm.SHORTCUT, *ldm.attention(rank=5)]]


def _claims(tensors: Mapping[str, Tensor]) -> bool:
    """Group norms in its blocks, and 3-D kernels in its resamplers too."""
    kernels = [name for name, tensor in tensors.items() if tensor.ndim == 5]
    normed = mentions(norms_of_residual_blocks(tensors), r"\.norm1\.weight")
    return normed and mentions(kernels, r"(up|down)sample(rs\.0)?\.conv\.conv\.")


def _infer(shapes: Shapes, base: Config) -> Config:
    half = shapes.halves[0]
    widths = shapes.widths(half, ".conv")
    resamplers = [
        shapes.has(f"{stage}.{'down' if half == 'encoder' else 'up'}samplers") for stage in shapes.stages(half)
    ]
    config = shapes.channels(".conv") | {
        "_class_name": HunyuanArch.config_class,
        "block_out_channels": widths,
        "layers_per_block": shapes.depth(half),
        "down_block_types": [DOWN_BLOCK] * len(widths),
        "up_block_types": [UP_BLOCK] * len(widths),
        "mid_block_add_attention": shapes.has(f"{half}.mid_block.attentions"),
    }
    # Shapes do not show which resamplers are spatial. All are taken to be, unless the config says fewer.
    return config | {"spatial_compression_ratio": min(base.get("spatial_compression_ratio", 512), 2 ** sum(resamplers))}


def _from_authors(config: Config) -> Config:
    stages = len(config.get("block_out_channels", HunyuanArch.block_out_channels))
    blocks = {"down_block_types": [DOWN_BLOCK] * stages, "up_block_types": [UP_BLOCK] * stages}
    ratio = config.get("time_compression_ratio", 4)
    return config | blocks | {"_class_name": HunyuanArch.config_class, "temporal_compression_ratio": ratio}


FAMILY = Family(
    name="hunyuan",
    archs=(HunyuanArch,),
    claims=_claims,
    layouts={"ldm": _ldm},
    layout_of=lambda names: "ldm" if ldm.is_in_use(names) else "diffusers",
    infer=_infer,
    comfyui=lambda arch: "ldm",
    foreign_configs={"AutoencoderKLCausal3D": _from_authors},
)
