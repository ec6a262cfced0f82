"""Its layouts, its recogniser, and its sizes from shapes."""

from collections.abc import Mapping

from torch import Tensor

from ..._arch import Arch
from ..family import Family, Names
from ..names import Layout, Pair
from ..wan import checkpoint as wan
from .model import QwenImage21Arch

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


FAMILY = Family(
    name="qwen21",
    archs=(QwenImage21Arch,),
    claims=_claims,
    layouts={"wan": _wan_layout},
    layout_of=wan.layout_of,
    infer=lambda shapes, base: wan.infer(shapes, base) | {"_class_name": QwenImage21Arch.config_class},
    comfyui=lambda arch: "wan",
    outside_halves=wan.FAMILY.outside_halves,
)
