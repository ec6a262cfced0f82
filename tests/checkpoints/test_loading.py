"""Checkpoints as people have them."""

import argparse
import collections
import json
import os
import sys

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

import vaezoo
from tests.families.test_parity import OPTIONS
from tests.processes import python
from tests.zoo import FAMILIES, cases, close, latents, on, oracle, pixels, small
from vaezoo._families.family import families

LAYOUTS = {name: list(family.layouts) for name, family in families().items()}
GUESSABLE = {"block_out_channels": (32, 64), "norm_num_groups": 32}
HIDDEN = ("norm_num_groups", "act_fn", "norm_eps", "temporal_compression_ratio", "attention_head_dim", "patch_size")
HIDDEN += ("encoder_out_shortcut", "decoder_in_shortcut", "decoder_conv_act_fn", "decoder_act_fns", "upsample_fn")
HIDDEN += ("upsample_residual", "encoder_causal", "decoder_causal", "resnet_norm_eps", "spatial_compression_ratio")
HIDDEN += ("encoder_spatial_padding_mode", "decoder_spatial_padding_mode", "temporal_downsample_factors")
HIDDEN += ("spatial_downsample_factors",)


def same_weights(actual, expected):
    torch.testing.assert_close(actual.state_dict(), expected.state_dict(), rtol=0, atol=0)


def written(vae, layout, folder):
    """The bare tensors of a layout."""
    vaezoo.save(vae, folder / "written.safetensors", layout)
    return {name: tensor.clone() for name, tensor in load_file(folder / "written.safetensors").items()}


@pytest.fixture
def kl():
    return small("kl", **GUESSABLE)


@pytest.mark.parametrize(("kind", "options"), cases(OPTIONS), ids=lambda v: v if isinstance(v, str) else "+".join(v))
@pytest.mark.quick_cases("-$")
def test_every_width_and_depth_is_read_from_the_tensors(kind, options, tmp_path, no_grad):
    vae = small(kind, **options)
    hidden = {key: value for key, value in vae.arch.to_config().items() if key in HIDDEN}
    if vae.arch.family == "ltx":  # At these small widths the shapes may fit LTX-2, whose decoder would reflect.
        hidden.setdefault("decoder_spatial_padding_mode", "zeros")
    x = pixels(vae, batch=1, latent=(2, 2))
    for layout in ["diffusers", *LAYOUTS[vae.arch.family]]:
        loaded = vaezoo.load(written(vae, layout, tmp_path), config=hidden)
        same_weights(loaded, vae)
    assert torch.equal(*(model(x, generator=torch.Generator().manual_seed(0))[0] for model in (loaded, vae)))


@pytest.mark.parametrize(
    "name", ["a.SafeTensors", "b.pt", "c.PTH", "d.bin", "e.Ckpt", "legacy.pt", "misnamed.ckpt", "pickle.safetensors"]
)
def test_any_container_loads_by_its_content(kl, name, tmp_path):
    if name in ("a.SafeTensors", "misnamed.ckpt"):
        save_file(kl.state_dict(), tmp_path / name)
    else:
        torch.save(kl.state_dict(), tmp_path / name, _use_new_zipfile_serialization=name != "legacy.pt")
    for source in (tmp_path / name, str(tmp_path / name), tmp_path):
        loaded = vaezoo.load(source)
        same_weights(loaded, kl)
        assert not loaded.training
    (tmp_path / name).write_bytes(bytes((tmp_path / name).stat().st_size))
    same_weights(loaded, kl)


@pytest.mark.parametrize(
    "how",
    [
        {},
        {"max_shard_size": "200KB"},
        {"variant": "fp16"},
        {"variant": "fp16", "max_shard_size": "200KB"},
        {"safe_serialization": False},
    ],
)
def test_pipeline_folders_load(how, tmp_path):
    vae = small("kl", scaling_factor=0.5)
    oracle(vae).save_pretrained(
        tmp_path / "vae", **(how | ({"max_shard_size": "20KB"} if "max_shard_size" in how else {}))
    )
    for source in (tmp_path, tmp_path / "vae", tmp_path / "vae" / "config.json"):
        loaded = vaezoo.load(source)
        same_weights(loaded, vae)
        assert loaded.arch == vae.arch


