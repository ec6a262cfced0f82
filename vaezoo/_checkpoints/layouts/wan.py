"""The layout of Wan 2.1 and 2.2, which ComfyUI also uses for Qwen-Image."""

from collections.abc import Collection, Iterator

from ..._arch import Arch
from ..mapping import Layout, Pair, count, numbers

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


def _nested(names: Collection[str]) -> Iterator[Pair]:
    """Wan 2.2: a list per stage, whose last entry is the resampler."""
    for half, way in (("encoder", "down"), ("decoder", "up")):
        ours, theirs = f"{half}.{way}_blocks.#", f"{half}.{way}samples.#.{way}samples"
        blocks = count(names, f"{ours}.resnets.#", f"{theirs}.#.residual")
        yield Pair(f"{ours}.{way}sampler", f"{theirs}.{blocks}")
        yield Pair(f"{ours}.resnets", theirs)


def _flat(names: Collection[str]) -> Iterator[Pair]:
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


def wan(names: Collection[str], arch: Arch | None) -> Layout:
    marks = ("*.downsamples.#.downsamples.#", "*.upsamples.#.upsamples.#", "*.down_blocks.#.resnets.#", "*.#.upsampler")
    return [[*_FIXED, *(_nested(names) if count(names, *marks) else _flat(names))], _LEAVES]
