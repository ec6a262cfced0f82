"""Whatever a device or Triton refuses costs speed, and never the call."""

import copy
import os

import pytest
import torch

import vaezoo
from benchmarks import rows
from tests.cuda.test_memory import GIB, latents_of, published
from tests.processes import python
from tests.zoo import close, latents, least
from vaezoo._kernels import devices

pytestmark = pytest.mark.usefixtures("no_grad")
SAME_AS_THE_CPU = """
import torch
from tests.spies import Operations
from tests.zoo import close, latents, least
torch.set_grad_enabled(False)
vae = least("wan")
z = latents(vae, 3)
expected = vae.decode(z)
with Operations() as seen:
    close(vae.cuda().half().decode(z).float().cpu(), expected, 1e-2)
"""


def once_past(share, action):
    """A `vaezoo.progress` that calls `action` once, when that share of the call is done."""
    actions = [action]

    def report(done, total):
        if done >= share * total and actions:
            actions.pop()()

    return vaezoo.progress(report)


def whole_result(vae, z, how):
    if how == "decode":
        return vae.decode(z)
    return torch.cat(list(vae.decode_stream(z if how == "stream" else z.split(2, 2))), 2)


@pytest.mark.each_allocator
@pytest.mark.parametrize("how", ["decode", "stream", "steps"])
def test_a_second_attempt_gives_each_frame_once(how, quick_backend):
    vae, failures = least("wan").cuda(), []
    z = latents(vae, 4, batch=1, latent=(4, 4)).cuda()
    expected = vae.decode(z)

    def run_out_of_memory():
        failures.append(1)
        torch.empty(1 << 42, dtype=torch.uint8, device="cuda")

    with once_past(0.4, run_out_of_memory):
        close(whole_result(vae, z, how), expected, 1e-4)
    assert failures == [1]


@pytest.mark.each_allocator
@pytest.mark.parametrize("how", ["decode", "stream"])
def test_memory_that_vanishes_during_a_call_costs_a_leaner_plan(how, dry, leave_free):
    vae = published(rows.WAN21)
    z = latents_of(vae, 17, 480, 832)
    assert vae.explain("decode", z.shape).route == "whole"
    with once_past(0.5, lambda: leave_free(GIB // 2)):
        assert whole_result(vae, z, how).shape == (1, 3, 17, 480, 832)
    assert vae.explain("decode", z.shape).route == "banded"


def test_the_second_attempt_has_the_memory_of_the_first(simulator, dry, leave_free):
    vae = published(rows.WAN21)
    z = latents_of(vae, 17, 480, 832)
    vae.decode(z)
    before = simulator.launches()
    with once_past(0.5, lambda: leave_free(GIB // 2)):  # The first attempt holds its cache, of 2 GiB.
        vae.decode(z)
    with_retry = simulator.launches() - before
    vae.decode(z)
    planned = simulator.launches() - before - with_retry
    assert vae.explain("decode", z.shape).route == "banded"
    assert with_retry < 2 * planned


def test_a_call_that_no_plan_fits_raises_the_devices_error(dry, leave_free):
    vae = published(rows.FLUX)
    z = latents_of(vae, 1024, 1024)
    leave_free(GIB // 32)
    with pytest.raises(torch.OutOfMemoryError):
        vae.decode(z)


def test_a_plain_runtime_error_is_retried_only_if_it_is_a_lack_of_memory(quick_backend):
    vae = least("wan").cuda()
    z = latents(vae)
    expected = vae.decode(z)

    def failing_once(message):
        def fail():
            raise RuntimeError(message)

        return once_past(0.5, fail)

    with failing_once("MPS backend out of memory"):
        close(vae.decode(z), expected)
    with failing_once("something else"), pytest.raises(RuntimeError, match="something else"):
        vae.decode(z)


def test_a_device_that_hides_its_free_memory_works(simulator, quick_backend):
    cpu = least("wan")
    gpu, z = copy.deepcopy(cpu).cuda(), latents(cpu)
    with simulator.hiding_free_memory():
        with pytest.raises(RuntimeError):
            torch.cuda.mem_get_info()
        assert devices.free_memory(gpu.device) is devices.total_memory(gpu.device) is None
        close(gpu.decode(z).cpu(), cpu.decode(z), 1e-4)


@pytest.mark.parametrize("how", ["decode", "stream"])
def test_a_kernel_that_fails_in_a_replay_gives_way(how, monkeypatch):
    import triton

    from vaezoo._kernels.triton import self_check

    def refuse(metadata):
        raise RuntimeError("The driver refuses.")

    monkeypatch.setattr(self_check, "_failures", {})
    vae = least("wan").cuda()
    z = latents(vae, 3, batch=1, latent=(2, 2))
    expected = [whole_result(vae, z, how) for _ in range(2)][-1]
    with (
        triton.knobs.runtime.scope(),
        pytest.warns(RuntimeWarning, match="slower torch backend.*driver refuses"),
        once_past(0.5, lambda: setattr(triton.knobs.runtime, "launch_enter_hook", refuse)),
    ):
        close(whole_result(vae, z, how), expected, 1e-4)
    assert vae.explain("decode", z.shape).backend == "torch"


@pytest.mark.slow
def test_a_triton_that_is_too_old_gives_way():
    too_old = "import triton\ndel triton.knobs\n"  # Triton 3.3 has no such module.
    result = python("-c", too_old + SAME_AS_THE_CPU + "print(vae.explain('decode', z.shape))")
    assert "the backend is torch because the installed Triton does not load" in result.stdout
    assert result.stderr.count("vaezoo uses the slower torch backend") == 1


@pytest.mark.slow
def test_an_old_cudnn_gets_no_3d_convolution(simulator):
    ranks = "print({args[1].ndim for name, args in seen.calls if name == 'convolution'})"
    assert python("-c", SAME_AS_THE_CPU + ranks, FAKE_GPU_CUDNN=91002, VAEZOO_BACKEND="torch").stdout == "{4}\n"


@pytest.mark.slow
def test_the_allocator_that_comfyui_chooses_serves_too():
    allocator = {"PYTORCH_CUDA_ALLOC_CONF": "backend:cudaMallocAsync"}
    folder = os.path.dirname(__file__)
    result = python("-m", "pytest", folder, "--slow", "-m", "each_allocator", "-p", "no:cacheprovider", **allocator)
    assert " passed" in result.stdout


@pytest.mark.each_allocator
def test_the_allocator_is_the_one_that_was_asked_for():
    is_async = "cudaMallocAsync" in os.environ.get("PYTORCH_CUDA_ALLOC_CONF", "")
    assert torch.cuda.get_allocator_backend() == ("cudaMallocAsync" if is_async else "native")