@pytest.mark.parametrize("prefix", ["", "first_stage_model.", "vae.", "module.", "_orig_mod.module.", "model.vae."])
def test_the_autoencoder_is_picked_from_among_other_things(kl, prefix, tmp_path):
    state = {prefix + name: tensor for name, tensor in written(kl, "ldm", tmp_path).items()}
    others = ["model.diffusion_model.time_embed.0.weight", "loss.logvar", f"{prefix}loss.discriminator.main.0.weight"]
    others += ["model_ema.decay", "model_ema.encoder.conv_in.weight", "cond_stage_model.encoder.layers.0.weight"]
    same_weights(vaezoo.load({"state_dict": state | dict.fromkeys(others, torch.zeros(2)), "epoch": 3}), kl)


class Callback:
    pass


class Settings(dict):
    pass


class History(list):
    pass


class Trap:
    def __init__(self, *call):
        self.call = call

    def __reduce__(self):
        return self.call


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_foreign_objects_do_not_stop_the_load_and_never_run(kl, zipped, protocol, tmp_path):
    import numpy as np

    callback, marker = Callback(), tmp_path / "ran"
    callback.best = np.float64(0.5)
    foreign = [Settings(lr=1), History([1, 2]), argparse.Namespace(a=np.arange(3)), tmp_path, collections.deque([1])]
    foreign += [collections.defaultdict(list, a=[1]), Trap(exec, (f"open({str(marker)!r}, 'w')",))]
    content = {"state_dict": kl.state_dict(), "callbacks": {Callback: callback}, "more": foreign}
    torch.save(content, tmp_path / "a.ckpt", pickle_protocol=protocol, _use_new_zipfile_serialization=zipped)
    allowed = set(torch.serialization.get_safe_globals())
    same_weights(vaezoo.load(tmp_path / "a.ckpt"), kl)
    assert set(torch.serialization.get_safe_globals()) == allowed

    torch.save(
        content | {"more": Trap(os.mkdir, (str(marker),))},
        tmp_path / "b.ckpt",
        pickle_protocol=protocol,
        _use_new_zipfile_serialization=zipped,
    )
    with pytest.raises(vaezoo.CheckpointError, match=r"b\.ckpt.*tries to call"):
        vaezoo.load(tmp_path / "b.ckpt")
    assert not marker.exists()


def test_float8_and_mixed_names_load(kl, tmp_path):
    rounded = {name: tensor.to(torch.float8_e4m3fn) for name, tensor in kl.state_dict().items()}
    kl.load_state_dict({name: tensor.float() for name, tensor in rounded.items()})
    mixed = {
        name.replace("to_q", "query")
        .replace("to_k", "k")
        .replace("encoder.mid_block.attentions.0", "encoder.mid.attn_1"): tensor
        for name, tensor in rounded.items()
    }
    save_file(mixed, tmp_path / "a.safetensors")
    same_weights(vaezoo.load(tmp_path / "a.safetensors"), kl)
    assert vaezoo.load(tmp_path / "a.safetensors", dtype="auto").dtype == torch.float8_e4m3fn


@on(*(kind for kind in FAMILIES if not kind.startswith("tae")), "flux2", "wan22", "dc-bn")
def test_half_a_model_does_its_half(kind, tmp_path, no_grad):
    vae = small(kind, **({"decoder_block_out_channels": (4, 8, 8)} if kind == "flux2" else {}))
    hidden = {key: value for key, value in vae.arch.to_config().items() if key in HIDDEN}
    if vae.arch.family == "ltx":  # LTX-Video's config has no key for it.
        hidden["decoder_spatial_padding_mode"] = vae.arch.border("decode")
    state, z, x = vae.state_dict(), latents(vae), pixels(vae)
    bare = {k.removeprefix("decoder."): v for k, v in state.items() if k.startswith(("decoder.", "post_quant_conv."))}
    vaezoo.save(vaezoo.load(bare, config=hidden), tmp_path / "decoder.safetensors", LAYOUTS[vae.arch.family][-1])
    decoder = vaezoo.load(tmp_path / "decoder.safetensors")
    close(decoder.decode(z), vae.decode(z))
    with pytest.raises(vaezoo.UsageError, match="encoder is absent"):
        decoder.encode(x)
    encoder = vaezoo.load({k: v for k, v in state.items() if k.startswith(("encoder.", "quant_conv."))}, config=hidden)
    close(encoder.encode(x).mean, vae.encode(x).mean)


