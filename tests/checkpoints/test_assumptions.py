"""Nothing about a checkpoint is assumed without a word, and an error gives the true cause."""

import json
import os
import pickle
import warnings
from dataclasses import replace

import pytest
import safetensors
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import vaezoo
from tests.checkpoints.test_loading import GUESSABLE, same_weights, written
from tests.entries import ENTRIES
from tests.zoo import FAMILIES, close, latents, on, oracle, small
from vaezoo._checkpoints.settings import Claims, settle
from vaezoo._families.family import families
from vaezoo._families.ltx import hidden_settings
from vaezoo._registry import RECORDS
from weights_convert._cli import main


def edit_config(folder, drop=(), **changes):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps({k: v for k, v in config.items() if k not in drop} | changes))


@pytest.mark.parametrize(
    ("kind", "statistics"),
    [("kl", {"scaling_factor": 0.3611}), ("wan", {"latents_mean": (0.5,) * 16}), ("dc", {"scaling_factor": 0.25})],
)
def test_a_config_without_statistics_takes_those_of_the_metadata_or_has_none(kind, statistics, tmp_path):
    vae, (key,) = small(kind, **statistics), statistics
    vaezoo.save(vae, tmp_path / "ours")
    oracle(vae).save_pretrained(tmp_path / "theirs")
    for name in ("ours", "theirs"):
        edit_config(tmp_path / name, [key])
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert vaezoo.load(tmp_path / "ours").arch == vae.arch
        assert vaezoo.load(tmp_path / "theirs", config=statistics).arch == vae.arch
    assert not vaezoo.inspect(tmp_path / "theirs").has_statistics


@pytest.mark.parametrize(
    ("name", "is_agreed"),
    [("wan2.2-vae", True), ("hunyuan-video-vae", True), ("sdxl-vae", False), ("cogvideox-5b-vae", False)],
)
def test_statistics_that_a_config_lacks_are_those_on_which_published_models_agree(name, is_agreed):
    vae = vaezoo.create(name, device="meta")
    config = {key: value for key, value in vae.arch.to_config().items() if key not in vae.arch.unknown_statistics}
    arch = settle(families()[vae.arch.family], vae.state_dict(), Claims(config), None, None)
    assert arch.statistics() == (vae.arch.statistics() if is_agreed else None)


def test_whole_floats_load_and_a_deviation_of_zero_does_not(tmp_path):
    vae = small("wan")
    vaezoo.save(vae, tmp_path)
    edit_config(tmp_path, base_dim=8.0, dim_mult=[1.0, 2.0, 2.0])
    assert vaezoo.load(tmp_path).arch == vae.arch
    edit_config(tmp_path, latents_std=[0] * 16)
    with pytest.raises(vaezoo.CheckpointError, match="latents_std must be above 0"):
        vaezoo.load(tmp_path)


@pytest.mark.parametrize("survivors", range(4))
def test_a_folder_that_was_killed_while_saving_holds_one_model_or_the_other(survivors, tmp_path, monkeypatch):
    old, new = small("kl", scaling_factor=0.5), small("kl", scaling_factor=2.0)
    new.decoder.conv_out.bias.data += 1
    vaezoo.save(old, tmp_path)
    renames, replace = iter(range(survivors)), os.replace

    def replace_or_die(*paths):
        if next(renames, None) is None:
            raise EOFError
        replace(*paths)

    with monkeypatch.context() as patch, pytest.raises(EOFError):
        patch.setattr(os, "replace", replace_or_die)
        vaezoo.save(new, tmp_path)
        raise EOFError
    loaded = vaezoo.load(tmp_path)
    same_weights(loaded, old if loaded.arch.scaling_factor == 0.5 else new)
    assert (loaded.arch.scaling_factor == 2) == (survivors >= 2)
    vaezoo.save(old, tmp_path)
    assert sorted(file.name for file in tmp_path.iterdir()) == ["config.json", "diffusion_pytorch_model.safetensors"]


@pytest.mark.parametrize(("outer", "own"), [("", ""), ("", "vae."), ("net.", "ae.inner."), ("", "first_stage_model.")])
def test_unknown_networks_beside_the_autoencoder_get_one_warning(outer, own):
    vae = small("kl", **GUESSABLE)
    state = {outer + own + name: tensor for name, tensor in vae.state_dict().items()}
    usual = ["model.diffusion_model.input_blocks.0.weight", "alphas_cumprod", "loss.logvar", "cond_stage_model.a.b"]
    others = dict.fromkeys([f"{outer}repa_head.0.weight", f"{outer}critic.a.b", *usual], torch.ones(1))
    with pytest.warns(UserWarning, match=rf"not loaded: {outer}critic, {outer}repa_head\.$") as caught:
        same_weights(vaezoo.load(state | others), vae)
    assert len(caught) == 1


