"""On a GPU: the CPU's values, within budgets, and offloading that really moves things."""

import copy

import pytest
import torch

import vaezoo
from tests.zoo import (
    close,
    every_causal,
    every_family,
    every_model,
    gradients,
    latents,
    loss_of,
    pixels,
    same_gradients,
    small,
    smallest,
)
from vaezoo._measure import peak_memory

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


@pytest.fixture(autouse=True)
def full_float32(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


@every_model
def test_values_and_gradients_are_the_cpus(kind):
    cpu = small(kind)
    gpu, x = copy.deepcopy(cpu).cuda().set_checkpointing(True, offload=True), pixels(cpu)
    with torch.no_grad():
        close(gpu(x, output_device="cpu")[0], cpu(x)[0], 1e-4)
    for vae in (cpu, gpu):
        loss_of(*vae(x)).backward()
    same_gradients({name: grad.cpu() for name, grad in gradients(gpu).items()}, gradients(cpu), 1e-3)


@every_family
def test_a_budget_holds(kind, no_grad):
    vae = small(kind).cuda()
    z = latents(vae, batch=1, latent=(128, 128)).cuda()
    plain, budget = vae.decode(z), 2 * smallest(vae, "decode", z.shape)
    peak, y = peak_memory(lambda: vae.decode(z, max_memory=budget), "cuda")
    close(y, plain, 1e-4)
    assert peak - y.nbytes <= budget


@every_causal
def test_offloaded_borders_leave_the_gpu(kind):
    vae = small(kind).cuda()
    z = latents(vae, 41, batch=1, latent=(32, 32)).cuda()
    kept, offloaded = (
        peak_memory(lambda on=on: vae.set_checkpointing(True, offload=on).decode(z).sum().backward(), "cuda")[0]
        for on in (False, True)
    )
    assert offloaded < kept


def test_eight_large_images_decode_at_once(no_grad):
    vae = vaezoo.create("flux1-vae", device="cuda", dtype=torch.bfloat16)
    assert vae.decode(latents(vae, batch=8, latent=(128, 128))).isfinite().all()


@every_causal
def test_a_decoding_step_is_captured_in_a_cuda_graph(kind, no_grad):
    vae = small(kind).cuda().bfloat16()
    z = latents(vae, 7).cuda().bfloat16()
    cache, chunk = vae.decode_step(z[:, :, :3], {})[1], z[:, :, 3:5].clone()
    vae.decode_step(chunk, cache)  # Compiles and checks the kernels.
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y, _ = vae.decode_step(chunk, cache)
    chunk.copy_(z[:, :, 5:])
    graph.replay()
    close(y, vae.decode_step(z[:, :, 5:], cache)[0])


@every_model
def test_no_default_call_waits_for_the_device(kind, no_grad):
    vae = small(kind).cuda().bfloat16()
    x = pixels(vae).cuda()
    vae(x)
    torch.cuda.set_sync_debug_mode("error")
    try:
        assert vae(x)[0].shape == x.shape
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_normalising_waits_for_nothing(no_grad):
    vae = small("wan").cuda()
    z = latents(vae).cuda()
    vae.normalize(z)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        restored = vae.denormalize(vae.normalize(z))
    graph.replay()
    close(restored, z)


def test_a_model_compiled_with_cuda_graphs_keeps_its_results_and_its_cache(no_grad):
    vae = small("wan").cuda()
    z = latents(vae, 6).cuda()
    expected = vae.decode(z)
    vae.compile(mode="reduce-overhead")
    for y in [vae.decode(z) for _ in range(4)]:
        close(y, expected, 1e-4)


@every_family
def test_a_budget_holds_in_both_passes(kind):
    vae = small(kind).cuda().requires_grad_(False)
    z = latents(vae, batch=1, latent=(64, 64)).cuda().requires_grad_()
    budget, grad = 2 * smallest(vae, "decode", z.shape, backward=True), torch.ones_like(vae.decode(z))
    expected = torch.autograd.grad(vae.decode(z), z, grad)[0]
    peak, (found,) = peak_memory(lambda: torch.autograd.grad(vae.decode(z, max_memory=budget), z, grad), "cuda")
    close(found, expected, 1e-3)
    assert peak - grad.nbytes - z.nbytes <= budget


def test_a_call_fits_in_the_share_of_memory_that_the_process_may_use(no_grad):
    vae = vaezoo.create("qwen-image-vae", device="cuda", dtype=torch.bfloat16)
    z = latents(vae, None, batch=1, latent=(256, 256)).cuda()
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + 2**30) / torch.cuda.mem_get_info()[1])
    try:
        assert vae.decode(z).isfinite().all()
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
