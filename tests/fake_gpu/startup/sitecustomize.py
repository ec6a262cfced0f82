"""Installs the simulator right after a program imports torch or Triton, so that it can set their variables first."""

import importlib
import importlib.machinery
import sys
from pathlib import Path

INSTALLERS = {"torch": ("operators", "graphs"), "triton": ("triton_kernels",)}
"""By library, the simulator's modules that have an `install` for it."""


class AfterImport:
    def find_spec(self, name, path=None, target=None):
        spec = importlib.machinery.PathFinder.find_spec(name, path) if name in INSTALLERS else None
        if spec is None:
            return None
        execute = spec.loader.exec_module

        def execute_and_install(module):
            execute(module)
            for installer in INSTALLERS[name]:
                importlib.import_module(f"tests.fake_gpu.{installer}").install()

        spec.loader.exec_module = execute_and_install
        return spec


# The package is imported now, since the program may put a folder with a `tests` of its own on the path.
sys.path.insert(0, str(Path(__file__).parents[3]))
importlib.import_module("tests.fake_gpu")
sys.path.pop(0)
sys.meta_path.insert(0, AfterImport())
