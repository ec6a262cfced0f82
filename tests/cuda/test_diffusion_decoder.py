"""LTX-2.5's diffusion decoder on a GPU."""

import pytest
import torch

import vaezoo
from benchmarks import allocator, rows
from tests.diffusion_decoder import decode, latents, ltx25
from tests.spies import Operations
from tests.zoo import close, loss_of, smallest
from vaezoo._measure import peak_memory

GIB = 1 << 30


@pytest.mark.parametrize(("size", "limit"), [((121, 512, 768), 3), ((121, 1088, 1920), 8)])
def test_a_real_clip_takes_a_few_gibibytes_with_its_noise_and_its_output(size, limit, no_grad):
    with allocator.model(rows.Row("peaks", rows.LTX25, "decode", size, 1)) as (vae, z):
        peak, y = peak_memory(lambda: vae.decode(z), "cuda")
        assert y.shape[2:] == size
        assert peak <= limit * GIB
        assert peak - y.nbytes <= vae.estimate_memory("decode", z.shape)


@pytest.mark.parametrize("backend", ["torch", "triton"])
def test_the_smallest_budget_holds(backend, no_grad):
    row = rows.Row("peaks", rows.LTX25, "decode", (17, 224, 512), 1)
    with allocator.model(row) as (vae, z), vaezoo.backend(backend):
        budget = smallest(vae, "decode", z.shape)
        peak, y = peak_memory(lambda: vae.decode(z, max_memory=budget), "cuda")
    assert peak - y.nbytes <= budget


def test_values_and_gradients_are_the_cpus(quick_backend):
    vae, z = ltx25(decoder_stage_depths=(1,) * 5), latents(2, 3, 1).requires_grad_()
    results = []
    for device in ("cpu", "cuda"):
        y = decode(vae.to(device), z)
        results.append((y.cpu(), torch.autograd.grad(loss_of(y), z)[0] * y.numel()))
    for found, expected in zip(*results[::-1]):
        close(found, expected, 1e-4)


def test_its_triton_kernels_run_in_bfloat16(no_grad):
    windows = {"decoder_stage_kernels": ((1, 1, 1),) * 4, "decoder_stage5_kernel": (1, 3, 5)}
    vae, z = ltx25(**windows, decoder_stage_depths=(1,) * 5).bfloat16(), latents(1, 1, 1)
    expected = decode(vae, z).float()
    with Operations() as seen:
        y = decode(vae.cuda(), z)
    assert seen.names_in("vaezoo").count("window_attention") == 5
    close(y.float().cpu(), expected, 0.05)
    for _ in range(3):  # The last one is replayed.
        assert torch.equal(decode(vae, z), y)
