"""On CUDA, every call gives the CPU's values and gradients."""

import contextlib
import copy
import functools

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import vaezoo
from tests import fake_gpu
from tests.spies import Operations
from tests.zoo import (
    close,
    every_causal,
    every_family,
    every_model,
    gradients,
    latents,
    least,
    lengthened,
    loss_of,
    on,
    pixels,
    same_gradients,
    settled,
    small,
    smallest,
)
from vaezoo._run import execute

two_cards = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two cards")


def gradients_on_cpu(vae):
    return {name: grad.cpu() for name, grad in gradients(vae).items()}


def assert_like_the_cpu(kind, device):
    cpu = small(kind)
    gpu, x = copy.deepcopy(cpu).to(device).set_checkpointing(True, offload=True), pixels(cpu)
    with torch.no_grad():
        close(gpu(x, output_device="cpu")[0], cpu(x)[0], 1e-4)
    for vae in (cpu, gpu):
        loss_of(*vae(x)).backward()
    same_gradients(gradients_on_cpu(gpu), gradients(cpu), 1e-3)


@every_model
def test_values_and_gradients_are_the_cpus(kind, quick_backend):
    assert_like_the_cpu(kind, "cuda")


@every_family
def test_a_budget_changes_no_value_and_no_gradient(kind, quick_backend):
    vae = small(kind).cuda().requires_grad_(False)
    z = latents(vae, 3, batch=1, latent=(12, 8)).cuda().requires_grad_()
    plain, grad = vae.decode(z), z.new_ones(vae.pixel_shape(z.shape))
    close(vae.decode(z.detach(), max_memory=smallest(vae, "decode", z.shape)), plain, 1e-4)
    y = vae.decode(z, max_memory=smallest(vae, "decode", z.shape, backward=True))
    close(*(torch.autograd.grad(result, z, grad)[0] for result in (y, plain)), 1e-3)


def test_bands_through_triton_give_the_cpus_values(no_grad):
    cpu = least("kl")
    gpu, z = copy.deepcopy(cpu).cuda(), latents(cpu, batch=1, latent=(4, 4))
    assert gpu.explain("decode", z.shape, wrap="both").route == "banded"
    close(gpu.decode(z, wrap="both").cpu(), cpu.decode(z, wrap="both"), 1e-4)


@on("kl", "wan", "hunyuan15", "dc")
def test_values_and_gradients_without_cudnn(kind, without_cudnn):
    assert_like_the_cpu(kind, "cuda")


@two_cards
@pytest.mark.each_allocator
def test_values_and_gradients_on_the_second_card(quick_backend):
    assert_like_the_cpu("wan", "cuda:1")
    assert torch.cuda.current_device() == 0


@pytest.fixture
def steps(monkeypatch):
    """Gets an entry whenever the network's Python runs on a chunk, instead of a tape."""
    noted, step = [], execute._step
    monkeypatch.setattr(execute, "_step", lambda *arguments: noted.append(1) or step(*arguments))
    return noted


@pytest.mark.parametrize(
    ("kind", "device", "autocast"),
    [
        pytest.param("kl", "cuda:0", None, marks=pytest.mark.each_allocator),
        ("wan", "cuda:0", None),
        pytest.param("wan", "cuda:1", None, marks=two_cards),
        ("dc", "cuda:0", torch.float16),
    ],
)
def test_a_third_call_is_replayed_through_triton(kind, device, autocast, steps, no_grad):
    cpu = least(kind)
    gpu = copy.deepcopy(cpu).to(device)
    for seed in range(3):
        z = latents(cpu, 3, batch=1, latent=(2, 3), seed=seed)
        expected = cpu.decode(z)
        steps.clear()
        with torch.autocast("cuda", autocast, enabled=autocast is not None):
            close(gpu.decode(z.to(device)).float().cpu(), expected, 1e-2 if autocast else 1e-4)
    assert not steps
    assert gpu.explain("decode", z.shape).backend == "triton"


