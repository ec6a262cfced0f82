"""Previews whose tensors have the same names and shapes, and differ in how they must be run."""

import functools

import pytest
import torch
from safetensors.torch import save_file

import vaezoo
from tests.zoo import latents
from vaezoo._registry import RECORDS

LOOKALIKES = [name for name, record in RECORDS.items() if record.stem]


@functools.cache
def weights_of(name):
    return vaezoo.create(name, dtype=torch.float16).state_dict()


def saved(name, path):
    save_file(weights_of(name), path)
    return path


@pytest.mark.parametrize("name", LOOKALIKES)
@pytest.mark.slow
def test_the_files_name_decides_unless_like_is_given(name, tmp_path):
    expected = vaezoo.create(name, device="meta").arch
    renamed = f"Copy of {RECORDS[name].stem.upper()} (1).safetensors"
    assert vaezoo.load(saved(name, tmp_path / renamed)).arch == expected
    assert vaezoo.load(saved(name, tmp_path / "lighttaew2_1.safetensors"), like=name).arch == expected


def test_a_nameless_file_decodes_and_its_statistics_are_unknown(tmp_path):
    vae = vaezoo.load(saved("taew2.1", tmp_path / "a.safetensors"))
    z = latents(vae, 1, latent=(1, 1))
    assert vae.decode(z).shape == (2, 3, 1, 8, 8)
    with pytest.raises(vaezoo.UsageError, match=r"lighttaew2\.1"):
        vae.denormalize(z)


def test_a_nameless_file_whose_activation_is_in_doubt_is_refused(tmp_path):
    with pytest.raises(vaezoo.CheckpointError, match=r"taehv1\.5.*lighttaehy1\.5"):
        vaezoo.load(saved("taehv1.5", tmp_path / "a.safetensors"))


@pytest.mark.parametrize("name", [name for name, record in RECORDS.items() if record.home])
def test_a_model_that_is_not_downloaded_says_where_to_get_it(name):
    with pytest.raises(vaezoo.VaezooError) as error:
        vaezoo.load(name)
    assert RECORDS[name].home in str(error.value)
