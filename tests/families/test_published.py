"""SDXL's trained weights, from the real hub. They are 670 MB, so these tests run only with VAEZOO_PUBLISHED=1."""

import copy
import os

import numpy as np
import pytest
import torch
from PIL import Image

import vaezoo
from tests.checkpoints.test_loading import same_weights
from tests.zoo import close
from vaezoo._errors import NotFoundError
from vaezoo._registry import DATA

pytestmark = pytest.mark.skipif(not os.environ.get("VAEZOO_PUBLISHED"), reason="Set VAEZOO_PUBLISHED=1 to download.")


def published(source):
    try:
        return vaezoo.load(source)
    except NotFoundError as error:
        pytest.skip(str(error))


def test_the_original_file_converts_to_the_published_diffusers_weights():
    same_weights(published("stabilityai/sdxl-vae/sdxl_vae.safetensors"), published("sdxl-vae"))


@pytest.mark.slow
def test_a_photograph_gives_diffusers_values_on_every_route(no_grad):
    import diffusers

    vae = published("sdxl-vae")
    theirs = diffusers.AutoencoderKL.from_pretrained("stabilityai/sdxl-vae")
    photograph = np.array(Image.open(DATA / "sample.jpg").resize((144, 96)))
    x = torch.from_numpy(photograph).permute(2, 0, 1)[None] / 127.5 - 1
    rounded = theirs.encode(x).latent_dist.mode()
    z = copy.deepcopy(theirs).double().encode(x.double()).latent_dist.mode().float()
    y = theirs.decode(z).sample
    with vaezoo.backend("torch"):
        assert (vae.encode(x).mean - z).norm() <= 2 * (rounded - z).norm()
    for recording, options in ((False, {}), (False, {"max_memory": "56MiB"}), (True, {})):
        with torch.set_grad_enabled(recording):
            # The bound of `vaezoo check`. Winograd's convolutions round more: against float64, their worst value was
            # off by 0.7e-5 to 7e-5 over several photographs and sizes, and diffusers' by 0.2e-5 to 1.1e-5.
            assert (vae.encode(x, **options).mean - z).norm() <= 1e-4 * z.norm()
            close(vae.decode(z, **options), y, 1e-4)
    assert (y - x).square().mean() < 4 / 10**2  # 20 dB: these are trained weights.
    with pytest.raises(vaezoo.PrecisionError, match="overflowed float16"):
        copy.deepcopy(vae).half().decode(z)
