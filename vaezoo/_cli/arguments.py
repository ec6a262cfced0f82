"""The command line."""

import argparse
import math
import re
from pathlib import Path

from .. import __version__

MAX_PIXELS = 100_000_000


def parser() -> argparse.ArgumentParser:
    top = argparse.ArgumentParser(prog="vaezoo", description="The autoencoders of image and video diffusion models.")
    top.add_argument("--version", action="version", version=f"vaezoo {__version__}")
    commands = top.add_subparsers(required=True, metavar="COMMAND")

    def command(name: str, module: str, summary: str) -> argparse.ArgumentParser:
        sub = commands.add_parser(
            name, help=summary, description=summary[0].upper() + summary[1:] + ".", allow_abbrev=False
        )
        sub.set_defaults(module=module)
        if name != "list":
            _model(sub, runs=name != "check")
        return sub

    command("list", "listing", "show the models")

    sub = command(
        "check", "check", "test each backend of this machine against the plain formulas; exit with 1 if one is wrong"
    )
    sub.add_argument("photograph", type=Path, nargs="?", metavar="PHOTOGRAPH", help="default: a bundled one")
    sub.add_argument("--size", type=_count, default=256, metavar="N", help="the side to resize it to (default: 256)")
    sub.add_argument("--json", action="store_true", help="print JSON instead of a table")

    sub = command("roundtrip", "roundtrip", "encode and decode an image, a video or a folder, and measure the loss")
    sub.add_argument("input", type=Path, nargs="?", metavar="INPUT", help="default: a bundled photograph")
    sub.add_argument(
        "-o", "--output", type=Path, help="default: NAME-roundtrip.png or .mp4 here; for a folder, nothing"
    )
    sub.add_argument("--side-by-side", action="store_true", help="write the input beside its reconstruction")
    sub.add_argument("--json", action="store_true", help="print JSON instead of a table")
    _reading(sub)

    sub = command("encode", "encode", "write a latent file for each image and video in a folder")
    sub.add_argument("input", type=Path, metavar="INPUT_DIR")
    sub.add_argument("output", type=Path, metavar="OUTPUT_DIR")
    sizes = sub.add_mutually_exclusive_group()
    sizes.add_argument(
        "--resolution", type=_count, metavar="N", help="resize to about N×N pixels, in buckets by aspect ratio"
    )
    sizes.add_argument("--buckets", type=_sizes, metavar="HxW,...", help="resize to the one nearest in aspect ratio")
    sub.add_argument(
        "--bucket-step", type=_count, default=64, metavar="N", help="sides of --resolution's buckets (default: 64)"
    )
    sub.add_argument(
        "--crop",
        choices=["center", "top", "random", "none"],
        help="what to keep if the shape does not fit; none stretches into a bucket, and else pads "
        "(default: center with buckets, else none)",
    )
    sub.add_argument("--batch-size", type=_count, metavar="N", help="images per pass (default: 8, and 1 on a CPU)")
    sub.add_argument("--workers", type=_count, default=4, metavar="N", help="threads that read files (default: 4)")
    _reading(sub)

    sub = command("decode", "decode", "turn latent files back into pictures and videos")
    sub.add_argument("input", type=Path, metavar="LATENTS", help="a file or a folder")
    sub.add_argument("output", type=Path, metavar="OUTPUT", help="a file or a folder")
    sub.add_argument("--any-model", action="store_true", help="accept latents of other weights, as for a tuned decoder")
    return top


def _model(sub: argparse.ArgumentParser, runs: bool) -> None:
    sub.add_argument("model", metavar="MODEL", help="a name, a hub repo, a file or a folder")
    add = sub.add_argument_group("model").add_argument
    add("--like", metavar="NAME", help="the published model that a lone file is like")
    add("--device", help="default: the best there is")
    add("--dtype", choices=["float32", "bfloat16", "float16"], default="float32", type=_dtype, help="default: float32")
    if runs:
        add("--max-memory", metavar="SIZE", help="bound the working memory, as in 2GiB; the result is the same")
        add("--compile", action="store_true", help="use torch.compile")


def _reading(sub: argparse.ArgumentParser) -> None:
    add = sub.add_argument_group("reading").add_argument
    add("--frames", type=_count, metavar="N", help="take only a video's first N frames")
    add("--fps", type=_rate, help="resample videos to this rate (default: keep every frame)")
    add(
        "--max-pixels",
        type=_count,
        default=MAX_PIXELS,
        metavar="N",
        help="refuse larger pictures (default: %(default)s)",
    )


def _dtype(text: str) -> str:
    return {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}.get(text, text)


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number of at least 1, not {text!r}")
    return int(text)


def _rate(text: str) -> float:
    rate = float(text) if re.fullmatch(r"\d+\.?\d*", text) else math.nan
    if not 0 < rate <= 1000:
        raise argparse.ArgumentTypeError(f"expected frames per second, up to 1000, not {text!r}")
    return rate


def _sizes(text: str) -> list[list[int]]:
    sizes = [[_count(side.strip()) for side in size.split("x")] for size in text.lower().split(",")]
    if any(len(size) != 2 for size in sizes):
        raise argparse.ArgumentTypeError(f"expected sizes such as 512x512,448x576, not {text!r}")
    return sizes
