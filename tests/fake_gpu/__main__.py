"""`python -m tests.fake_gpu COMMAND [ARGUMENT...]` runs a command and its child processes on the simulator."""

import os
import sys
from pathlib import Path

from .build import built_driver

HERE = Path(__file__).parent


def prepended(variable, *paths):
    return os.pathsep.join([*map(str, paths), *filter(None, [os.environ.get(variable)])])


def main():
    if len(sys.argv) < 2:
        sys.exit("usage: python -m tests.fake_gpu COMMAND [ARGUMENT...]")
    driver = built_driver()
    environment = os.environ | {
        "FAKE_GPU": "1",
        "LD_PRELOAD": prepended("LD_PRELOAD", driver),
        "LD_LIBRARY_PATH": prepended("LD_LIBRARY_PATH", driver.parent),
        "PATH": prepended("PATH", Path(sys.executable).parent),
        "PYTHONPATH": prepended("PYTHONPATH", HERE / "startup"),
        "TRITON_LIBCUDA_PATH": str(driver.parent),
        "TRITON_INTERPRET": "0",
    }
    try:
        os.execvpe(sys.argv[1], sys.argv[1:], environment)
    except OSError as error:
        sys.exit(f"Cannot run {sys.argv[1]}: {error.strerror}.")


main()
