"""A pass whose backward pass runs it again holds on to no more than autograd would."""

import gc
import tracemalloc
import weakref

import pytest
import torch

import vaezoo
from tests.zoo import close, latents, least, small


def stream_of_chunks(vae, z):
    return vae.decode_stream(iter(z.split(1, 2)))


@pytest.mark.parametrize(
    ("stream", "is_hooked"),
    [
        (vaezoo.Autoencoder.decode_stream, False),
        pytest.param(stream_of_chunks, False, marks=pytest.mark.slow),
        pytest.param(stream_of_chunks, True, marks=pytest.mark.slow),
    ],
)
def test_a_stream_keeps_few_python_objects_for_each_frame(stream, is_hooked):
    vae = least("wan")
    if is_hooked:
        vae.decoder.conv_in.register_forward_hook(lambda *_: None)
    with vaezoo.backend("torch"):
        pieces = stream(vae, latents(vae, 30, batch=1, latent=(1, 1)))
    for _ in range(8):
        next(pieces)
    sizes = []
    tracemalloc.start()
    try:
        for count in (2, 16):
            assert all(next(pieces).requires_grad for _ in range(count))
            gc.collect()
            sizes.append(tracemalloc.get_traced_memory()[0])
    finally:
        tracemalloc.stop()
    assert (sizes[1] - sizes[0]) / 16 < 5000


def swept_call(vae, z, cache):
    return vae.decode(z, max_memory=vae.estimate_memory("decode", z.shape, "1GiB"))


def swept_step(vae, z, cache):
    return vae.decode_step(z, cache, max_memory=vae.estimate_memory("decode", z.shape, "1GiB"))[0]


def streamed(vae, z, cache):
    return torch.cat(list(vae.decode_stream(z)), 2)


@pytest.mark.filterwarnings("ignore:max_memory is")
@pytest.mark.parametrize("run", [swept_call, swept_step, streamed])
@pytest.mark.quick_cases("step")
def test_a_backward_pass_frees_the_input_and_the_cache_unless_it_retains_the_graph(run):
    vae = least("wan")
    z = latents(vae, 2, batch=1, latent=(8, 8))
    with torch.no_grad():
        cache = vae.decode_step(z[:, :, :1], {})[1]
    storages = [weakref.ref(tensor.untyped_storage()) for tensor in (z, *cache.values())]
    loss = run(vae, z, cache).sum()
    del z, cache
    loss.backward(retain_graph=True)
    assert storages[0]() is not None
    loss.backward()
    assert not any(storage() for storage in storages)
    with pytest.raises(vaezoo.UsageError, match="a second time"):
        loss.backward()


def test_each_piece_of_a_stream_may_have_a_backward_pass_of_its_own():
    vae = least("wan").double().requires_grad_(False)
    z = latents(vae, 3, batch=1, latent=(2, 2)).double().requires_grad_()
    (expected,) = torch.autograd.grad(vae.decode(z).sum(), z)
    for collect in (iter, list):
        z.grad = None
        for piece in collect(vae.decode_stream(z)):
            piece.sum().backward()
        close(z.grad, expected, 1e-10)


def test_packing_keeps_the_parameters_of_a_model_that_was_made_for_inference():
    with torch.inference_mode():
        vae = small("kl").prepack()
        weights, z = list(vae.parameters()), latents(vae)
        with vaezoo.backend("torch"):
            before = [vae.decode(z) for _ in range(3)][-1]
            assert all(now is was for now, was in zip(vae.parameters(), weights, strict=True))
            vae.decoder.conv_out.weight[:, 1:].mul_(2)
            after = vae.decode(z)
        assert (after - before).abs().max() > 0.01
        close(after, vae.prepack(False).decode(z), 1e-4)