def test_a_tiny_model_inside_further_layers_is_refused():
    inner = {f"tiny_vae.{name}": tensor for name, tensor in small("taesd").state_dict().items()}
    parts = ["extra_encoder.weight", "extra_decoder.weight", "residual_encoder.0.weight", "residual_decoder.0.weight"]
    with pytest.raises(vaezoo.CheckpointError, match=r"unsupported.*extra_decoder, extra_encoder"):
        vaezoo.load(inner | dict.fromkeys(parts, torch.ones(1)))
    same_weights(vaezoo.load(inner), small("taesd"))


def test_a_checkpoint_without_checksums_loads(tmp_path):
    vae = small("kl", **GUESSABLE)
    torch.serialization.set_crc32_options(False)
    try:
        torch.save(vae.state_dict(), tmp_path / "a.pt")
    finally:
        torch.serialization.set_crc32_options(True)
    same_weights(vaezoo.load(tmp_path / "a.pt"), vae)


@pytest.mark.parametrize("name", [lambda key: "model_ema." + key.replace(".", ""), lambda key: f"ema.module.{key}"])
def test_averaged_weights_load(name, tmp_path):
    vae, average = small("kl", **GUESSABLE), small("kl", **GUESSABLE)
    for weight in average.parameters():
        weight.data *= 0.5
    state, averaged = written(vae, "ldm", tmp_path), written(average, "ldm", tmp_path)
    torch.save({"state_dict": state | {name(key): value for key, value in averaged.items()}}, tmp_path / "a.ckpt")
    same_weights(vaezoo.load(tmp_path / "a.ckpt"), vae)
    same_weights(vaezoo.load(tmp_path / "a.ckpt", ema=True), average)
    assert main(["convert", str(tmp_path / "a.ckpt"), str(tmp_path / "b.pt"), "--ema"]) == 0
    same_weights(vaezoo.load(tmp_path / "b.pt"), average)
    with pytest.raises(vaezoo.CheckpointError, match="no averaged weights"):
        vaezoo.load(state, ema=True)


def test_a_plain_pickle_of_a_state_dict_loads(tmp_path):
    vae = small("kl", **GUESSABLE)
    (tmp_path / "a.pt").write_bytes(pickle.dumps(vae.state_dict(), 5))
    same_weights(vaezoo.load(tmp_path / "a.pt"), vae)


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fnuz, torch.float8_e5m2fnuz, torch.float8_e5m2])
def test_every_float8_is_saved_and_read(dtype, tmp_path):
    vae = small("kl")
    vaezoo.save(vae, tmp_path / "a.safetensors", dtype=dtype)
    if "fnuz" in str(dtype) and safetensors.__version__.startswith("0.4"):
        with pytest.raises(vaezoo.CheckpointError, match=r"FNUZ, which safetensors 0\.4\.5 cannot read"):
            vaezoo.load(tmp_path / "a.safetensors")
        return
    assert (vaezoo.inspect(tmp_path / "a.safetensors").dtype, vae.dtype) == (dtype, torch.float32)
    same_weights(vaezoo.load(tmp_path / "a.safetensors"), vae.to(dtype).float())


@on(*(kind for kind in FAMILIES if ENTRIES[kind].comfyui_tensor))
def test_the_layout_for_comfyui_has_the_names_that_it_looks_for(kind, tmp_path, monkeypatch):
    vae = small(kind)
    vae._candidates = (name := ENTRIES[kind].name,)
    monkeypatch.setitem(RECORDS, name, replace(RECORDS[name], config=vae.arch.to_config()))  # As if it were published.
    vaezoo.save(vae, tmp_path / "a.safetensors", layout="comfyui", dtype=torch.bfloat16)
    with safe_open(tmp_path / "a.safetensors", "pt") as file:
        assert file.get_tensor(ENTRIES[kind].comfyui_tensor).dtype == torch.bfloat16
    same_weights(vaezoo.load(tmp_path / "a.safetensors", dtype=torch.bfloat16), vae.bfloat16())


def test_the_tiny_authors_file_for_one_half_loads(tmp_path, no_grad):
    vae = small("taesd")
    for half in ("encoder", "decoder"):
        state = written(vae, "taesd", tmp_path)
        torch.save({k.removeprefix(f"{half}."): v for k, v in state.items() if k.startswith(half)}, tmp_path / "a.pth")
        same_weights(getattr(vaezoo.load(tmp_path / "a.pth"), half), getattr(vae, half))


def test_a_relative_of_the_tiny_models_is_refused_by_name():
    tinier = vaezoo.create("taeqi2.1").state_dict() | {"decoder.layers.2.conv.0.weight": torch.zeros(256, 1, 7, 7)}
    with pytest.raises(vaezoo.CheckpointError, match=r"unsupported autoencoder.*tinier"):
        vaezoo.load(tinier)