def test_a_small_map_is_copied_instead_of_a_heavy_weight(no_grad):
    cpu = small("taesd", decoder_block_out_channels=(192,) * 3)
    gpu, z = copy.deepcopy(cpu).cuda(), latents(cpu, batch=1, latent=(2, 2))
    with Operations() as seen:
        close(gpu.decode(z.cuda()).cpu(), cpu.decode(z), 1e-4)
    heavy = [args[1] for name, args in seen.calls if name == "convolution" and args[1].is_cuda and len(args[1]) == 192]
    assert {weight.data_ptr() for weight in heavy[1:]} <= {weight.data_ptr() for weight in gpu.parameters()}
    assert len(heavy) > 1


@every_causal
def test_a_cache_may_be_parked_on_the_cpu(kind, quick_backend, no_grad):
    vae = small(kind).cuda()
    first, second = (latents(vae, n).cuda() for n in (settled(vae), lengthened(vae, 2, first=False)))
    cache = vae.decode_step(first, {})[1]
    parked = {key: entry.cpu() for key, entry in cache.items()}
    y, following = vae.decode_step(second, parked)
    close(y, vae.decode_step(second, cache)[0])
    assert {entry.device.type for entry in parked.values()} == {"cpu"}
    assert {entry.device.type for entry in following.values() if entry.numel()} == {"cuda"}


def test_a_parked_cache_serves_triton_and_the_encoder(no_grad):
    cpu = least("wan")
    gpu, x = copy.deepcopy(cpu).cuda(), pixels(cpu, 5, batch=1, latent=(2, 2))
    cache = cpu.encode_step(x[:, :, :2], {})[1]
    close(gpu.encode_step(x[:, :, 2:], cache)[0].mean.cpu(), cpu.encode_step(x[:, :, 2:], cache)[0].mean, 1e-4)


@on("kl", "wan")
@pytest.mark.parametrize("backend", [None, "torch"])
def test_the_callers_checkpoint_gives_plain_gradients_in_the_first_call(kind, backend):
    cpu = small(kind)
    gpu, z = copy.deepcopy(cpu).cuda(), latents(cpu, 3, batch=1, latent=(2, 3))
    decode = functools.partial(gpu.decode, max_memory="1GiB")  # With a budget, the planner counts the backward pass.
    with vaezoo.backend(backend) if backend else contextlib.nullcontext():
        loss_of(checkpoint(decode, z.cuda(), use_reentrant=False)).backward()
    loss_of(cpu.decode(z)).backward()
    same_gradients(gradients_on_cpu(gpu), gradients(cpu), 1e-3)


@every_causal
def test_a_decoding_step_is_captured_in_a_cuda_graph(kind, quick_backend, no_grad):
    vae = small(kind).cuda().bfloat16()
    start, length = settled(vae), lengthened(vae, 2, first=False)
    head, chunk, later = latents(vae, start + 2 * length).cuda().bfloat16().split([start, length, length], 2)
    cache, chunk = vae.decode_step(head, {})[1], chunk.clone()
    vae.decode_step(chunk, cache)  # Compiles and checks the kernels.
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y, _ = vae.decode_step(chunk, cache)
    chunk.copy_(later)
    graph.replay()
    assert y.numel()
    close(y, vae.decode_step(later, cache)[0])


@every_model
def test_no_default_call_waits_for_the_device(kind, dry, no_grad):
    vae = small(kind).cuda().bfloat16()
    x = fake_gpu.without_values(pixels(vae).cuda())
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


@pytest.mark.slow
def test_a_model_compiled_with_cuda_graphs_keeps_its_results_and_its_cache(quick_backend, no_grad):
    vae = least("wan").cuda()
    inputs = [latents(vae, 4, seed=seed).cuda() for seed in range(4)]
    expected = [vae.decode(z) for z in inputs]
    # Inductor's kernels do not run on the simulator.
    vae.compile(backend="cudagraphs") if fake_gpu.is_active() else vae.compile(mode="reduce-overhead")
    for y, wanted in zip([vae.decode(z) for z in inputs], expected):
        close(y, wanted, 1e-4)
