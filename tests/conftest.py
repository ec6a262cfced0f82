import importlib.util
import os
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

settings.register_profile(
    "vaezoo", derandomize=True, max_examples=10, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("vaezoo")

ROOT = Path(__file__).parent.parent
REFERENCE = Path(os.environ.get("VAEZOO_REFERENCE", ROOT.parent / "shared" / "reference"))

if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)
    os.environ["OMP_NUM_THREADS"] = "1"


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
