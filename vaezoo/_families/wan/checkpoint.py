"""Its layouts, its recogniser, and its sizes from shapes."""

import math
from collections.abc import Iterator, Mapping

from torch import Tensor

from ..._arch import Arch
from ..family import Family, Names
from ..names import Layout, Pair, count, mentions, numbers
from ..shapes import Config, Shapes
from .model import QwenImageArch, WanArch

_FIXED = [
    Pair("quant_conv", "conv1"),
    Pair("post_quant_conv", "conv2"),
    Pair("encoder.conv_in", "encoder.conv1"),
    Pair("decoder.conv_in", "decoder.conv1"),
    Pair("*.mid_block.resnets.0", "*.middle.0"),
    Pair("*.mid_block.attentions.0", "*.middle.1"),
    Pair("*.mid_block.resnets.1", "*.middle.2"),
    Pair("*.norm_out", "*.head.0"),
    Pair("*.conv_out", "*.head.2"),
]
_LEAVES = [
    *(Pair(f"*.#.{ours}", f"*.#.residual.{i}") for ours, i in {"norm1": 0, "conv1": 2, "norm2": 3, "conv2": 6}.items()),
    Pair("*.#.conv_shortcut", "*.#.shortcut"),
]


def _nested(names: Names) -> Iterator[Pair]:
    """Wan 2.2: a list per stage, whose last entry is the resampler."""
    for half, way in (("encoder", "down"), ("decoder", "up")):
        ours, theirs = f"{half}.{way}_blocks.#", f"{half}.{way}samples.#.{way}samples"
        blocks = count(names, f"{ours}.resnets.#", f"{theirs}.#.residual")
        yield Pair(f"{ours}.{way}sampler", f"{theirs}.{blocks}")
        yield Pair(f"{ours}.resnets", theirs)


def _flat(names: Names) -> Iterator[Pair]:
    """Wan 2.1: one list per half. Ours is the same in the encoder."""
    yield Pair("encoder.down_blocks", "encoder.downsamples")
    total = count(names, "decoder.upsamples.#")
    blocks = count(names, "decoder.up_blocks.#.resnets.#") or min(
        numbers(names, "decoder.upsamples.#.resample") or [total]
    )
    for k in range(max(total, count(names, "decoder.up_blocks.#") * (blocks + 1))):
        i, j = divmod(k, blocks + 1)
        yield Pair(
            f"decoder.up_blocks.{i}.{f'resnets.{j}' if j < blocks else 'upsamplers.0'}", f"decoder.upsamples.{k}"
        )


def wan_layout(names: Names, arch: Arch | None) -> Layout:
    marks = ("*.downsamples.#.downsamples.#", "*.upsamples.#.upsamples.#", "*.down_blocks.#.resnets.#", "*.#.upsampler")
    return [[*_FIXED, *(_nested(names) if count(names, *marks) else _flat(names))], _LEAVES]


def first_kernel(tensors: Mapping[str, Tensor]) -> Tensor | None:
    """That of the first residual block, if the tensors have Wan's names in either layout."""
    if not mentions(tensors, r"\.gamma$"):
        return None
    return next((tensors[name] for name in tensors if name.endswith((".residual.2.weight", ".0.conv1.weight"))), None)


def layout_of(names: Names) -> str:
    return "wan" if mentions(names, r"\.middle\.") else "diffusers"


def _claims(tensors: Mapping[str, Tensor]) -> bool:
    kernel = first_kernel(tensors)
    return kernel is not None and kernel.ndim == 5 and kernel.shape[2] > 1


def infer(shapes: Shapes, base: Config) -> Config:
    residual = shapes.has("encoder.down_blocks.0.resnets") or shapes.has("decoder.up_blocks.0.upsampler")
    config = shapes.channels() | {"is_residual": residual, "attn_scales": []}
    config["z_dim"] = config.pop("latent_channels")
    if shapes.halves == ["decoder"]:
        widths, depth = shapes.widths("decoder"), shapes.depth("decoder")
        resampler, unit = "upsampler" if residual else "upsamplers.0", math.gcd(*widths)
        flags = [shapes.has(f"{stage}.{resampler}.time_conv") for stage in shapes.stages("decoder")[-2::-1]]
    elif residual:
        widths, depth, unit = shapes.widths("encoder"), shapes.depth("encoder"), shapes.size("encoder.conv_in")
        flags = [shapes.has(f"{stage}.downsampler.time_conv") for stage in shapes.stages("encoder")[:-1]]
    else:
        flat, unit = "encoder.down_blocks", shapes.size("encoder.conv_in")
        ends, attending = (numbers(shapes.tensors, f"{flat}.#.{part}") for part in ("resample", "to_qkv"))
        starts = [0, *(end + 1 for end in ends)]
        widths = [shapes.size(f"{flat}.{start}.conv2") for start in starts]
        depth = sum(k < min(ends, default=math.inf) for k in numbers(shapes.tensors, f"{flat}.#.conv2"))
        flags = [shapes.has(f"{flat}.{end}.time_conv") for end in ends]
        config["attn_scales"] = [2.0**-i for i, start in enumerate(starts) if start + 1 in attending]
    multiples = [max(1, width // unit) for width in widths]
    decoder_unit = shapes.widths("decoder")[0] // multiples[0] if "decoder" in shapes.halves else unit
    # Wan 2.2 folds 2×2 patches of 3 or 4 channels.
    patch = base.get("patch_size") or (2 if config["in_channels"] in (12, 16) and residual else None)
    config |= {
        "base_dim": unit,
        "decoder_base_dim": None if decoder_unit == unit else decoder_unit,
        "dim_mult": multiples,
        "num_res_blocks": depth,
        "temperal_downsample": flags,
        "patch_size": patch,
        "scale_factor_spatial": (patch or 1) * 2 ** len(flags),
        "scale_factor_temporal": 2 ** sum(flags),
        "input_channels": config["in_channels"],
    }
    simple = not residual and decoder_unit == unit and config["in_channels"] == config["out_channels"]
    qwen = simple and base.get("_class_name") == "AutoencoderKLQwenImage"
    return config | {"_class_name": "AutoencoderKLQwenImage" if qwen else "AutoencoderKLWan"}


FAMILY = Family(
    name="wan",
    archs=(WanArch, QwenImageArch),
    claims=_claims,
    layouts={"wan": wan_layout},
    layout_of=layout_of,
    infer=infer,
    comfyui=lambda arch: "wan",
    outside_halves=("quant_conv", "post_quant_conv", "conv1", "conv2"),
)
