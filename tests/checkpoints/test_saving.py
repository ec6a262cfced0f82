"""Writing checkpoints, and the conversion scripts."""

import json
import os
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file

import vaezoo
from tests.checkpoints.test_loading import GUESSABLE, LAYOUTS, same_weights
from tests.processes import python
from tests.zoo import IN_DIFFUSERS, every_model, oracle, small
from weights_convert._cli import main


@every_model
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_any_layout_to_any_other_and_back_is_bit_identical(kind, dtype, tmp_path):
    vae = small(kind).to(dtype)
    vaezoo.save(vae, source := tmp_path / "start")
    for i, layout in enumerate([*LAYOUTS[vae.arch.family], "diffusers"]):
        target = tmp_path / f"{i}.safetensors"
        assert main(["convert", str(source), str(target), "--to", layout]) == 0
        assert vaezoo.inspect(target).layout == (layout if kind in IN_DIFFUSERS else LAYOUTS[vae.arch.family][0])
        source = target
    assert source.read_bytes() == (tmp_path / "start" / "diffusion_pytorch_model.safetensors").read_bytes()
    loaded = vaezoo.load(source, dtype=dtype)
    same_weights(loaded, vae)
    assert loaded.arch == vae.arch


@pytest.mark.parametrize("kind", IN_DIFFUSERS)
def test_diffusers_loads_our_folders(kind, tmp_path):
    vae = small(kind)
    vaezoo.save(vae, tmp_path)
    same_weights(type(oracle(vae)).from_pretrained(tmp_path), vae)


@pytest.mark.parametrize(
    ("kind", "layout", "options"),
    [
        ("kl", "ldm", {}),
        ("wan", "wan", {"dim_mult": (1, 2, 4, 4), "temperal_downsample": (False, True, True), "num_res_blocks": 2}),
    ],
)
def test_diffusers_loads_our_single_files(kind, layout, options, tmp_path):
    vae = small(kind, **options)
    vaezoo.save(vae, tmp_path / "config")
    vaezoo.save(vae, file := tmp_path / "a.safetensors", layout)
    same_weights(
        type(oracle(vae)).from_single_file(str(file), config=str(tmp_path / "config"), local_files_only=True), vae
    )


def test_wrapped_and_channels_last_models_save_as_plain_ones(tmp_path):
    vaezoo.save(small("kl"), tmp_path / "plain.safetensors", "ldm")
    vae = small("kl").to(memory_format=torch.channels_last).compile()
    vae.decoder = torch.compile(vae.decoder)
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        vaezoo.save(
            torch.compile(torch.nn.parallel.DistributedDataParallel(vae)), tmp_path / "wrapped.safetensors", "ldm"
        )
    finally:
        torch.distributed.destroy_process_group()
    assert (tmp_path / "wrapped.safetensors").read_bytes() == (tmp_path / "plain.safetensors").read_bytes()


CRAMPED = """
import resource, signal, sys, vaezoo
vae = vaezoo.create("demo-vae")
resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
for path in sys.argv[1:]:
    try:
        vaezoo.save(vae, path)
    except vaezoo.CheckpointError as error:
        print(error, flush=True)
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
vaezoo.save(vae, sys.argv[1])
"""


@pytest.mark.skipif(sys.platform != "linux", reason="limits the size of files")
def test_a_full_disk_or_a_kill_leaves_the_old_file_whole(tmp_path, monkeypatch):
    monkeypatch.setattr("vaezoo._atomic.SWEEPING_SHARE", float("inf"))  # A sweep is then always due.
    vae, paths = small("wan"), [tmp_path / name for name in ("a.safetensors", "b.pth", "folder")]
    for path in paths:
        vaezoo.save(vae, path)
    assert python("-c", CRAMPED, *paths, expect=-25).stdout.count("cannot be written") == 3
    for path in paths:
        same_weights(vaezoo.load(path), vae)
    remains = list(tmp_path.rglob("*.partial"))
    vaezoo.save(vae, paths[0])
    assert remains and all(path.exists() for path in remains)  # They could be a running process's.
    for path in remains:
        os.utime(path, (0, 0))
    vaezoo.save(vae, paths[0])
    assert not list(tmp_path.rglob("*.partial"))


@pytest.mark.parametrize(
    ("name", "layout", "words"),
    [("a.safetensors", "wan", "diffusers, comfyui, ldm, bfl"), ("folder", "ldm", "one file")],
)
def test_a_wrong_layout_is_named(name, layout, words, tmp_path):
    with pytest.raises(vaezoo.CheckpointError, match=words):
        vaezoo.save(small("kl"), tmp_path / name, layout)
    assert not list(tmp_path.iterdir())


@pytest.fixture
def lone(tmp_path):
    save_file(small("kl", **GUESSABLE).state_dict(), tmp_path / "lone.safetensors")
    return str(tmp_path / "lone.safetensors")


def test_convert_neither_overwrites_nor_overflows(lone, tmp_path, capsys):
    target = tmp_path / "out.safetensors"
    target.write_text("precious")
    command = ["convert", lone, str(target), "--dtype", "fp16", "--like", "sdxl-vae"]
    assert main(command) == 1
    assert "--force" in capsys.readouterr().err
    assert target.read_text() == "precious"
    assert main([*command, "--force"]) == 0
    info = vaezoo.inspect(target)
    assert (info.dtype, info.config["scaling_factor"]) == (torch.float16, 0.13025)

    save_file(
        {k: v * (1e7 if k == "decoder.conv_in.weight" else 1) for k, v in load_file(lone).items()},
        tmp_path / "huge.safetensors",
    )
    assert (
        main(["convert", str(tmp_path / "huge.safetensors"), str(tmp_path / "new.safetensors"), "--dtype", "fp16"]) == 1
    )
    assert "decoder.conv_in.weight holds the value" in capsys.readouterr().err
    assert not (tmp_path / "new.safetensors").exists()


def test_inspect_reads_no_weights(lone, capsys, monkeypatch):
    monkeypatch.delattr("vaezoo._checkpoints.files.Container.read")
    assert main(["inspect", lone, "--json"]) == 0
    info = json.loads(capsys.readouterr().out)
    assert [info[key] for key in ("family", "layout", "dtype", "spatial_factor")] == ["kl", "diffusers", "float32", 2]
    assert info["size_bytes"] == sum(tensor.nbytes for tensor in load_file(lone).values())
    assert main(["inspect", "demo-vae"]) == 0
    assert "could be:    demo-vae" in capsys.readouterr().out


def test_verify_tells_same_from_different(lone, tmp_path, capsys):
    same, other = str(tmp_path / "same.pth"), str(tmp_path / "other.safetensors")
    main(["convert", lone, same, "--to", "ldm"])
    assert main(["verify", lone, same]) == 0
    save_file({k: v + (0.5 if k == "decoder.conv_out.bias" else 0) for k, v in load_file(lone).items()}, other)
    assert main(["verify", lone, other]) == 1
    assert "weights: 0.5 (decoder.conv_out.bias)\nlargest difference in outputs: 0.5" in capsys.readouterr().out
    assert main(["verify", lone, other, "--tolerance", "0.6"]) == 0
    assert main(["verify", lone, "demo-vae"]) == 1


@pytest.mark.slow
def test_the_script_follows_convention(tmp_path):
    assert "verify" in python("-m", "weights_convert", "--help").stdout
    assert "usage" in python("-m", "weights_convert", "convert", expect=2).stderr
    assert python("-m", "weights_convert", "verify", tmp_path / "a", tmp_path / "b", expect=2).stderr.count("\n") == 1
