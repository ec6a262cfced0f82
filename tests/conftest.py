import functools
import gc
import importlib.util
import os
import re
import sys
from importlib.metadata import version
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings
from packaging.version import Version

from tests import malloc

settings.register_profile(
    "vaezoo", derandomize=True, max_examples=10, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("vaezoo")

ROOT = Path(__file__).parent.parent
REFERENCE = Path(os.environ.get("VAEZOO_REFERENCE", ROOT.parent / "shared" / "reference"))
HAS_OLD_TRITON = bool(importlib.util.find_spec("triton")) and Version(version("triton")) < Version("3.6")

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Before Triton is imported, so that its kernels run on CPU tensors.

malloc.start_filling()

if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)
    os.environ["OMP_NUM_THREADS"] = "1"


def pytest_collection_finish():
    gc.freeze()  # Otherwise each full collection walks through torch, diffusers and all the tests.
    gc.set_threshold(20_000)  # Planning makes many small objects, and few of them form cycles.


def pytest_sessionfinish():
    gc.unfreeze()  # Triton reports frozen objects as leaks.


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the tests that are marked slow, and so all tests")


def pytest_collection_modifyitems(config, items):
    for item in items:
        quick = item.get_closest_marker("quick_cases")
        if quick and not re.search(quick.args[0], item.callspec.id):
            item.add_marker(pytest.mark.slow)
    if not config.getoption("--slow"):
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("slow")])
        items[:] = [item for item in items if not item.get_closest_marker("slow")]


def in_a_large_frame(function):
    """CPython keeps frames in chunks of 16 KiB, and maps and unmaps one whenever a call crosses a chunk's end. That is
    an eighth of the time of Dynamo's deep recursion. This frame needs a chunk of 1 MiB, and leaves half to its callees.
    """
    return function()


in_a_large_frame.__code__ = in_a_large_frame.__code__.replace(co_stacksize=1 << 16)


def pytest_runtest_setup(item):
    item.runtest = functools.partial(in_a_large_frame, item.runtest)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    """A test that asks for the Triton backend is skipped on Windows and macOS, and with the Triton of an old torch."""
    from vaezoo._errors import MissingExtraError

    try:
        return (yield)
    except MissingExtraError as error:
        if sys.platform == "linux" or "triton" not in str(error):
            raise
        pytest.skip("Triton is not installed.")
    except RuntimeWarning as warning:
        if not (HAS_OLD_TRITON and "the installed Triton does not load" in str(warning)):
            raise
        pytest.skip("This Triton is too old for the kernels.")


@pytest.fixture(scope="session")
def reference():
    if not (REFERENCE / "golden").is_dir():
        pytest.skip("The reference data is absent. Set VAEZOO_REFERENCE to its folder.")
    return REFERENCE


@pytest.fixture(scope="session")
def synth(reference):
    """The recipe that fills a manifest with stand-in weights."""
    spec = importlib.util.spec_from_file_location("synth", reference / "synth.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@pytest.fixture
def no_grad():
    with torch.no_grad():
        yield


PROCESSORS = {
    "zen-3": "sse2 avx2 sse4a",
    "zen-4": "sse2 avx512_f avx512_bf16 sse4a",
    "ice-lake": "sse2 avx512_f",
    "sapphire-rapids": "sse2 avx512_f avx512_bf16 amx_bf16",
    "graviton-3": "neon bf16",
}


@pytest.fixture
def processor(monkeypatch):
    """Call it with one of PROCESSORS to get that one's kernels, whichever this machine has."""
    from vaezoo._kernels.cpu import processor

    def choose(name):
        described = processor.described_by(dict.fromkeys(PROCESSORS[name].split(), True))
        monkeypatch.setattr(processor, "this_processor", lambda: described)

    return choose


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.fixture
def without_c(monkeypatch):
    """The CPU's kernels are those of a machine without a C compiler."""
    from vaezoo._kernels.cpu.native import library

    monkeypatch.setattr(library, "_loaded", "a test has switched them off")


@pytest.fixture
def c_kernels():
    from vaezoo._kernels.cpu.native import library

    if sys.platform != "linux" and library.current() is None:
        pytest.skip(f"The kernels in C are not used, because {library.why_unavailable()}.")
    assert library.why_unavailable() is None
    return library.current()