def test_a_decoder_may_be_narrower_and_shallower(tmp_path):
    vae = small("kl", **GUESSABLE, decoder_block_out_channels=(32, 32), decoder_layers_per_block=0)
    same_weights(vaezoo.load(written(vae, "ldm", tmp_path)), vae)


def test_statistics_are_never_guessed(kl, tmp_path):
    z, state = latents(kl), kl.state_dict()
    unknown = vaezoo.load(state)
    with pytest.warns(UserWarning, match="statistics are unknown"):
        vaezoo.save(unknown, tmp_path)
    for vae in (unknown, vaezoo.load(tmp_path)):
        with pytest.raises(vaezoo.UsageError, match=r"like=.*sd15-vae.*sdxl-vae"):
            vae.normalize(z)
    close(vaezoo.load(tmp_path, like="sdxl-vae").normalize(z), z * 0.13025)
    close(vaezoo.load(state, config={"scaling_factor": 2}).normalize(z), z * 2)
    for name, words in (
        ("wan2.1-vae", "kl family, but wan2.1-vae"),
        ("flux1-vae", "4 latent channels, but flux1-vae has 16"),
    ):
        with pytest.raises(vaezoo.CheckpointError, match=words):
            vaezoo.load(state, like=name)


def refused(source, words):
    with pytest.raises(vaezoo.CheckpointError, match=words) as error:
        vaezoo.load(source)
    assert str(source) in str(error.value)
    assert "\n" not in str(error.value)
    assert len(str(error.value)) < 500


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"", "empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n", "git-lfs pointer"),
        (b"\n<!DOCTYPE html><html>403</html>", "HTML"),
        (b"GGUF\3\0\0\0", "GGUF"),
        (b"hello", "neither"),
        ((2**39).to_bytes(8, "little") + b"{}", "damaged"),
        (["unet.down.attn.to_q.lora_A.weight"], "LoRA"),
        (["conv_in.weight", "time_embedding.linear_1.weight", "up_blocks.0.resnets.0.conv1.weight"], "denoiser"),
        (["double_blocks.0.img_attn.qkv.weight"], "denoiser"),
        (["encoder.conv_in.weight", "quantize.embedding.weight"], "unsupported autoencoder: a VQ"),
        (["encoder.conv_in.conv.weight", "encoder.mid_block.attentions.0.to_q.weight"], "unsupported autoencoder"),
        (["embeddings.weight"], "no supported autoencoder"),
    ],
)
def test_what_is_no_autoencoder_is_named(content, words, tmp_path):
    file = tmp_path / "model.safetensors"
    file.write_bytes(content) if isinstance(content, bytes) else save_file({n: torch.zeros(1) for n in content}, file)
    refused(file, words)


@pytest.mark.parametrize("name", ["a.safetensors", "a.pth"])
def test_a_file_cut_in_half_is_named(kl, name, tmp_path):
    vaezoo.save(kl, tmp_path / name)
    os.truncate(tmp_path / name, (tmp_path / name).stat().st_size // 2)
    refused(tmp_path / name, "truncated")


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"decoder.conv_out.bias": None}, "missing the tensor decoder.conv_out.bias"),
        ({"decoder.extra.weight": torch.zeros(1)}, "surplus tensor decoder.extra.weight"),
        ({"decoder.conv_out.bias": torch.zeros(5)}, r"misshapen tensor decoder.conv_out.bias.*\(5,\)"),
        ({"decoder.conv_out.bias": torch.zeros(3, dtype=torch.int8)}, "quantised"),
        ({"decoder.up_blocks.999.resnets.0.conv1.weight": torch.zeros(1)}, "limit"),
    ],
)
def test_a_wrong_tensor_is_named(kl, change, words, tmp_path):
    save_file({k: v for k, v in (kl.state_dict() | change).items() if v is not None}, tmp_path / "a.safetensors")
    refused(tmp_path / "a.safetensors", words)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"block_out_channels": [2**40, 64]}, "1 to 16384"),
        ({"layers_per_block": 10**9}, "1 to 64"),
        ({"latent_channels": "4"}, "latent_channels"),
        ({"_class_name": "UNet2DModel"}, "UNet2DModel"),
        ({"_class_name": "AutoencoderKLWan"}, "family"),
    ],
)
def test_an_absurd_config_is_refused(kl, change, words, tmp_path):
    vaezoo.save(kl, tmp_path)
    (tmp_path / "config.json").write_text(json.dumps(kl.arch.to_config() | change), "utf-8-sig")
    refused(tmp_path, words)


