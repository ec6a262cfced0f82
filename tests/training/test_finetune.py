"""examples/finetune.py."""

import subprocess
import time

import pytest
import torch
from PIL import Image

import vaezoo
from tests.checkpoints.test_loading import same_weights
from tests.conftest import ROOT
from tests.media import pan, photo, write_video
from tests.processes import command, environment, python
from tests.zoo import small
from vaezoo._cli import images


def arguments(tmp_path, kind, out):
    data = tmp_path / "data"
    if not data.exists():
        data.mkdir()
        for i in range(3):
            photo(shift=9 * i).save(data / f"{i}.png")
        write_video(data / "clip.mp4", pan(12))
        vaezoo.save(small(kind), tmp_path / "start")
    return [
        "examples/finetune.py",
        tmp_path / "start",
        data,
        tmp_path / out,
        "--size=8",
        "--frames=5",
        "--lr=3e-3",
        "--batch-size=2",
    ]


def test_a_killed_run_resumes_to_the_weights_of_an_unbroken_one(tmp_path):
    settings = ["--steps=24", "--save-every=3", "--accumulate=2"]
    output = python(*arguments(tmp_path, "wan", "whole"), *settings).stdout
    x = images.read(tmp_path / "data" / "0.png", 3, 10**6)[None]
    before, after = (
        10 * torch.log10(4 / (vaezoo.load(tmp_path / name)(x)[0] - x).square().mean()).item()
        for name in ("start", "whole/model.safetensors")
    )
    assert float(output.split()[-2]) == pytest.approx(after, abs=0.01)
    assert after > before + 1
    assert Image.open(tmp_path / "whole" / "validation.png").size == (96, 32)

    broken = [*arguments(tmp_path, "wan", "broken"), *settings]
    with subprocess.Popen(command(*broken), cwd=ROOT, env=environment(), stderr=subprocess.DEVNULL) as run:
        while not (tmp_path / "broken" / "state.pt").exists() and run.poll() is None:
            time.sleep(0.01)
        run.kill()
    assert torch.load(tmp_path / "broken" / "state.pt")["step"] < 24
    assert "lr=0.003" in python(*broken, "--lr=1", expect=1).stderr
    python(*broken)
    same_weights(*(vaezoo.load(tmp_path / name / "model.safetensors") for name in ("whole", "broken")))


def test_two_processes_tune_the_decoder_alone(tmp_path):
    python(
        *arguments(tmp_path, "kl", "out"),
        "--steps=3",
        "--accumulate=2",
        "--decoder-only",
        "--augment",
        "--checkpointing",
        processes=2,
    )
    before, after = small("kl"), vaezoo.load(tmp_path / "out" / "model.safetensors")
    same_weights(after.encoder, before.encoder)
    assert not torch.equal(after.decoder.conv_out.weight, before.decoder.conv_out.weight)
