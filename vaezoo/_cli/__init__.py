"""The `vaezoo` command. Only the chosen subcommand is imported, so that `--help` and `list` need no torch."""

import importlib
import os
import sys
import warnings
from collections.abc import Sequence

from .._errors import VaezooError, naming_missing_extras
from .arguments import parser
from .report import printable


def main(argv: Sequence[str] | None = None) -> int:
    args = parser().parse_args(argv)
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # torch's profiler, which measures peaks, logs each start and stop.
    try:
        with naming_missing_extras(), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Failed to initialize NumPy")  # The missing extra gets its own message.
            warnings.showwarning = lambda message, *_, **__: print(printable(f"warning: {message}"), file=sys.stderr)
            return importlib.import_module(f"{__name__}.{args.module}").run(args)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except (VaezooError, OSError) as error:
        problem: Exception = error
    except KeyboardInterrupt:
        return 130
    print(printable(f"vaezoo: error: {problem}"), file=sys.stderr)
    return 1
