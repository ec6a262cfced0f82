"""SeedVR2's upsamplers, which a GPU runs as merged convolutions of the small input."""

import pytest
import torch

import vaezoo
from benchmarks.measure import executed_flops
from tests.zoo import close, gradients, latents, loss_of, same_gradients, small
from vaezoo._families.seedvr.upsampler import Upsample


@pytest.mark.parametrize("sizes", [[1], [1, 1, 2], [4], [2, 2]])
@pytest.mark.slow
def test_merged_upsamplers_give_the_plain_values_and_gradients_with_less_work(sizes, monkeypatch):
    vae = small("seedvr", block_out_channels=(8, 8, 8, 8)).double()
    z = latents(vae, sum(sizes), batch=1, latent=(8, 8)).double()

    def step():
        vae.zero_grad()
        cache, pieces = {}, []
        for chunk in z.split(sizes, 2):
            y, cache = vae.decode_step(chunk, cache)
            pieces.append(y)
        loss_of(y := torch.cat(pieces, 2)).backward()
        with torch.no_grad():
            return y, gradients(vae), executed_flops(lambda: vae.decode(z))

    with vaezoo.backend("torch"):
        merged = step()
        monkeypatch.setattr(Upsample, "_merges", lambda self, x: False)
        plain = step()
    close(merged[0], plain[0], 1e-12)
    same_gradients(merged[1], plain[1], 1e-10)
    assert merged[2] < plain[2]
