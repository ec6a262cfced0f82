"""Its layouts, its recogniser, and its sizes from shapes."""

from typing import Any

from ..._arch import Arch
from ..family import Family, Names
from ..names import Layout, Pair, mentions, numbers
from ..shapes import STAGES, Config, Shapes
from .model import DCArch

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
    Pair(("*.#.attn.to_q", "*.#.attn.to_k", "*.#.attn.to_v"), f"{_CONTEXT}.qkv.conv", rank=4),
    Pair("*.#.attn.to_qkv_multiscale.#.proj_in", f"{_CONTEXT}.aggreg.#.0"),
    Pair("*.#.attn.to_qkv_multiscale.#.proj_out", f"{_CONTEXT}.aggreg.#.1"),
    Pair("*.#.attn.to_out", f"{_CONTEXT}.proj.conv", rank=4),
    Pair("*.#.attn.norm_out", f"{_CONTEXT}.proj.norm"),
    Pair("*.#.conv_out.conv_inverted", f"{_LOCAL}.inverted_conv.conv"),
    Pair("*.#.conv_out.conv_depth", f"{_LOCAL}.depth_conv.conv"),
    Pair("*.#.conv_out.conv_point", f"{_LOCAL}.point_conv.conv"),
    Pair("*.#.conv_out.norm", f"{_LOCAL}.point_conv.norm"),
]


def _efficientvit(names: Names, arch: Arch | None) -> Layout:
    wrapped = Pair("*.#.conv", "*.#.main.conv.conv")
    strided = Pair("encoder.down_blocks.#.#.conv", "encoder.down_blocks.#.#.main.conv")
    return [_BLOCKS, [*_LEAVES, *([strided, wrapped] if getattr(arch, "strided", False) else [wrapped, strided])]]


def _dc_half(shapes: Shapes, half: str) -> Config:
    rows: list[tuple[Any, ...]] = []
    for stage in shapes.stages(half):
        blocks = numbers(shapes.tensors, f"{stage}.#.conv1", f"{stage}.#.attn")
        block = f"{stage}.{min(blocks, default=0)}"
        if not blocks and not rows and len(shapes.stages(half)) > 1:
            rows.append((0, 0, "ResBlock", [], None))
            continue
        attends = shapes.has(f"{block}.attn")
        width = shapes.size(f"{block}.attn.to_out" if attends else f"{block}.conv1")
        scales = f"{block}.attn.to_qkv_multiscale"
        kernels = [shapes.size(f"{scales}.{s}.proj_in", 2) for s in range(shapes.count(f"{scales}.#"))]
        batch = f"{block}.{'attn.norm_out' if attends else 'norm'}.running_mean" in shapes.tensors
        kind = "EfficientViTBlock" if attends else "ResBlock"
        rows.append((width, len(blocks), kind, kernels, "batch_norm" if batch else "rms_norm"))
    if not rows[0][1]:  # An empty stage has no tensors, and its width and norm have no effect.
        rows[0] = (max(1, rows[1][0] // 2), 0, "ResBlock", [], rows[1][4])
    keys = ("block_out_channels", "layers_per_block", "block_types", "qkv_multiscales", "norm_types")
    return dict(zip(keys, zip(*rows)))


def _infer(shapes: Shapes, base: Config) -> Config:
    config: Config = {"_class_name": "AutoencoderDC"}
    for half in STAGES:
        found = _dc_half(shapes, half if half in shapes.halves else shapes.halves[0])
        config |= {f"{half}_{key}": value for key, value in found.items()}
    encodes, decodes = (half in shapes.halves for half in STAGES)
    if encodes:
        widths, layers = config["encoder_block_out_channels"], config["encoder_layers_per_block"]
        config["in_channels"] = shapes.size("encoder.conv_in" if layers[0] else "encoder.conv_in.conv", 1)
        config["latent_channels"] = shapes.size("encoder.conv_out")
        if len(widths) > 1:
            first = f"encoder.down_blocks.0.{layers[0]}.conv" if layers[0] else "encoder.conv_in.conv"
            config["downsample_block_type"] = "Conv" if shapes.size(first) == widths[1] else "pixel_unshuffle"
    if decodes:
        widths, layers = config["decoder_block_out_channels"], config["decoder_layers_per_block"]
        config["latent_channels"] = shapes.size("decoder.conv_in", 1)
        head = shapes.size("decoder.conv_out" if layers[0] else "decoder.conv_out.conv")
        nearest = head % 4 != 0 or head == config.get("in_channels")
        if len(widths) > 1 and layers[-2]:
            nearest = shapes.size(f"decoder.up_blocks.{len(widths) - 2}.0.conv") == widths[-2]
        config["upsample_block_type"] = "interpolate" if nearest else "pixel_shuffle"
        config.setdefault("in_channels", head if layers[0] or nearest else head // 4)
    for name, tensor in shapes.tensors.items():
        if name.endswith("proj_out.weight") and tensor.ndim == 4:
            config["attention_head_dim"] = tensor.shape[1]
    given = base.get("decoder_act_fns")
    if not isinstance(given, str) and len(given or ()) != len(config["decoder_norm_types"]):
        # As published: ReLU goes with batch norm.
        config["decoder_act_fns"] = ["relu" if n == "batch_norm" else "silu" for n in config["decoder_norm_types"]]
    return config


FAMILY = Family(
    name="dc",
    archs=(DCArch,),
    claims=lambda tensors: mentions(tensors, r"\.op_list\.|(up|down)_blocks\.\d+\.\d+\."),
    layouts={"efficientvit": _efficientvit},
    layout_of=lambda names: "efficientvit" if mentions(names, r"\.op_list\.") else "diffusers",
    infer=_infer,
    comfyui=None,
    outside_halves=(),
)