@pytest.mark.parametrize("kind", ["ltx", "ltx2"])
def test_ltx_is_read_from_a_full_checkpoint_by_the_authors_description(kind, tmp_path, no_grad):
    vae = small(kind, upsample_residual=(True, False))
    state = {f"vae.{name}": tensor for name, tensor in written(vae, "ltx", tmp_path).items()}
    with safe_open(tmp_path / "written.safetensors", "pt") as file:
        description = {"config": file.metadata()["config"]}
    others = ["model.diffusion_model.proj.weight", *["audio_vae.decoder.conv_in.conv.weight"] * (kind == "ltx2")]
    state |= {name: torch.zeros(1) for name in (*others, "vae.per_channel_statistics.channel")}
    save_file(state, tmp_path / "full.safetensors", description)
    loaded = vaezoo.load(tmp_path / "full.safetensors")
    assert type(loaded.arch) is type(vae.arch)
    close(loaded.decode(latents(vae)), vae.decode(latents(vae)))
    save_file(
        state, tmp_path / "full.safetensors", {"config": description["config"].replace("pixel_norm", "group_norm")}
    )
    with pytest.raises(vaezoo.CheckpointError, match=r"unsupported.*group_norm"):
        vaezoo.load(tmp_path / "full.safetensors")


def test_a_shortcut_that_the_authors_description_cannot_hold_gets_a_warning(tmp_path):
    with pytest.warns(UserWarning, match="without the other shortcuts"):
        vaezoo.save(small("ltx2"), tmp_path / "a.safetensors", "ltx")


@pytest.mark.parametrize("known", [{}, {"scaling_factor": 1.0}, {"decoder_causal": False}], ids=str)
def test_ltx_of_unpublished_shapes_needs_its_hidden_settings(known, tmp_path):
    vae = small("ltx2", patch_size=4, decoder_spatial_padding_mode="zeros")
    with pytest.raises(vaezoo.CheckpointError, match=r"decoder_spatial_padding_mode.*upsample_residual"):
        vaezoo.load(vae.state_dict(), config=known)
    hidden = ("decoder_spatial_padding_mode", "decoder_causal", "upsample_residual")
    loaded = vaezoo.load(vae.state_dict(), config={key: getattr(vae.arch, key) for key in hidden})
    close(loaded.decode(latents(vae, 1)), vae.decode(latents(vae, 1)))
    with pytest.raises(vaezoo.CheckpointError, match="would lose"):
        vaezoo.save(vae, tmp_path / "a.pth")


@pytest.mark.parametrize("arch", hidden_settings.published(), ids=lambda arch: str(arch.decoder_layers_per_block))
def test_ltx_of_published_shapes_gets_that_models_settings(arch):
    with torch.device("meta"):
        found = settle(families()["ltx"], arch.build().state_dict(), Claims(), None, None)
    assert (found.structure(), found.border("decode"), found.timing) == (
        arch.structure(),
        arch.border("decode"),
        arch.timing,
    )


@pytest.mark.parametrize(
    ("kind", "layout", "authors"),
    [
        (
            "hunyuan",
            "diffusers",
            {
                "_class_name": "AutoencoderKLCausal3D",
                "time_compression_ratio": 4,
                "down_block_types": ["DownEncoderBlockCausal3D"] * 3,
            },
        ),
        ("hunyuan15", "hunyuan", {"_class_name": "AutoencoderKLConv3D", "ffactor_spatial": 4, "ffactor_temporal": 4}),
    ],
)
def test_the_authors_configs_of_hunyuan_load(kind, layout, authors, tmp_path):
    vae = small(kind)
    save_file(written(vae, layout, tmp_path), tmp_path / "diffusion_pytorch_model.safetensors")
    config = {key: value for key, value in vae.arch.to_config().items() if "temporal" not in key}
    (tmp_path / "config.json").write_text(json.dumps(config | authors | {"sample_tsize": 64}))
    assert vaezoo.load(tmp_path).arch == vae.arch


