"""The swap-in under each kind of offloading, with weights that really move between the CPU and the card."""

import pytest
import torch
from accelerate import cpu_offload, cpu_offload_with_hook
from diffusers.hooks import apply_group_offloading

from tests.swap_in.pairs import decoded, encoded, every_model, kinds, pair, short_latents
from tests.zoo import close, pixels

pytestmark = pytest.mark.usefixtures("no_grad")
CARD = torch.device("cuda")
"""As diffusers documents it: without an index."""
BY_BLOCK = {"offload_type": "block_level", "num_blocks_per_group": 1}
OFFLOADERS = {
    "model": lambda vae, folder: cpu_offload_with_hook(vae, CARD),
    "sequential": lambda vae, folder: cpu_offload(vae, CARD, offload_buffers=True),
    "leaves": lambda vae, folder: vae.enable_group_offload(CARD, offload_type="leaf_level"),
    "leaves with a stream": lambda vae, folder: vae.enable_group_offload(
        CARD, offload_type="leaf_level", use_stream=True
    ),
    "blocks": lambda vae, folder: vae.enable_group_offload(CARD, **BY_BLOCK),
    "blocks with a stream": lambda vae, folder: vae.enable_group_offload(CARD, use_stream=True, **BY_BLOCK),
    "blocks on disk": lambda vae, folder: vae.enable_group_offload(CARD, offload_to_disk_path=str(folder), **BY_BLOCK),
    "blocks by the function": lambda vae, folder: apply_group_offloading(vae, CARD, use_stream=True, **BY_BLOCK),
}


def assert_offloaded_like_the_cpu(kind, how, folder, **sizes):
    mine, theirs = pair(kind)
    x, z = pixels(mine, 5, **sizes), short_latents(mine, **sizes)
    names = set(mine.state_dict())
    OFFLOADERS[how](mine, folder)
    for _ in range(2):  # With a stream, the first call finds the order of the layers, and the second prefetches.
        for call, given in ((encoded, x), (decoded, z)):
            result = call(mine, given.cuda())
            assert result.is_cuda
            close(result.cpu(), call(theirs, given), 1e-4)
    assert how == "model" or not any(weight.is_cuda for weight in mine.decoder.parameters())
    assert set(mine.state_dict()) == names


@kinds("kl", "wan", "flux2", "ltx2")
@pytest.mark.parametrize("how", OFFLOADERS)
def test_each_kind_of_offloading_gives_the_cpus_values(kind, how, quick_backend, tmp_path):
    assert_offloaded_like_the_cpu(kind, how, tmp_path)


@every_model
def test_every_model_is_offloaded_by_blocks_with_a_stream(kind, quick_backend, tmp_path):
    assert_offloaded_like_the_cpu(kind, "blocks with a stream", tmp_path)


@pytest.mark.each_allocator
def test_offloading_works_through_triton(tmp_path):
    assert_offloaded_like_the_cpu("wan", "leaves with a stream", tmp_path, batch=1, latent=(2, 2))


def test_layerwise_casting_gives_diffusers_values(quick_backend):
    mine, theirs = pair("kl")
    for vae in (mine, theirs):
        vae.enable_layerwise_casting(torch.float8_e4m3fn, torch.float32)
    z = short_latents(mine)
    close(decoded(mine.cuda(), z.cuda()).cpu(), decoded(theirs, z), 1e-4)
