"""The command line. It only parses: the code that uses a value checks its range."""

import argparse
from collections.abc import Callable
from pathlib import Path

from .. import __version__
from ..data._options import CROPS, MAX_PIXELS

PERCEPTUAL = ("dino", "lpips", "none")


def parser() -> argparse.ArgumentParser:
    top = argparse.ArgumentParser(prog="vaezoo", description="The autoencoders of image and video diffusion models.")
    top.add_argument("--version", action="version", version=f"vaezoo {__version__}")
    commands = top.add_subparsers(required=True, metavar="COMMAND")
    for name, module, declare, summary in (
        ("list", "listing", lambda sub: None, "show the models"),
        (
            "check",
            "check",
            _check,
            "test each backend of this machine against the plain formulas; exit with 1 if one is wrong",
        ),
        ("roundtrip", "roundtrip", _roundtrip, "encode and decode an image, a video or a folder, and measure the loss"),
        ("compare", "compare", _compare, "score several models on the same pictures and clips"),
        ("encode", "encode", _encode, "write a latent file for each picture and clip"),
        ("decode", "decode", _decode, "turn latent files back into pictures and videos"),
        ("pack", "pack", _pack, "write a folder of latent files as WebDataset shards"),
        (
            "finetune",
            "finetune",
            _finetune,
            "train a model on a folder of pictures and clips; the same command resumes",
        ),
        ("comfyui", "comfyui", _comfyui, "add the vaezoo node to a ComfyUI installation"),
    ):
        sub = commands.add_parser(
            name, help=summary, description=summary[0].upper() + summary[1:] + ".", allow_abbrev=False
        )
        sub.set_defaults(module=module)
        declare(sub)
        if name not in ("list", "check"):
            _outputs(sub)
    return top


def _comfyui(sub: argparse.ArgumentParser) -> None:
    sub.add_argument("path", type=Path, metavar="PATH", help="ComfyUI's folder, which holds custom_nodes")


def _check(sub: argparse.ArgumentParser) -> None:
    _model(sub, runs=False)
    sub.add_argument("photograph", type=Path, nargs="?", metavar="PHOTOGRAPH", help="default: a bundled one")
    sub.add_argument("--size", type=int, default=256, metavar="N", help="the side to resize it to (default: 256)")
    sub.add_argument("--json", action="store_true", help="print JSON instead of a table")


def _roundtrip(sub: argparse.ArgumentParser) -> None:
    _model(sub)
    sub.add_argument("input", type=Path, nargs="?", metavar="INPUT", help="default: a bundled photograph")
    sub.add_argument(
        "-o",
        "--output",
        type=Path,
        help="default: NAME-roundtrip.png or .mp4 here, numbered if another result has it; for a folder, nothing",
    )
    sub.add_argument("--side-by-side", action="store_true", help="write the input beside its reconstruction")
    sub.add_argument("--json", action="store_true", help="print JSON instead of a table")
    _reading(sub)


def _compare(sub: argparse.ArgumentParser) -> None:
    _model(sub, several=True)
    add = sub.add_argument
    add("--data", type=Path, required=True, metavar="FOLDER", help="the pictures and clips to score them on")
    add("--perceptual", choices=PERCEPTUAL, nargs="?", const="dino", help="also a perceptual distance (alone: dino)")
    add("--json", action="store_true", help="print JSON instead of a table")
    add(
        "-o",
        "--output",
        type=Path,
        metavar="SHEET",
        help="a picture to write, with crops of the worst cases side by side",
    )
    _sizing(sub)
    _reading(sub)


def _encode(sub: argparse.ArgumentParser) -> None:
    _model(sub)
    add = sub.add_argument
    add("input", type=Path, metavar="INPUT_DIR", help="a folder or one file; a.txt is the caption of a.jpg")
    add("output", type=Path, metavar="OUTPUT_DIR")
    add("--flip", action="store_true", help="also store the mirror image's latents; each read picks one")
    add("--mask", action="store_true", help="also store alpha or a-masklabel.png, at the latents' size")
    add("--batch-size", type=int, metavar="N", help="pictures per pass (default: 8, and 1 on a CPU)")
    add("--workers", type=int, default=4, metavar="N", help="threads that read files (default: 4)")
    _sizing(sub)
    add = _reading(sub, several_lengths=True).add_argument
    add("--stride", type=int, metavar="N", help="cut each clip into windows of --frames that start N frames apart")
    add("--min-frames", type=int, metavar="N", help="leave out shorter clips and shorter last windows")
    add("--trim", action="store_true", help="cut down to a valid length, instead of repeating the last frame")


def _decode(sub: argparse.ArgumentParser) -> None:
    _model(sub)
    sub.add_argument("input", type=Path, metavar="LATENTS", help="a file or a folder")
    sub.add_argument("output", type=Path, metavar="OUTPUT", help="a file or a folder")
    sub.add_argument("--any-model", action="store_true", help="accept latents that another encoder wrote")


def _pack(sub: argparse.ArgumentParser) -> None:
    sub.add_argument("latents", type=Path, metavar="LATENTS", help="a folder that vaezoo encode wrote")
    sub.add_argument("output", type=Path, metavar="OUT", help="a folder for latents-000000.tar and so on")
    sub.add_argument("--shard-size", default="1GB", metavar="SIZE", help="default: 1GB")
    sub.add_argument("--shuffle", action="store_true", help="mix the items across the shards, in a fixed order")


