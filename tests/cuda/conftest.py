"""These tests need CUDA: a real device, or the simulated one of `./run --fake-gpu`."""

import gc

import pytest
import torch

import vaezoo
from tests import fake_gpu, malloc
from vaezoo._kernels.select import select


@pytest.fixture(autouse=True)
def cuda():
    if not torch.cuda.is_available():
        pytest.skip("needs a CUDA device, or ./run --fake-gpu")
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield
        with vaezoo.backend("triton"):
            assert select(torch.device("cuda", 0), torch.float32).caveat == "", "The test fell back from Triton."
    gc.collect()
    torch.cuda.empty_cache()


@pytest.fixture
def simulator():
    if not fake_gpu.is_active():
        pytest.skip("needs the simulated GPU")
    return fake_gpu


@pytest.fixture
def quick_backend(monkeypatch):
    """For tests of values. The simulator interprets Triton's kernels, which is slow, so there they take `torch`."""
    if fake_gpu.is_active():
        monkeypatch.setenv("VAEZOO_BACKEND", "torch")


@pytest.fixture
def dry():
    """For tests of memory and launches, which read no value."""
    with fake_gpu.dry(), malloc.without_filling():
        yield


@pytest.fixture
def without_cudnn():
    with torch.backends.cudnn.flags(enabled=False):
        yield


@pytest.fixture
def leave_free():
    """Call it with a number of bytes, and the rest of the card is taken until the test ends."""
    held = []

    def leave(size):
        torch.cuda.empty_cache()
        free = torch.cuda.mem_get_info()[0]
        if free < size:
            pytest.skip("The card is too small.")
        held.append(torch.empty(free - int(size), dtype=torch.uint8, device="cuda"))

    yield leave
    held.clear()
