"""The layout of DC-AE in EfficientViT."""

from collections.abc import Collection

from ..._arch import Arch
from ..mapping import Layout, Pair

_BLOCKS = [
    Pair("encoder.conv_in", "encoder.project_in.conv"),
    Pair("encoder.down_blocks.#.#", "encoder.stages.#.op_list.#"),
    Pair("encoder.conv_out", "encoder.project_out.main.op_list.0.conv"),
    Pair("decoder.conv_in", "decoder.project_in.main.conv"),
    Pair("decoder.up_blocks.#.#", "decoder.stages.#.op_list.#"),
    Pair("decoder.norm_out", "decoder.project_out.op_list.0"),
    Pair("decoder.conv_out", "decoder.project_out.op_list.2.conv"),
]
_CONTEXT, _LOCAL = "*.#.context_module.main", "*.#.local_module.main"
_LEAVES = [
    Pair("*.#.conv1", "*.#.main.conv1.conv"),
    Pair("*.#.conv2", "*.#.main.conv2.conv"),
    Pair("*.#.norm", "*.#.main.conv2.norm"),
    Pair(("*.#.attn.to_q", "*.#.attn.to_k", "*.#.attn.to_v"), f"{_CONTEXT}.qkv.conv", pointwise=True),
    Pair("*.#.attn.to_qkv_multiscale.#.proj_in", f"{_CONTEXT}.aggreg.#.0"),
    Pair("*.#.attn.to_qkv_multiscale.#.proj_out", f"{_CONTEXT}.aggreg.#.1"),
    Pair("*.#.attn.to_out", f"{_CONTEXT}.proj.conv", pointwise=True),
    Pair("*.#.attn.norm_out", f"{_CONTEXT}.proj.norm"),
    Pair("*.#.conv_out.conv_inverted", f"{_LOCAL}.inverted_conv.conv"),
    Pair("*.#.conv_out.conv_depth", f"{_LOCAL}.depth_conv.conv"),
    Pair("*.#.conv_out.conv_point", f"{_LOCAL}.point_conv.conv"),
    Pair("*.#.conv_out.norm", f"{_LOCAL}.point_conv.norm"),
]


def efficientvit(names: Collection[str], arch: Arch | None) -> Layout:
    wrapped = Pair("*.#.conv", "*.#.main.conv.conv")
    strided = Pair("encoder.down_blocks.#.#.conv", "encoder.down_blocks.#.#.main.conv")
    return [_BLOCKS, [*_LEAVES, *([strided, wrapped] if getattr(arch, "strided", False) else [wrapped, strided])]]
