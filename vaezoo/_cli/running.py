"""What the commands that run a model on files share."""

import sys
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tqdm import tqdm

from .._kernels.cpu.pages import keep_freed_memory
from .._loading import BOTH_HALVES
from ..data._codec import Codec
from .report import failure

MODEL_OPTIONS = ("like", "device", "dtype", "max_memory", "compile", "window")
SIZING_OPTIONS = ("resolution", "buckets", "bucket_step", "crop")
READING_OPTIONS = ("frames", "fps", "max_pixels")


def picked(args: Namespace, *names: str) -> dict[str, Any]:
    return {name: getattr(args, name) for name in names}


def open_model(args: Namespace, model: str, halves: Sequence[str] = BOTH_HALVES, fingerprints: bool = False) -> Codec:
    keep_freed_memory()
    return Codec(model, halves, **picked(args, *MODEL_OPTIONS), fingerprints=fingerprints)


def print_failure(path: Path, cause: str) -> None:
    tqdm.write(failure(path, cause), sys.stderr)
