"""TAEHV's larger decoders. No output of theirs is recorded, so they are compared with their formulas."""

import pytest
import torch
import torch.nn.functional as F

import vaezoo
from tests.zoo import close, noise, smallest

NARROW = {
    "taew2.2-super": {"decoder_widths": (16, 8, 8, 4)},
    "taehv1.5-super": {"decoder_widths": (16, 8, 8, 4)},
    "taeltx2.3-wide": {"decoder_widths": (128, 64, 64, 8)},
}


def by_formula(weights, z, patch, is_super):
    """`z` is one clip as (T, C, H, W)."""

    def conv(name, x):
        weight = weights[f"decoder.{name}.weight"]
        groups = x.shape[1] // weight.shape[1]
        return F.conv2d(x, weight, weights.get(f"decoder.{name}.bias"), padding=weight.shape[-1] // 2, groups=groups)

    def block(k, x):
        y = conv(f"{k}.conv.0", torch.cat([x, torch.cat([torch.zeros_like(x[:1]), x[:-1]])], 1))
        if is_super:
            return x + conv(f"{k}.conv.3", conv(f"{k}.conv.1", y).relu())
        for number in (2, 4, 6):
            y = conv(f"{k}.conv.{number}", y.relu())
        return (x + y).relu()

    def grow(k, x):
        return conv(f"{k}.conv", x).reshape(-1, *x.shape[1:])

    x = conv(0, z) if is_super else conv(1, 3 * torch.tanh(z / 3)).relu()
    for first in (1, 8, 15) if is_super else (3, 9, 15):
        for k in range(first, first + 3):
            x = block(k, x)
        if is_super:
            x = grow(k + 4, F.pixel_shuffle(conv(k + 1, x).relu(), 2))
        else:
            x = conv(k + 3, grow(k + 2, F.interpolate(x, scale_factor=2)))
    y = F.pixel_shuffle(conv(22, x if is_super else x.relu()), patch)
    return 2 * y[len(y) // len(z) - 1 :] - 1


@pytest.mark.parametrize("name", NARROW)
@pytest.mark.slow
def test_a_larger_decoder_follows_its_formula_whole_in_bands_and_in_steps(name, tmp_path, no_grad):
    torch.manual_seed(0)
    made = vaezoo.create(name, encoder_width=8, **NARROW[name])
    for weight in made.decoder.parameters():
        weight *= 2  # Otherwise the latents hardly reach the pixels.
    torch.save(made.state_dict(), tmp_path / "a.pth")
    vae = vaezoo.load(tmp_path / "a.pth", like=name)
    assert vae.arch == made.arch
    z = 3 * noise(1, vae.latent_channels, 3, 5, 4)
    expected = by_formula(vae.state_dict(), z[0].transpose(0, 1), vae.arch.patch_size, "super" in name)
    expected = expected.transpose(0, 1)[None]
    close(vae.decode(z, clamp=False), expected)
    close(vae.decode(z, clamp=False, max_memory=smallest(vae, "decode", z.shape)), expected)
    close(torch.cat(list(vae.decode_stream(z.split(1, 2), clamp=False)), 2), expected)


@pytest.mark.parametrize(("name", "widths"), [*zip(NARROW, [(512, 256, 128, 64)] * 2 + [(1024, 512, 256, 64)])])
@pytest.mark.slow
def test_shapes_tell_a_larger_decoder_and_its_latents(name, widths, tmp_path):
    made = vaezoo.create(name, device="meta")
    state = {key: torch.zeros(tensor.shape, dtype=torch.float16) for key, tensor in made.state_dict().items()}
    info = vaezoo.inspect(state)
    assert info.candidates == (name,)
    assert made.arch.stage_widths("decode")[::-1] == widths
    vae = vaezoo.load(state)
    z = noise(1, vae.latent_channels, 2, 2)
    assert torch.equal(vae.denormalize(z), z)
    with pytest.raises(vaezoo.CheckpointError, match="ComfyUI has no TAEHV like this one"):
        vaezoo.save(vae, tmp_path / "a.safetensors", "comfyui")
