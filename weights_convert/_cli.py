"""The command line. A subcommand is imported only when it runs, so that `--help` needs no torch."""

import argparse
import importlib
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path

import vaezoo

DTYPES = {
    "fp64": "float64",
    "fp32": "float32",
    "bf16": "bfloat16",
    "fp16": "float16",
    "fp8": "float8_e4m3fn",
    "e5m2": "float8_e5m2",
}


def parser() -> argparse.ArgumentParser:
    top = argparse.ArgumentParser(
        prog="vaezoo-convert", description="Convert, inspect and verify autoencoder checkpoints."
    )
    top.add_argument("--version", action="version", version=f"vaezoo {vaezoo.__version__}")
    commands = top.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, summary: str, *sources: str) -> argparse.ArgumentParser:
        sub = commands.add_parser(
            name, help=summary, description=summary[0].upper() + summary[1:] + ".", allow_abbrev=False
        )
        for source in sources:
            sub.add_argument(source.lower(), metavar=source, help="a file, a folder, a model's name or a hub repo")
        sub.add_argument("--like", metavar="NAME", help="the published model whose latent statistics apply")
        sub.add_argument("--config", type=Path, metavar="JSON", help="settings that the shapes do not show")
        return sub

    sub = command("convert", "write a checkpoint in another layout or dtype", "SRC")
    sub.add_argument("dst", type=Path, metavar="DST", help="a .safetensors or .pth file, or a folder for diffusers")
    sub.add_argument(
        "--to",
        default="diffusers",
        metavar="LAYOUT",
        help="diffusers (the default), comfyui, or the authors', such as ldm or wan",
    )
    sub.add_argument(
        "--dtype", choices=DTYPES.values(), type=lambda name: DTYPES.get(name, name), help="default: as stored"
    )
    sub.add_argument("--ema", action="store_true", help="take the averaged weights of a training checkpoint")
    sub.add_argument("--force", action="store_true", help="overwrite DST")

    sub = command("inspect", "say what a checkpoint is, without reading its weights", "SRC")
    sub.add_argument("--json", action="store_true")

    sub = command("verify", "compare two checkpoints; exit with 1 if they differ, and with 2 on an error", "A", "B")
    sub.add_argument("--tolerance", type=float, default=0.0, help="the largest difference that counts as none")
    return top


def main(argv: Sequence[str] | None = None) -> int:
    args = parser().parse_args(argv)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Failed to initialize NumPy")
            warnings.showwarning = lambda message, *_, **__: print(f"warning: {message}", file=sys.stderr)
            return importlib.import_module(f"{__package__}._{args.command}").run(args)
    except (vaezoo.VaezooError, OSError) as error:
        print(f"vaezoo-convert: error: {error}", file=sys.stderr)
        return 2 if args.command == "verify" else 1
    except KeyboardInterrupt:
        return 130
