"""Its layouts, its recogniser, and its sizes from shapes."""

from collections.abc import Mapping

from torch import Tensor

from ..._arch import Arch
from .. import ldm
from ..family import Family, Names
from ..names import Layout, mentions, norms_of_residual_blocks
from ..shapes import Config, Shapes
from .model import DOWN_BLOCK, UP_BLOCK, CogVideoXArch


def _sat(names: Names, arch: Arch | None) -> Layout:
    return [list(ldm.blocks(names)), [ldm.SHORTCUT]]


def _claims(tensors: Mapping[str, Tensor]) -> bool:
    """Its blocks' norms have weights, unlike LTX's.

    Its resamplers are 2-D and it never attends, unlike HunyuanVideo.
    """
    kernels = [name for name, tensor in tensors.items() if tensor.ndim == 5]
    normed = mentions(norms_of_residual_blocks(tensors), r"\.norm1\.(weight|norm_layer\.)")
    others = mentions(tensors, r"\.att(n_1|entions)\.|\.conv_norm_out\.") or mentions(kernels, r"(up|down)sample")
    return mentions(kernels, r"conv1\.conv\.") and normed and not others


def _infer(shapes: Shapes, base: Config) -> Config:
    widths = shapes.widths(shapes.halves[0], ".conv")
    return (shapes.channels(".conv") | shapes.quant_convs()) | {
        "_class_name": "AutoencoderKLCogVideoX",
        "block_out_channels": widths,
        "layers_per_block": shapes.depth(shapes.halves[0]),
        "down_block_types": [DOWN_BLOCK] * len(widths),
        "up_block_types": [UP_BLOCK] * len(widths),
    }


FAMILY = Family(
    name="cogvideox",
    archs=(CogVideoXArch,),
    claims=_claims,
    layouts={"sat": _sat},
    layout_of=lambda names: "sat" if ldm.is_in_use(names) else "diffusers",
    infer=_infer,
    comfyui=lambda arch: "diffusers",
)
