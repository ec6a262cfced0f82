"""The networks that diffusers lacks, against small outputs that vaezoo recorded.

The recording was made by code that passed `test_reference.py`, so it guards those values where the reference data is
absent. After a deliberate change of a value, run `python -m tests.families.test_own_outputs` with that data present.
"""

import random

import pytest
import torch
from safetensors.torch import load_file, save_file

import vaezoo
from tests.conftest import ROOT
from tests.entries import ENTRIES, IN_NO_OTHER_LIBRARY
from tests.zoo import close

RECORDED = ROOT / "tests" / "fixtures" / "own_outputs.safetensors"
MODELS = {entry.name: entry.config for entry in ENTRIES.values() if not entry.in_diffusers} | IN_NO_OTHER_LIBRARY
KEPT_VALUES = 200


def pattern(name, shape):
    """Values of variance 1 that depend on `name` alone. torch's generators differ between processors."""
    count = torch.Size(shape).numel()
    bytes_ = torch.frombuffer(bytearray(random.Random(name).randbytes(count)), dtype=torch.uint8)
    return ((bytes_ - 127.5) / 74).view(shape)


@torch.no_grad()
def outputs(name):
    vae = vaezoo.create(name, **MODELS[name]).eval()
    for key, tensor in vae.state_dict().items():
        values = pattern(key, tensor.shape)
        if tensor.squeeze().ndim > 1:
            tensor.copy_(values * tensor[0].numel() ** -0.5)
        else:
            tensor.copy_(values / 10 + (not key.endswith("bias")))
    side, frames = 2 * vae.spatial_factor, [vae.arch.timing.next_safe(9)] if vae.causal else []
    mean = vae.encode(pattern("pixels", (1, vae.pixel_channels, *frames, side, side)) / 2).mean
    z = pattern("latents", mean.shape)
    results = {"mean": mean, "decoded": vae.decode(z, clamp=False)}
    if vae.causal:
        results["decoded_even"] = vae.decode(z[:, :, :2], clamp=False)
    return {f"{name}/{key}": _some_of(y) for key, y in results.items()}


def _some_of(y):
    """Its shape, as hundredths, and then values from all over it."""
    places = torch.arange(KEPT_VALUES) * 7919 % y.numel()
    return torch.cat([torch.tensor(y.shape) / 100, y.flatten()[places]])


@pytest.mark.parametrize("name", MODELS)
def test_values_are_as_recorded(name):
    recorded = load_file(RECORDED)
    for key, y in outputs(name).items():
        assert y[-KEPT_VALUES:].std() > 0.01
        close(y, recorded[key], 1e-4)


if __name__ == "__main__":
    save_file({key: y for name in MODELS for key, y in outputs(name).items()}, RECORDED)
