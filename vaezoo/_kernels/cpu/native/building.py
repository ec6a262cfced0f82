"""Compiles `kernels.c` for this processor, once, into the user's cache."""

import hashlib
import os
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

SOURCE = Path(__file__).with_name("kernels.c")
FLAGS = ("-O2", "-ftree-vectorize", "-ffp-contract=fast", "-fno-math-errno", "-shared", "-fPIC")
THIS_PROCESSOR = ("-march=native",)
MOST_SECONDS = 120


class UnavailableError(Exception):
    """The kernels cannot be used here. The message says why, and follows the word "because"."""


def built(target: Sequence[str] = THIS_PROCESSOR) -> Path:
    """The shared library for the compiler's flags `target`. Several processes may ask for it at once."""
    command = [*_compiler(), *target, *FLAGS]
    # The compiler's macros name its version and each feature of the processor, so machines can share a home folder.
    macros = _run([*command, "-E", "-dM", "-x", "c", os.devnull])
    identity = b"\0".join([SOURCE.read_bytes(), shlex.join(command).encode(), *sorted(macros.splitlines())])
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "vaezoo"
    library = folder / f"kernels-{hashlib.sha256(identity).hexdigest()[:24]}.so"
    checksum = library.with_suffix(".sha256")
    if library.exists() and checksum.exists() and checksum.read_bytes() == _digest(library):
        return library  # Loading a damaged library would kill the process, and not raise.
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        new_library, new_checksum = Path(scratch, "library"), Path(scratch, "checksum")
        _run([*command, str(SOURCE), "-o", str(new_library)])
        new_checksum.write_bytes(_digest(new_library))
        new_library.replace(library)
        new_checksum.replace(checksum)
    return library


def _digest(file: Path) -> bytes:
    return hashlib.sha256(file.read_bytes()).hexdigest().encode()


def _compiler() -> list[str]:
    if named := shlex.split(os.environ.get("CC", "")):
        return named
    for name in ("cc", "gcc", "clang"):
        if shutil.which(name):
            return [name]
    raise UnavailableError("no C compiler is installed")


def _run(command: list[str]) -> bytes:
    result = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=MOST_SECONDS)
    if result.returncode:
        complaint = " ".join(result.stderr.decode(errors="replace").split())[:200]
        raise UnavailableError(f"the C compiler {command[0]} failed ({complaint or f'status {result.returncode}'})")
    return result.stdout