@pytest.mark.parametrize("shard", ["../a.safetensors", "/a.safetensors", "..\\a.safetensors", "C:a.safetensors"])
def test_an_index_stays_in_its_folder(shard, tmp_path):
    (tmp_path / "diffusion_pytorch_model.safetensors.index.json").write_text(json.dumps({"weight_map": {"a": shard}}))
    refused(tmp_path, "outside its folder")


def test_wrong_arguments_are_named(kl, tmp_path):
    refused(tmp_path / "absent.safetensors", "no such file")
    refused("qwen-image", "Did you mean 'qwen-image-vae'")
    for options in ({"dtype": "half"}, {"device": "gpu"}, {"like": "sdxl"}):
        with pytest.raises(vaezoo.UsageError, match=next(iter(options.values()))):
            vaezoo.load(kl.state_dict(), **options)


@on(*FAMILIES, "flux2", "wan22", "dc-bn")
def test_a_damaged_state_dict_gives_a_right_model_or_a_checkpoint_error(kind, tmp_path, recwarn, no_grad):
    vae = small(kind)
    hidden = {key: value for key, value in vae.arch.to_config().items() if key in HIDDEN}
    layouts = [vae.state_dict(), written(vae, LAYOUTS[vae.arch.family][-1], tmp_path)]

    @settings(max_examples=30)
    @given(st.randoms(use_true_random=True))
    def check(random):
        state = dict(random.choice(layouts))
        for _ in range(random.randint(1, 3)):
            name = random.choice(sorted(state) or ["a"])
            parts, action = name.split("."), random.choice(["drop", "prune", "rename", "reshape", "resize"])
            at = random.randrange(len(parts))
            if action == "prune":
                state = {key: value for key, value in state.items() if key.split(".")[: at + 1] != parts[: at + 1]}
                continue
            shape = list(state.pop(name, torch.zeros(1)).shape)
            if action == "rename":
                parts[at] = random.choice(["0", "1", "7", "999", "-1", "", "conv", "up", "resnets", "9" * 30])
            elif action == "reshape":
                shape = [random.choice([0, 1, 3, 8]) for _ in range(random.randrange(6))]
            elif shape:
                shape[random.randrange(len(shape))] = random.choice([0, 1, 2, 5, 16])
            if action != "drop":
                state[".".join(parts)] = torch.ones(shape)
        try:
            loaded = vaezoo.load(state, config=hidden)
        except vaezoo.CheckpointError as error:
            assert "\n" not in str(error)
            return
        stored = (sum(t.numel() for t in weights.values() if t.ndim) for weights in (loaded.state_dict(), state))
        assert len(set(stored)) == 1 or any("beside" in str(w.message) for w in recwarn) or kind == "ltx"
        if loaded.decoder is not None:
            z = latents(loaded, 2, batch=1, latent=(2, 2))
            assert loaded.decode(z).shape == loaded.pixel_shape(z.shape)
        if loaded.encoder is not None:
            x = pixels(loaded, 1, batch=1, latent=(2, 2))
            assert loaded.encode(x).mean.shape == loaded.latent_shape(x.shape)

    check()


PEAK = """
import re, sys, vaezoo
def peak(): return int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) * 1024
vaezoo.load
before = peak()
vae = vaezoo.load(sys.argv[1])
print((peak() - before) / sum(t.nbytes for t in vae.state_dict().values()))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
@pytest.mark.parametrize("suffix", [".safetensors", pytest.param(".ckpt", marks=pytest.mark.slow)])
@pytest.mark.slow
def test_loading_from_an_all_in_one_file_peaks_near_the_autoencoders_size(suffix, tmp_path):
    state = {
        f"first_stage_model.{k}": torch.ones(v.shape)
        for k, v in vaezoo.create("sd15-vae", device="meta").state_dict().items()
    }
    state["model.diffusion_model.weight"] = torch.zeros(100_000_000)
    file = tmp_path / f"all{suffix}"
    (save_file if suffix == ".safetensors" else torch.save)(state, file)
    ratio = float(python("-c", PEAK, file).stdout)
    file.unlink()
    assert 0.9 < ratio <= 1.2
