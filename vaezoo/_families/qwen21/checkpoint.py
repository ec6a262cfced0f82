"""Its layouts, its recogniser, and its sizes from shapes."""

from collections.abc import Mapping

from torch import Tensor

from ..._arch import Arch
from ..family import Family, Names
from ..names import Layout, Pair
from ..shapes import Config, Shapes
from ..wan import checkpoint as wan
from .model import Qwen2DArch, QwenImage21Arch

_CAUSAL_IN_WAN = (
    "*.conv1",
    "*.conv2",
    "*.conv_shortcut",
    "*.time_conv",
    "*.conv_in",
    "*.conv_out",
    "quant_conv",
    "post_quant_conv",
)


def _wan_layout(names: Names, arch: Arch | None) -> Layout:
    """Wan's names, with kernels that are one frame deep."""
    return [*wan.wan_layout(names, arch), [Pair(name, name, rank=5) for name in _CAUSAL_IN_WAN]]


def _claims(tensors: Mapping[str, Tensor]) -> bool:
    kernel = wan.first_kernel(tensors)
    return kernel is not None and (kernel.ndim == 4 or (kernel.ndim == 5 and kernel.shape[2] == 1))


def _infer(shapes: Shapes, base: Config) -> Config:
    config = wan.infer(shapes, base)
    kind = QwenImage21Arch if config["is_residual"] or any(config["temperal_downsample"]) else Qwen2DArch
    return config | {"_class_name": kind.config_class, "image_channels": config["in_channels"]}


FAMILY = Family(
    name="qwen21",
    archs=(QwenImage21Arch, Qwen2DArch),
    claims=_claims,
    layouts={"wan": _wan_layout},
    layout_of=wan.layout_of,
    infer=_infer,
    comfyui=lambda arch: None if isinstance(arch, Qwen2DArch) else "wan",
    outside_halves=wan.FAMILY.outside_halves,
)
