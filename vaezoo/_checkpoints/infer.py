"""Reads a config from the shapes of tensors with our names. What shapes cannot show is left to the caller's base."""

import math
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

from .._arch import MAX_LAYERS, MAX_STAGES
from .._errors import CheckpointError
from .._families.cogvideox import model as cogvideox
from .._families.kl import model as kl
from .mapping import count, numbers

Config = dict[str, Any]
_STAGES = {"encoder": "encoder.down_blocks", "decoder": "decoder.up_blocks"}


class Shapes:
    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        self.tensors = tensors
        self.halves = [half for half in _STAGES if self.has(half)]

    def has(self, module: str) -> bool:
        return any(name.startswith(module + ".") for name in self.tensors)

    def size(self, module: str, axis: int = 0) -> int:
        """Of the module's weight."""
        tensor = self.tensors.get(f"{module}.weight")
        if tensor is None:
            raise CheckpointError(f"is missing the tensor {module}.weight")
        if tensor.ndim <= axis or not tensor.numel():
            raise CheckpointError(f"{module}.weight is misshapen: {tuple(tensor.shape)}")
        return tensor.shape[axis]

    def count(self, start: str, limit: int = MAX_LAYERS + 2) -> int:
        total = count(self.tensors, start)
        if total > limit:
            raise CheckpointError(
                f"has a surplus tensor: it numbers {start} up to {total - 1}, and the limit is {limit}"
            )
        return total

    def stages(self, half: str) -> list[str]:
        return [f"{_STAGES[half]}.{i}" for i in range(max(1, self.count(f"{_STAGES[half]}.#", MAX_STAGES)))]

    def widths(self, half: str, suffix: str = "") -> list[int]:
        """Of the stages of residual blocks, finest first."""
        widths = [self.size(f"{stage}.resnets.0.conv2{suffix}") for stage in self.stages(half)]
        return widths if half == "encoder" else widths[::-1]

    def depth(self, half: str) -> int:
        """Residual blocks per encoder stage. The decoder has one more."""
        return self.count(f"{_STAGES[half]}.#.resnets.#") - (half == "decoder")

    def channels(self, suffix: str = "", moments: int = 2) -> Config:
        encodes, decodes = (half in self.halves for half in _STAGES)
        inputs = self.size(f"encoder.conv_in{suffix}", 1) if encodes else self.size(f"decoder.conv_out{suffix}")
        outputs = self.size(f"decoder.conv_out{suffix}") if decodes else inputs
        latents = (
            self.size(f"decoder.conv_in{suffix}", 1) if decodes else self.size(f"encoder.conv_out{suffix}") // moments
        )
        return {"in_channels": inputs, "out_channels": outputs, "latent_channels": latents}

    def quant_convs(self) -> Config:
        pairs = {"encoder": "quant_conv", "decoder": "post_quant_conv"}
        present = {half: self.has(pairs[half]) for half in self.halves}
        return {f"use_{name}": present.get(half, all(present.values())) for half, name in pairs.items()}


def _kl(shapes: Shapes, base: Config) -> Config:
    first, last = shapes.halves[0], shapes.halves[-1]
    widths, depth = shapes.widths(first), shapes.depth(first)
    config = shapes.channels() | shapes.quant_convs()
    config |= {
        "block_out_channels": widths,
        "layers_per_block": depth,
        "decoder_block_out_channels": None if shapes.widths(last) == widths else shapes.widths(last),
        "decoder_layers_per_block": None if shapes.depth(last) == depth else shapes.depth(last),
        "mid_block_add_attention": any(shapes.has(f"{half}.mid_block.attentions") for half in shapes.halves),
    }
    for half, key, kinds in (
        ("encoder", "down_block_types", kl.DOWN_BLOCKS),
        ("decoder", "up_block_types", kl.UP_BLOCKS),
    ):
        config[key] = [kinds[shapes.has(f"{_STAGES[half]}.{i}.attentions")] for i in range(len(widths))]
    if (statistics := shapes.tensors.get("bn.running_mean")) is not None:
        area = statistics.numel() // max(1, config["latent_channels"])
        fits = math.prod(base.get("patch_size", (2, 2))) == area
        return config | {"_class_name": "AutoencoderKLFlux2"} | ({} if fits else {"patch_size": [math.isqrt(area)] * 2})
    return config | {"_class_name": base.get("_class_name", "AutoencoderKL")}


def _cogvideox(shapes: Shapes, base: Config) -> Config:
    widths = shapes.widths(shapes.halves[0], ".conv")
    return (shapes.channels(".conv") | shapes.quant_convs()) | {
        "_class_name": "AutoencoderKLCogVideoX",
        "block_out_channels": widths,
        "layers_per_block": shapes.depth(shapes.halves[0]),
        "down_block_types": [cogvideox.DOWN_BLOCK] * len(widths),
        "up_block_types": [cogvideox.UP_BLOCK] * len(widths),
    }


def _wan(shapes: Shapes, base: Config) -> Config:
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


def _dc(shapes: Shapes, base: Config) -> Config:
    config: Config = {"_class_name": "AutoencoderDC"}
    for half in _STAGES:
        found = _dc_half(shapes, half if half in shapes.halves else shapes.halves[0])
        config |= {f"{half}_{key}": value for key, value in found.items()}
    encodes, decodes = (half in shapes.halves for half in _STAGES)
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


_FAMILIES: dict[str, Callable[[Shapes, Config], Config]] = {"kl": _kl, "wan": _wan, "cogvideox": _cogvideox, "dc": _dc}


def infer(family: str, tensors: Mapping[str, Tensor], base: Config) -> Config:
    """`base` with all that the shapes show written over it."""
    shapes = Shapes(tensors)
    if not shapes.halves:
        raise CheckpointError("holds neither an encoder nor a decoder")
    return base | _FAMILIES[family](shapes, base)
