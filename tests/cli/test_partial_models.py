"""The commands on previews, on files with one half, and on configs without weights."""

import json

import pytest

import vaezoo
from tests.media import pan, photo, vaezoo_command, write_video
from tests.zoo import least, small
from vaezoo._registry import RECORDS

TRAIN = "--perceptual none --steps 1 --size 8 --batch-size 1"
VIDEO_PREVIEWS = [name for name, record in RECORDS.items() if record.summary[0] == "taehv"]


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "in").mkdir()
    photo(16, 16).save("in/a.png")


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name == "taecvx" else pytest.mark.slow) for name in VIDEO_PREVIEWS]
)
def test_every_preview_takes_clips_of_any_length_there_and_back(name):
    widths = (64, 64, 64, 4) if name.endswith("-wide") else (4,) * 4  # A wide decoder works in groups of 64.
    vaezoo.save(vaezoo.create(name, encoder_width=4, decoder_widths=widths), "vae.safetensors")
    for frames in (1, 4, 9, 26):
        write_video("in/b.mp4", pan(frames, 16, 16))
        for command in ("roundtrip {} in/b.mp4 -o back.mp4", "encode {} in/b.mp4 L", "decode {} L out"):
            assert vaezoo_command(*command.format("vae.safetensors").split(), "--force") == 0
        assert [vaezoo.data.read(file).shape[1] for file in ("back.mp4", "out/b.mp4.mp4")] == [frames] * 2


@pytest.mark.parametrize(
    ("command", "absent"),
    [
        *((f"finetune half.safetensors in out {TRAIN}", half) for half in ("encoder", "decoder")),
        *(("compare demo-vae half.safetensors --data in", half) for half in ("encoder", "decoder")),
        ("roundtrip half.safetensors in", "encoder"),
        ("encode half.safetensors in out", "encoder"),
        ("decode half.safetensors L out --any-model", "decoder"),
    ],
)
def test_a_command_names_the_half_that_it_lacks(command, absent, capsys, tmp_path):
    vae = least("kl")
    vaezoo.data.encode(vae, "in", "L", progress=False)
    for part in (absent, "quant_conv" if absent == "encoder" else "post_quant_conv"):
        setattr(vae, part, None)
    vaezoo.save(vae, "half.safetensors")
    assert vaezoo_command(*command.split()) == 1
    assert f"half.safetensors: the {absent} is absent" in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("source", ["config", *(pytest.param(s, marks=pytest.mark.slow) for s in ("a.json", "whole"))])
def test_a_fresh_run_takes_any_config_and_resumes(source, tmp_path):
    vae = least("kl")
    vaezoo.save(vae, "whole")
    (tmp_path / "config").mkdir()
    for file in ("config/config.json", "a.json"):
        (tmp_path / file).write_text(json.dumps(vae.arch.to_config()))
    for steps in ("1", "2"):
        assert vaezoo_command("finetune", source, "in", "out", "--fresh", *TRAIN.split(), "--steps", steps) == 0
    trained = vaezoo.load("out/model.safetensors")
    assert not trained.arch.differences(vae.arch)


def test_encode_pads_a_tiny_picture_to_the_least_size_that_a_model_takes():
    vae = small("h3")
    photo(vae.spatial_factor, 3).save("in/a.png")
    assert not vaezoo.data.encode(vae, "in", "L", progress=False).failed
    assert vaezoo.LatentDataset("L", normalize=False)[0].shape[-2:] == (vae.arch.least_latent_side,) * 2
