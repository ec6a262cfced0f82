"""Its one layout, its recogniser, and its sizes from shapes."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from ..family import Family
from ..in_comfyui import InComfyUI
from ..names import mentions
from ..shapes import Config, Shapes
from .model import SeedVRArch


def _claims(tensors: Mapping[str, Tensor]) -> bool:
    """KL's names, with 3-D kernels."""
    kernels = (name for name, tensor in tensors.items() if tensor.ndim == 5)
    return mentions(kernels, r"\.mid_block\.resnets\.0\.conv1\.weight$") and mentions(tensors, r"\.group_norm\.")


def _infer(shapes: Shapes, base: Config) -> Config:
    half = shapes.halves[0]
    if half == "encoder":
        samplers = [f"{stage}.downsamplers.0.conv" for stage in shapes.stages(half)[:-1]]
        temporal = sum(shapes.size(conv, 2) > 1 for conv in samplers)
    else:
        samplers = [f"{stage}.upsamplers.0.upscale_conv" for stage in shapes.stages(half)[:-1]]
        temporal = sum(shapes.size(conv) > 4 * shapes.size(conv, 1) for conv in samplers)
    sizes = {"block_out_channels": shapes.widths(half), "layers_per_block": shapes.depth(half)}
    return shapes.channels() | sizes | {"_class_name": SeedVRArch.config_class, "temporal_scale_num": temporal}


class _InComfyUI(InComfyUI):
    """ComfyUI's inner model takes scaled latents, but gives raw ones, which the outer object scales."""

    def to_ours(self, vae: Any, z: Tensor) -> Tensor:
        return vae.denormalize(z)


FAMILY = Family(
    name="seedvr",
    archs=(SeedVRArch,),
    claims=_claims,
    layouts={"seedvr": lambda names, arch: []},  # Our names are the authors'.
    layout_of=lambda names: "seedvr",
    infer=_infer,
    comfyui=lambda arch: "seedvr",
    in_comfyui=_InComfyUI,
    outside_halves=(),
)
