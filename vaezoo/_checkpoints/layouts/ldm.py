"""The layout of latent-diffusion, and those derived from it: Black Forest Labs' and CogVideoX's SAT."""

from collections.abc import Collection, Iterator

from ..._arch import Arch
from ..mapping import Layout, Pair, count

_SHORTCUT = Pair("*.conv_shortcut", "*.nin_shortcut")
_MAPS = ("to_q", "to_k", "to_v", "to_out.0")
_ATTENTION = [
    Pair("*.attentions.#.group_norm", "*.attentions.#.norm"),
    *(Pair(f"*.attentions.#.{o}", f"*.attentions.#.{t}", True) for o, t in zip(_MAPS, ("q", "k", "v", "proj_out"))),
]
OLD_ATTENTION = [
    Pair(f"*.attentions.#.{ours}", f"*.attentions.#.{old}")
    for ours, old in zip(_MAPS, ("query", "key", "value", "proj_attn"))
]


def _blocks(names: Collection[str]) -> Iterator[Pair]:
    # The original counts the decoder's levels from the image side; we count in running order.
    levels = count(names, "decoder.up.#", "decoder.up_blocks.#")
    stages = [(f"decoder.up_blocks.{i}", f"decoder.up.{levels - 1 - i}", "up") for i in range(levels)]
    for ours, theirs, way in [("encoder.down_blocks.#", "encoder.down.#", "down"), *stages]:
        yield Pair(f"{ours}.resnets", f"{theirs}.block")
        yield Pair(f"{ours}.attentions", f"{theirs}.attn")
        yield Pair(f"{ours}.{way}samplers.0", f"{theirs}.{way}sample")
    yield Pair("*.mid_block.resnets.0", "*.mid.block_1")
    yield Pair("*.mid_block.attentions.0", "*.mid.attn_1")
    yield Pair("*.mid_block.resnets.1", "*.mid.block_2")


def ldm(names: Collection[str], arch: Arch | None) -> Layout:
    return [[*_blocks(names), Pair("*.conv_norm_out", "*.norm_out")], [_SHORTCUT, *_ATTENTION]]


def bfl(names: Collection[str], arch: Arch | None) -> Layout:
    nested = [Pair("quant_conv", "encoder.quant_conv"), Pair("post_quant_conv", "decoder.post_quant_conv")]
    return [nested, *ldm(names, arch)]


def sat(names: Collection[str], arch: Arch | None) -> Layout:
    return [list(_blocks(names)), [_SHORTCUT]]
