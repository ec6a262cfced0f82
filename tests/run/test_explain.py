"""`explain` says what a call then does, and `backend` chooses its kernels."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import vaezoo
from tests.processes import python
from tests.spies import Operations
from tests.zoo import WIDE, close, every_model, latents, small, working_memory


@pytest.mark.parametrize(
    ("backend", "recording", "options", "route", "reason"),
    [
        ("cpu", False, {}, "banded", "cache"),
        ("cpu", True, {}, "whole", "autograd"),
        ("cpu", True, {"wrap": "width"}, "banded", "wrap"),
        ("torch", False, {}, "whole", "launches"),
        ("torch", False, {"max_memory": "1GiB"}, "whole", "fit in max_memory"),
        ("torch", False, {"max_memory": "8MiB"}, "banded", "max_memory"),
    ],
)
def test_the_plan_is_what_runs(backend, recording, options, route, reason):
    vae = small("wan")
    z = latents(vae, None, batch=1, latent=(32, 160))
    with vaezoo.backend(backend), torch.set_grad_enabled(recording):
        with Operations() as explaining:
            plan = vae.explain("decode", z.shape, **options)
        with Operations() as seen:
            vae.decode(z, **options)
        assert plan.peak == vae.estimate_memory("decode", z.shape, **options)
    assert (plan.route, plan.backend, plan.slow_layers) == (route, backend, {})
    assert reason in plan.reason
    assert f"route        {route}" in str(plan)
    assert not explaining.count("convolution") + explaining.count("mm")
    if not recording:  # With autograd, bands are as large as they can be.
        heights = {args[0].shape[-2] for name, args in seen.calls if name in ("silu_", "native_norm")}
        assert (heights <= {32, 64, 128}) == (route == "whole")


@every_model
def test_the_torch_backend_gives_the_same_values_within_its_estimate(kind, no_grad):
    vae = small(kind)
    z = latents(vae, latent=(12, 16))
    with vaezoo.backend("torch"):
        y, measured = vae.decode(z), working_memory(vae, "decode", z)
        assert measured <= vae.estimate_memory("decode", z.shape)
    close(y, vae.decode(z))


@pytest.mark.parametrize("backend", ["torch", "cpu", "triton"])
def test_every_backend_runs_on_the_meta_device(backend, no_grad):
    vae = small("wan", **WIDE["wan"]).to("meta")
    z = latents(vae, latent=(16, 16)).to("meta")
    with vaezoo.backend(backend):
        assert vae.explain("decode", z.shape).backend == backend
        assert vae.decode(z).shape == vae.pixel_shape(z.shape)


def test_a_backend_is_named_for_one_thread_or_by_the_environment(monkeypatch):
    vae = small("kl")

    def chosen():
        return vae.explain("decode", (1, 4, 4, 4)).backend

    with vaezoo.backend("torch"), ThreadPoolExecutor(1) as pool:
        assert (chosen(), pool.submit(chosen).result()) == ("torch", "cpu")
    monkeypatch.setenv("VAEZOO_BACKEND", "torch")
    assert chosen() == "torch"
    with vaezoo.backend("cpu"):
        assert chosen() == "cpu"
    monkeypatch.setenv("VAEZOO_BACKEND", "cuda")
    with pytest.raises(vaezoo.UsageError, match="VAEZOO_BACKEND must be one of torch, cpu, triton"):
        chosen()
    with pytest.raises(vaezoo.UsageError, match="not 'fast'"):
        vaezoo.backend("fast")


IMPORTS = """
import sys, warnings, PIL.Image, torch
def state():
    return PIL.Image.MAX_IMAGE_PIXELS, torch.get_num_threads(), torch.get_rng_state().tolist(), list(warnings.filters)
before = state()
import vaezoo, vaezoo._loading, vaezoo._cli.encode
assert state() == before
assert not {"triton", "torch._dynamo", "diffusers"} & sys.modules.keys()
assert not sys.modules["vaezoo._kernels.cpu.pages"].reuse_band_memory.cache_info().currsize
with vaezoo.backend("triton"):
    try:
        vaezoo.load("demo-vae").decode(torch.zeros(1, 16, 2, 2))
    except vaezoo.VaezooError as error:
        print(error)
"""


@pytest.mark.slow
def test_importing_changes_nothing_and_triton_needs_a_gpu_or_its_interpreter():
    assert "cannot run on the device cpu" in python("-c", IMPORTS, TRITON_INTERPRET=0).stdout
