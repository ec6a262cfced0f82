"""Which build of torch `./run` installs. The machine's tools and pip are stand-ins."""

import os
import subprocess

import pytest

from tests.conftest import ROOT

PYTHON = 'case $1 in -c) exit 1 ;; *) echo "$@" >> "$VAEZOO_VENV/installed.log" ;; esac'


@pytest.mark.parametrize(
    ("driver", "rocm", "choice", "expected"),
    [
        (None, False, "", "torch==2.13.0+cpu"),
        ("580.65.06", False, "", " torch\n"),
        ("570.12", False, "", "driver 580 or newer"),
        (None, True, "", "has ROCm"),
        ("570.12", False, "cpu", "torch==2.13.0+cpu"),
        (None, True, "file:///wheels", "torch --index-url file:///wheels"),
    ],
)
@pytest.mark.skipif(os.name == "nt", reason="Windows does not run shell scripts.")
def test_a_gpu_never_gets_a_build_that_ignores_it_without_a_word(driver, rocm, choice, expected, tmp_path):
    (tmp_path / "bin").mkdir()
    (tmp_path / "installed.log").touch()
    tools = {"python": PYTHON, "uname": "echo Linux", "rocminfo": f"exit {int(not rocm)}"}
    for name, body in (tools | {"nvidia-smi": f"echo {driver}" if driver else "exit 9"}).items():
        (tmp_path / "bin" / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / "bin" / name).chmod(0o755)
    variables = {"PATH": f"{tmp_path}/bin:{os.environ['PATH']}", "VAEZOO_VENV": str(tmp_path), "VAEZOO_TORCH": choice}
    result = subprocess.run([ROOT / "run", "true"], env=os.environ | variables, capture_output=True, text=True)
    installs = "torch" in expected
    assert result.returncode == (0 if installs else 2)
    assert expected in ((tmp_path / "installed.log").read_text() if installs else result.stderr)