def _finetune(sub: argparse.ArgumentParser) -> None:
    add = sub.add_argument
    add("model", metavar="MODEL", help="a name, a hub repo, a file or a folder")
    add("data", type=Path, metavar="DATA", help="a folder of pictures and clips")
    add(
        "out",
        type=Path,
        metavar="OUT",
        help="a folder for model.safetensors, metrics.jsonl, validation.png and state.pt",
    )
    add("--like", metavar="NAME", help="the published model that a lone file is like")
    add(
        "--fresh",
        action="store_true",
        help="start from random weights; MODEL gives only the sizes, and may be a config",
    )
    add("--decoder-only", action="store_true", help="freeze the encoder, so that the latents stay as they are")
    add("--steps", type=int, default=1000, metavar="N", help="raise it to go on with a finished run (default: 1000)")
    add("--lr", type=float, default=1e-5, help="the peak learning rate (default: 1e-5)")
    add("--ema", type=float, metavar="DECAY", help="save and validate an average of the weights, such as with 0.999")
    add("--seed", type=int, default=0)
    add = sub.add_argument_group("data").add_argument
    _exclude(add)
    add("--validation", type=Path, metavar="FOLDER", help="default: every tenth file of DATA, up to 8, is held out")
    add("--batch-size", type=int, default=4, metavar="N", help="pictures, or frames of clips, per pass (default: 4)")
    add("--accumulate", type=int, default=1, metavar="N", help="passes per step and process (default: 1)")
    add("--size", type=int, default=256, metavar="N", help="the side of the crops (default: 256)")
    add("--frames", type=int, metavar="N", help="the length of the clips (default: the least valid one from 9 up)")
    add("--augment", action="store_true", help="vary scale, direction and colour")
    add = sub.add_argument_group("loss").add_argument
    add("--loss", choices=["l1", "l2"], default="l1", help="the error of the pixels (default: l1)")
    add(
        "--kl-weight",
        type=float,
        default=1e-6,
        metavar="WEIGHT",
        help="against that error summed over a sample (default: 1e-6)",
    )
    add("--perceptual", choices=PERCEPTUAL, help="default: dino, or that of the run that is resumed")
    add("--perceptual-weight", type=float, default=0.1, metavar="WEIGHT", help="default: 0.1")
    add(
        "--adversarial",
        type=float,
        default=0.0,
        metavar="WEIGHT",
        help="train against a patch discriminator, such as with 0.1",
    )
    add(
        "--adversarial-start",
        type=int,
        default=0,
        metavar="STEP",
        help="the steps to take before it joins (default: 0)",
    )
    add = sub.add_argument_group("running").add_argument
    add("--device", help="default: the best there is")
    add("--bf16", action="store_true", help="compute in bfloat16, with autocast")
    add(
        "--max-memory",
        metavar="SIZE",
        help="bound the model's activations in both passes, as in 8GiB; the result is the same",
    )
    add("--checkpointing", action="store_true", help="save memory by recomputing activations")
    add("--compile", action="store_true", help="use torch.compile")
    add("--save-every", type=int, default=200, metavar="N", help="steps between saving and validating (default: 200)")
    add("--workers", type=int, default=0, metavar="N", help="processes that read files (default: 0)")


def _model(sub: argparse.ArgumentParser, runs: bool = True, several: bool = False) -> None:
    name, count = ("models", "+") if several else ("model", None)
    sub.add_argument(name, nargs=count, metavar="MODEL", help="a name, a hub repo, a file or a folder")
    add = sub.add_argument_group("model").add_argument
    add("--like", metavar="NAME", help="the published model that a lone file is like")
    add("--device", help="default: the best there is")
    add("--dtype", choices=["float32", "bfloat16", "float16"], default="float32", type=_dtype, help="default: float32")
    if runs:
        add("--max-memory", metavar="SIZE", help="bound the working memory, as in 2GiB; the result is the same")
        add("--compile", action="store_true", help="use torch.compile")
        add(
            "--window", type=_lengths, metavar="LENGTH,STRIDE", help="HunyuanVideo 1's windows in time (default: 16,12)"
        )


def _sizing(sub: argparse.ArgumentParser) -> None:
    group = sub.add_argument_group("sizing")
    either = group.add_mutually_exclusive_group().add_argument
    either(
        "--resolution",
        type=int,
        metavar="N",
        help="resize to about N by N pixels, in buckets by aspect ratio; at most 16384",
    )
    either("--buckets", metavar="HxW,...", help="resize to the one of these that is nearest in aspect ratio")
    group.add_argument(
        "--bucket-step", type=int, default=64, metavar="N", help="sides of --resolution's buckets (default: 64)"
    )
    group.add_argument(
        "--crop",
        choices=CROPS,
        help="what to keep if the shape does not fit; none stretches into a bucket, and else pads "
        "(default: center with buckets, else none)",
    )


def _reading(sub: argparse.ArgumentParser, several_lengths: bool = False) -> argparse._ArgumentGroup:
    group = sub.add_argument_group("reading")
    add = group.add_argument
    _exclude(add)
    if several_lengths:
        add(
            "--frames",
            metavar="N,...",
            help="take a clip's first N frames; of several N, the most that fit",
        )
    else:
        add("--frames", type=int, metavar="N", help="take only a clip's first N frames")
    add("--fps", type=float, help="resample clips to this rate (default: keep every frame)")
    add(
        "--max-pixels",
        type=int,
        default=MAX_PIXELS,
        metavar="N",
        help="refuse larger pictures (default: %(default)s)",
    )
    return group


def _outputs(sub: argparse.ArgumentParser) -> None:
    sub.add_argument("--force", action="store_true", help="replace files that are no earlier result of the same job")


def _exclude(add: Callable[..., object]) -> None:
    add(
        "--exclude", action="append", metavar="PATTERN", help="leave out such files, as with 'masks/*'; may be repeated"
    )


def _lengths(text: str) -> list[int]:
    return [int(part) for part in text.split(",")]


def _dtype(text: str) -> str:
    return {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}.get(text, text)
