"""Running programs as a user does."""

import os
import subprocess
import sys

from tests.conftest import ROOT


def command(*args, processes=None):
    launcher = [
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        f"--nproc-per-node={processes}",
    ]
    return [sys.executable, *(launcher if processes else []), *map(str, args)]


def environment(**extra):
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))  # The simulated GPU is on it.
    return os.environ | {"PYTHONPATH": path, "OMP_NUM_THREADS": "1"} | {k: str(v) for k, v in extra.items()}


def python(*args, processes=None, expect=0, cwd=ROOT, **variables):
    result = subprocess.run(
        command(*args, processes=processes),
        cwd=cwd,
        env=environment(**variables),
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert result.returncode == expect, result.stdout[-2000:] + result.stderr[-6000:]
    return result
