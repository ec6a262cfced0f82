"""The names of latent-diffusion, which several families' original layouts are derived from."""

from collections.abc import Collection, Iterator

from .names import Pair, count, mentions

SHORTCUT = Pair("*.conv_shortcut", "*.nin_shortcut")
NORM_OUT = Pair("*.conv_norm_out", "*.norm_out")
ATTENTION_MAPS = ("to_q", "to_k", "to_v", "to_out.0")


def blocks(names: Collection[str], reverse_decoder: bool = True) -> Iterator[Pair]:
    """The original counts the decoder's levels from the image side, unless told otherwise.

    We count in running order.
    """
    levels = count(names, "decoder.up.#", "decoder.up_blocks.#")
    stages = [
        (f"decoder.up_blocks.{i}", f"decoder.up.{levels - 1 - i if reverse_decoder else i}", "up")
        for i in range(levels)
    ]
    for ours, theirs, way in [("encoder.down_blocks.#", "encoder.down.#", "down"), *stages]:
        yield Pair(f"{ours}.resnets", f"{theirs}.block")
        yield Pair(f"{ours}.attentions", f"{theirs}.attn")
        yield Pair(f"{ours}.{way}samplers.0", f"{theirs}.{way}sample")
    yield Pair("*.mid_block.resnets.0", "*.mid.block_1")
    yield Pair("*.mid_block.attentions.0", "*.mid.attn_1")
    yield Pair("*.mid_block.resnets.1", "*.mid.block_2")


def attention(rank: int) -> list[Pair]:
    """Our linear layers are their pointwise convolutions, whose weights have `rank` axes."""
    maps = zip(ATTENTION_MAPS, ("q", "k", "v", "proj_out"))
    norm = Pair("*.attentions.#.group_norm", "*.attentions.#.norm")
    return [norm, *(Pair(f"*.attentions.#.{ours}", f"*.attentions.#.{theirs}", rank) for ours, theirs in maps)]


def is_in_use(names: Collection[str]) -> bool:
    return mentions(names, r"\.mid\.")
