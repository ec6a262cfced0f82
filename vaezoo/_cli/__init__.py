"""The `vaezoo` command. Only the chosen subcommand is imported, so that `--help` and `list` need no torch."""

import importlib
import os
import sys
import warnings
from collections.abc import Sequence

from .._errors import VaezooError, missing_extra
from .arguments import parser

_EXTRAS = {"PIL": ("pillow numpy", "image"), "numpy": ("pillow numpy", "image"), "av": ("av", "video")}


def main(argv: Sequence[str] | None = None) -> int:
    args = parser().parse_args(argv)
    warnings.filterwarnings("ignore", "Failed to initialize NumPy")  # The missing extra gets its own message.
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # torch's profiler, which measures peaks, logs each start and stop.
    try:
        return importlib.import_module(f"{__name__}.{args.module}").run(args)
    except ModuleNotFoundError as error:
        package = (error.name or "").partition(".")[0]
        if package not in _EXTRAS:
            raise
        problem: Exception = missing_extra(*_EXTRAS[package])
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except (VaezooError, OSError) as error:
        problem = error
    except KeyboardInterrupt:
        return 130
    print(f"vaezoo: error: {problem}", file=sys.stderr)
    return 1
