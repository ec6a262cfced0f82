"""Activation checkpointing changes memory, and nothing else."""

import pytest
import torch

import vaezoo
from tests.spies import peak_of_live_tensors
from tests.zoo import (
    CAUSAL,
    close,
    every_causal,
    every_family,
    every_model,
    gradients,
    latents,
    lengthened,
    loss_of,
    on,
    pixels,
    same_gradients,
    settled,
    small,
)


def with_and_without(vae, run, **options):
    """The loss and gradients of `run()`, which returns the loss and the other tensors that get gradients."""
    found = []
    for enabled in (False, True):
        vae.set_checkpointing(enabled, **options).zero_grad()
        torch.manual_seed(0)
        loss, leaves = run()
        loss.backward()
        found.append((loss.detach(), gradients(vae), {name: leaf.grad for name, leaf in leaves.items()}))
    (loss, weights, inputs), plain = found[1], found[0]
    close(loss, plain[0], 1e-6)
    same_gradients(inputs, plain[2], 1e-5)
    if plain[1]:
        same_gradients(weights, plain[1], 1e-5)
    return weights


@every_model
@pytest.mark.parametrize("frames", [1, 25])
def test_loss_and_gradients_are_the_same(kind, frames):
    vae = small(kind, **({"dropout": 0.2} if kind == "wan" else {})).train()

    def run():
        x = pixels(vae, frames, latent=(2, 3)).requires_grad_()
        return loss_of(*vae(x, sample_posterior=True)), {"x": x}

    assert with_and_without(vae, run).keys() == dict(vae.named_parameters()).keys()


@every_causal
@pytest.mark.parametrize("offload", [False, True])
def test_a_cache_passed_in_gets_its_gradients(kind, offload):
    vae = small(kind)
    z = latents(vae, settled(vae) + 4, latent=(2, 3))
    with torch.no_grad():
        _, start = vae.decode_step(z[:, :, :-4], {})

    def run():
        cache = {key: tensor.clone().requires_grad_() for key, tensor in start.items()}
        return loss_of(vae.decode_step(z[:, :, -4:], cache, last=kind.startswith("ltx"))[0]), {
            key: t for key, t in cache.items() if t.numel()
        }

    with_and_without(vae, run, offload=offload)


@every_family
@pytest.mark.quick_cases("kl")
def test_a_frozen_decoder_passes_gradients_in_less_memory(kind):
    vae, peaks = small(kind, **({"num_decoder_blocks": (3, 3, 1)} if kind == "taesd" else {})).requires_grad_(False), []

    def run():
        z = latents(vae, 9, batch=1, latent=(8, 8)).requires_grad_()
        return loss_of(vae.decode(z, clamp=False)), {"z": z}

    with_and_without(vae, run)
    for enabled in (False, True):
        vae.set_checkpointing(enabled)
        # Of tensors. At these widths, the allocator's peak is mostly one convolution's workspace either way.
        peaks.append(peak_of_live_tensors(lambda: run()[0].backward()))
    assert peaks[1] < peaks[0]


@pytest.mark.parametrize("name", ["wan2.1-vae", "cogvideox-5b-vae"])
@pytest.mark.slow
def test_a_full_size_decoder_keeps_under_a_quarter_on_33_frames(name):
    vae, peaks = vaezoo.create(name, device="meta"), []
    z = torch.empty(vae.latent_shape((1, 3, 33, 480, 720)), device="meta", requires_grad=True)
    for enabled in (False, True):
        vae.set_checkpointing(enabled).zero_grad()
        peaks.append(peak_of_live_tensors(lambda: vae.decode(z).square().mean().backward()))
    assert peaks[1] <= peaks[0] / 4


@on(*(kind for kind in CAUSAL if not small(kind).arch.tiled))
def test_wrapped_passes_are_checkpointed_by_chunk(kind):
    vae = small(kind)

    def run():
        z = latents(vae, latent=(2, 3)).requires_grad_()
        return loss_of(vae.decode(z, wrap="both", size=(15, 7, 9))), {"z": z}

    with_and_without(vae, run)


def test_batch_norm_statistics_are_updated_once():
    plain, checkpointed = (small("dc-bn", decoder_norm_types="batch_norm").train() for _ in range(2))
    for vae in (plain, checkpointed.set_checkpointing(True)):
        loss_of(*vae(pixels(vae))).backward()
    torch.testing.assert_close(checkpointed.state_dict(), plain.state_dict())
    assert plain.decoder.up_blocks[1][1].norm.num_batches_tracked == 1


def test_cogvideox_takes_a_pixel_loss_on_two_wide_latent_frames():
    vae = vaezoo.create("cogvideox-5b-vae", device="meta").set_checkpointing(True)
    z = torch.empty(1, 16, 2, 34, 60, device="meta", requires_grad=True)
    y = vae.decode(z)
    y.square().mean().backward()
    assert (y.shape, z.grad.shape) == ((1, 3, 8, 272, 480), z.shape)


@every_causal
def test_offloading_takes_every_chunk_border(kind, monkeypatch):
    packed = []

    class Spy(torch.autograd.graph.save_on_cpu):
        def __init__(self, *args):
            super().__init__(*args)
            pack = self.pack_hook
            self.pack_hook = lambda tensor: packed.append(tensor) or pack(tensor)

    monkeypatch.setattr(torch.autograd.graph, "save_on_cpu", Spy)
    vae = small(kind).set_checkpointing(True, offload=True)
    _, cache = vae.decode_step(latents(vae, lengthened(vae, 2)), {})
    vae.decode_step(latents(vae, lengthened(vae, 2, first=False)), cache)
    assert {id(tensor) for tensor in cache.values() if tensor.numel()} <= {id(tensor) for tensor in packed}


@every_causal
def test_detaching_the_cache_truncates_backpropagation(kind):
    vae = small(kind)
    first, second = (latents(vae, n).requires_grad_() for n in (settled(vae), lengthened(vae, 2, first=False)))
    _, cache = vae.decode_step(first, {})
    loss_of(vae.decode_step(second, {key: tensor.detach() for key, tensor in cache.items()})[0]).backward()
    assert first.grad is None
    loss_of(vae.decode_step(second, cache)[0]).backward()
    assert first.grad.abs().max() > 0


@on("kl", "wan")
def test_the_callers_checkpoint_is_recomputed_on_the_backend_of_its_forward_pass(kind):
    vae = small(kind)
    z = latents(vae, 3).requires_grad_()
    expected = torch.autograd.grad(loss_of(vae.decode(z)), z)[0]
    with vaezoo.backend("torch"):
        y = torch.utils.checkpoint.checkpoint(vae.decode, z, use_reentrant=False)
    close(torch.autograd.grad(loss_of(y), z)[0], expected)


@on("kl", "wan")
def test_the_callers_hooks_see_no_tensor_of_the_planners_dry_run(kind):
    vae, devices = small(kind), set()
    with torch.autograd.graph.saved_tensors_hooks(lambda saved: devices.add(saved.device.type) or saved, lambda x: x):
        vae.decode(latents(vae, 3), max_memory="1GiB")
    assert devices == {"cpu"}
