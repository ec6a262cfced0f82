"""What only MiniMax H3 has: tiles that are part of its definition, its rules for short clips, and its int8 file."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

import vaezoo
from tests.media import vaezoo_command
from tests.spies import Operations
from tests.swap_in.pairs import decoded, encoded, kinds, pair
from tests.zoo import close, latents, noise, pixels, small, smallest

pytestmark = pytest.mark.usefixtures("no_grad")


@kinds("h3", "h3-image", "h3-pruna")
@pytest.mark.parametrize("latent", [(7, 9), (4, 11)])
def test_tiles_give_diffusers_values_at_any_budget(kind, latent):
    mine, theirs = pair(kind)
    for vae in (mine, theirs):
        vae.enable_tiling(16, 16, 4, 4)
    x, z = pixels(mine, 5, latent=latent), latents(mine, 7, latent=latent)
    expected = encoded(theirs, x), decoded(theirs, z)
    for budget in (None, "1GiB"):
        mine.set_max_memory(budget)
        close(encoded(mine, x), expected[0])
        close(decoded(mine, z), expected[1])


def test_a_small_budget_takes_fewer_tiles_at_once_and_changes_no_value():
    vae = small(
        "h3-image",
        spatial_downsample_factors=(2,) * 4,
        temporal_downsample_factors=(1,) * 4,
        block_out_channels=(8,) * 4,
    )
    z = latents(vae, batch=1, latent=(20, 30))
    expected = vae.decode(z)
    with vaezoo.backend("torch"):  # A CPU's own backend takes one tile at a time, which fits its cache.
        for budget, most in (("1GiB", 6), (smallest(vae, "decode", z.shape), 1)):
            with Operations() as seen:
                close(vae.decode(z, max_memory=budget), expected)
            attended = [len(args[0]) for name, args in seen.calls if "attention" in name]
            batches = attended[:: len(vae.decoder.transformer_blocks)]
            assert (max(batches), sum(batches)) == (most, 6)


@kinds("h3")
@pytest.mark.parametrize("settings", [(64, 64), (42, 40, 16, 16), (64, 64, 6, 8)])
def test_tiles_that_would_hang_or_change_the_size_are_refused(kind, settings):
    with pytest.raises(vaezoo.UsageError, match="size and overlap"):
        pair(kind)[0].enable_tiling(*settings)


def test_one_latent_frame_is_decoded_as_five_copies_and_two_as_a_padded_window():
    vae = small("h3")
    z = latents(vae, 2)
    close(vae.decode(z), vae.decode(z[:, :, [0, 1, 1, 1, 1, 1, 1]])[:, :, :5])
    mean, std = (torch.tensor(values).view(3, 1, 1, 1) for values in ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)))
    window = vae.decoder(vae.post_quant_conv(z[:, :, [0] * 5]))
    close(vae.decode(z[:, :, :1]), (window[:, :, 3:4] * std + mean) * 2 - 1)


def test_the_listing_says_where_the_licence_does_not_apply(capsys):
    assert vaezoo_command("list") == 0
    lines = [line for line in capsys.readouterr().out.splitlines() if line.startswith(("minimax-h3", "p-h3"))]
    assert len(lines) == 3 and all("excludes the USA, the EU, the UK and South Korea" in line for line in lines)


@pytest.mark.parametrize("rotated", [False, True])
def test_an_int8_file_loads_as_plain_weights(rotated, tmp_path):
    vae, path = small("h3"), tmp_path / "int8.safetensors"
    vaezoo.save(vae, plain := tmp_path / "plain.safetensors", "minimax")
    state, config = load_file(plain), vae.arch.to_config()
    four = torch.tensor([[1.0, 1, 1, -1], [1, 1, -1, 1], [1, -1, 1, 1], [-1, 1, 1, 1]]) / 2
    rotation = torch.block_diag(*[torch.kron(four, four)] * 4) if rotated else torch.eye(64)
    description = {"format": "int8_tensorwise", "params": {"convrot": rotated, "convrot_groupsize": 16}}
    exact = dict(state)
    for name in [name for name, weight in state.items() if "transformer_blocks" in name and weight.ndim == 2]:
        whole, scale = (noise(*state[name].shape) * 127).to(torch.int8), (noise(len(state[name]), 1) + 2) / 999
        exact[name], state[name], state[f"{name}_scale"] = (whole * scale) @ rotation, whole, scale
        state[name.replace("weight", "comfy_quant")] = torch.tensor(
            [*json.dumps(description).encode()], dtype=torch.uint8
        )
    save_file(state, path)
    expected = vaezoo.load(exact, config=config).state_dict()
    torch.testing.assert_close(vaezoo.load(path, config=config).state_dict(), expected)
    state[name.replace("weight", "comfy_quant")] = torch.tensor([*b'{"format": "nvfp4"}'], dtype=torch.uint8)
    with pytest.raises(vaezoo.CheckpointError, match="nvfp4"):
        vaezoo.load(state, config=config)


def test_a_file_that_lacks_the_weight_which_tells_the_variants_apart_is_refused():
    vae = small("h3")
    state = vae.state_dict()
    del state["post_quant_conv.weight"]
    with pytest.raises(vaezoo.CheckpointError, match=r"missing the tensor post_quant_conv\.weight"):
        vaezoo.load(state, config={"spatial_downsample_factors": vae.arch.spatial_downsample_factors})


def test_wrapping_is_refused():
    vae = small("h3")
    with pytest.raises(vaezoo.UsageError, match="defined on tiles"):
        vae.decode(latents(vae), wrap="both")