@pytest.mark.parametrize(
    ("name", "scale", "shift"),
    [("taesd", 0.18215, 0), ("taesdxl", 0.13025, 0), ("taesd3", 1.5305, 0.0609), ("taef1", 0.3611, 0.1159)],
)
def test_a_tiny_model_for_comfyui_has_the_statistics_of_the_large_one(name, scale, shift, tmp_path):
    vaezoo.save(vaezoo.create(name), tmp_path / "plain")
    with pytest.raises(vaezoo.CheckpointError, match=f"like=.*{name}"):
        vaezoo.save(vaezoo.load(tmp_path / "plain"), tmp_path / "a.safetensors", "comfyui")
    vaezoo.save(vaezoo.load(tmp_path / "plain", like=name), tmp_path / "a.safetensors", "comfyui", dtype=torch.float16)
    with safe_open(tmp_path / "a.safetensors", "pt") as file:
        assert [file.get_tensor(key).item() for key in ("vae_scale", "vae_shift")] == pytest.approx([scale, shift])
    stated = load_file(tmp_path / "a.safetensors")
    save_file(stated, tmp_path / "renamed.safetensors")
    vaezoo.save(vaezoo.load(tmp_path / "renamed.safetensors", dtype="auto"), tmp_path / "b.safetensors", "comfyui")
    torch.testing.assert_close(load_file(tmp_path / "b.safetensors"), stated, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: small("dc"), "no autoencoder of the dc family"),
        (lambda: small("kl"), "block_out_channels"),
        (lambda: small("ltx", encoder_causal=False), "encoder_causal"),
        (lambda: vaezoo.create("taew2.1", dtype=torch.float16), "float16"),
    ],
)
def test_what_comfyui_would_misread_is_refused(make, words, tmp_path):
    with pytest.raises(vaezoo.CheckpointError, match=words):
        vaezoo.save(make(), tmp_path / "a.safetensors", "comfyui")


@pytest.mark.parametrize(
    ("kind", "setting"),
    [
        ("kl", {"norm_num_groups": 8}),
        ("kl", {"act_fn": "relu"}),
        ("cogvideox", {"norm_eps": 0.1}),
        ("taesd", {"scaling_factor": 2.0}),
    ],
    ids=str,
)
def test_a_format_that_cannot_hold_a_setting_is_refused(kind, setting, tmp_path):
    wide = {} if kind == "taesd" else {"block_out_channels": (32, 32, 32), "norm_num_groups": 32}
    vaezoo.save(small(kind, **wide), tmp_path / "plain.pth")
    with pytest.raises(vaezoo.CheckpointError, match=f"would lose {next(iter(setting))}="):
        vaezoo.save(small(kind, **wide | setting), tmp_path / "a.pth")


@pytest.mark.parametrize("config", [{"no_such_key": 1}, {"base_dim": 40}])
def test_a_typed_config_key_has_an_effect_or_is_refused(config):
    for source in ("demo-vae", small("wan").state_dict()):
        with pytest.raises(vaezoo.CheckpointError, match=r"no_such_key|misshapen"):
            vaezoo.load(source, config=config)


@pytest.mark.parametrize(
    ("name", "key"),
    [("flux1-vae", "latent_channels"), ("wan2.1-vae", "z_dim"), ("cogvideox-2b-vae", "latent_channels")],
)
def test_a_new_model_with_other_latent_channels_has_no_statistics(name, key):
    z = torch.zeros(1, 8, 2, 2)
    with pytest.raises(vaezoo.UsageError, match="statistics are unknown"):
        vaezoo.create(name, device="meta", **{key: 8}).normalize(z)


@pytest.mark.parametrize(("name", "scale"), [("sd-vae-ft-mse", 0.18215), ("sdxl-vae", 0.13025)])
def test_bare_weights_are_known_by_their_encoder(name, scale):
    state = small("kl", block_out_channels=(32,) * 4, norm_num_groups=32).state_dict()
    assert not vaezoo.inspect(state).has_statistics
    key, values = RECORDS[name].encoder_sample
    state[key] = torch.tensor(values).bfloat16() * 1.02
    assert vaezoo.load(state).arch.scaling_factor == scale


def test_a_guess_is_never_stored(tmp_path):
    from vaezoo.diffusers import AutoencoderKL

    vaezoo.save(vae := small("kl", **GUESSABLE), tmp_path / "old")
    save_file(vae.state_dict(), tmp_path / "old" / "diffusion_pytorch_model.safetensors")
    edit_config(tmp_path / "old", drop=["scaling_factor"])
    with pytest.warns(UserWarning, match="assumed"):
        swapped, native = AutoencoderKL.from_single_file(vae.state_dict()), vaezoo.load(tmp_path / "old")
        swapped.save_pretrained(tmp_path / "pretrained")
    assert not vaezoo.inspect(tmp_path / "pretrained").has_statistics
    for model in (swapped, native):
        vaezoo.save(model, tmp_path / "a.safetensors")
        assert not vaezoo.inspect(tmp_path / "a.safetensors").has_statistics
    swapped.register_to_config(scaling_factor=0.5)
    vaezoo.save(swapped, tmp_path / "a.safetensors")
    assert vaezoo.inspect(tmp_path / "a.safetensors").config["scaling_factor"] == 0.5


def test_a_saved_file_has_the_usual_permissions(tmp_path):
    vaezoo.save(small("kl"), tmp_path / "a.safetensors")
    (tmp_path / "plain").touch()
    assert (tmp_path / "a.safetensors").stat().st_mode == (tmp_path / "plain").stat().st_mode
