"""`vaezoo finetune`."""

import json
import os
import shutil
import subprocess
import time

import pytest
import torch
from PIL import Image

import vaezoo
from tests.conftest import ROOT
from tests.media import contents, pan, photo, vaezoo_command, write_video
from tests.processes import command, environment, python
from tests.zoo import close, every_family, pixels, small, smallest
from vaezoo._registry import DATA
from vaezoo.data import _companions, read
from vaezoo.training import psnr
from vaezoo.training._recipe import _update_average
from vaezoo.training._statistics import with_measured_statistics


def arguments(tmp_path, kind, out):
    data = tmp_path / "data"
    if not data.exists():
        data.mkdir()
        for i in range(3):
            photo(shift=9 * i).save(data / f"{i}.png")
        write_video(data / "clip.mp4", pan(12))
        vaezoo.save(small(kind), tmp_path / "start")
    return [
        *("-m", "vaezoo", "finetune", "--perceptual=none"),
        tmp_path / "start",
        data,
        tmp_path / out,
        "--size=8",
        f"--frames={9 if kind == 'cogvideox' else 5}",
        "--lr=3e-3",
        "--batch-size=2",
    ]


def same_runs(folder, other, tolerance):
    states = [torch.load(run / "state.pt") for run in (folder, other)]
    for part in ("model", "discriminator", "average"):
        torch.testing.assert_close(states[0][part], states[1][part], rtol=0, atol=tolerance)
    torch.testing.assert_close(
        *(vaezoo.load(run / "model.safetensors").state_dict() for run in (folder, other)), rtol=0, atol=tolerance
    )


def finetune(tmp_path, kind, *more, out="out"):
    return vaezoo_command(*arguments(tmp_path, kind, out)[2:], *more)


def metrics(folder):
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


@pytest.mark.slow
def test_a_killed_run_resumes_to_the_weights_of_an_unbroken_one(tmp_path):
    settings = [
        "--steps=24",
        "--save-every=3",
        "--accumulate=2",
        "--ema=0.5",
        "--adversarial=0.01",
        "--adversarial-start=2",
    ]
    output = python(*arguments(tmp_path, "wan", "whole"), *settings).stdout
    x = read(tmp_path / "data" / "0.png")[None]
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
    same_runs(tmp_path / "broken", tmp_path / "whole", 0)
    assert (tmp_path / "broken" / "metrics.jsonl").read_text() == (tmp_path / "whole" / "metrics.jsonl").read_text()


@pytest.mark.parametrize(
    ("kind", "options", "tolerance"),
    [
        ("wan", "--checkpointing --decoder-only --augment", 1e-4),
        ("taesd", "--checkpointing --compile --bf16", 1e-2),
    ],
)
@pytest.mark.slow
def test_two_ranks_train_as_one_process_does_with_twice_the_accumulation(kind, options, tolerance, tmp_path):
    settings = ["--steps=3", "--lr=1e-4", "--ema=0.9", "--adversarial=0.5", "--adversarial-start=1", *options.split()]
    python(*arguments(tmp_path, kind, "one"), *settings, "--accumulate=4")
    python(*arguments(tmp_path, kind, "two"), *settings, "--accumulate=2", processes=2)
    # Adam's first steps keep little more than a gradient's sign. Its running mean has the gradients themselves.
    for optimizer in ("optimizer", "discriminator_optimizer"):
        states = (torch.load(tmp_path / run / "state.pt")[optimizer]["state"].values() for run in ("two", "one"))
        two, one = (torch.cat([entry["exp_avg"].flatten() for entry in state]) for state in states)
        assert (two - one).norm() <= tolerance * one.norm()
    before, after = small(kind), vaezoo.load(tmp_path / "two" / "model.safetensors")
    assert torch.equal(next(after.encoder.parameters()), next(before.encoder.parameters())) == (
        "--decoder-only" in options
    )
    assert not torch.equal(next(after.decoder.parameters()), next(before.decoder.parameters()))


@every_family
@pytest.mark.quick_cases("kl")
def test_every_family_trains_against_a_discriminator(kind, tmp_path):
    assert finetune(tmp_path, kind, "--steps=2", "--adversarial=0.1", "--checkpointing", "--bf16") == 0
    assert {"psnr", "ssim", "loss", "discriminator_term"} <= metrics(tmp_path / "out")[-1].keys()
    before, after = (vaezoo.load(tmp_path / name).decoder.parameters() for name in ("start", "out/model.safetensors"))
    changed = [not torch.equal(old, new) for old, new in zip(before, after)]
    assert sum(changed) > len(changed) / 2


def test_the_saved_model_is_the_average_and_a_finished_run_can_go_on(tmp_path):
    weights = []
    for steps in (1, 2):
        assert finetune(tmp_path, "kl", f"--steps={steps}", "--ema=0.75") == 0
        weights.append(torch.load(tmp_path / "out" / "state.pt")["model"]["decoder.conv_out.weight"])
    assert not torch.equal(*weights)
    close(
        vaezoo.load(tmp_path / "out" / "model.safetensors").decoder.conv_out.weight,
        2 / 11 * weights[0] + 9 / 11 * weights[1],  # The decay after one update is (1 + 1) / (10 + 1).
        1e-7,
    )
    assert [line["step"] for line in metrics(tmp_path / "out")] == [0, 1, 2]


@pytest.mark.slow
def test_a_damaged_demo_model_recovers(tmp_path, no_grad):
    vae, x = vaezoo.load("demo-vae"), read(DATA / "sample.jpg")[None, :, :96, :96]
    sound = psnr(vae(x)[0], x)
    torch.manual_seed(0)
    vae.decoder.conv_out.weight.mul_(0.5)
    vae.decoder.conv_out.bias.add_(0.2)
    vaezoo.save(vae, tmp_path / "damaged")
    (tmp_path / "data").mkdir()
    for i in range(6):
        photo(64, 64, 9 * i).save(tmp_path / "data" / f"{i}.png")
    options = ["--decoder-only", "--steps=40", "--size=32", "--lr=1e-3", "--perceptual=none"]
    with torch.enable_grad():
        assert vaezoo_command("finetune", tmp_path / "damaged", tmp_path / "data", tmp_path / "out", *options) == 0
    damaged, tuned = psnr(vae(x)[0], x), psnr(vaezoo.load(tmp_path / "out" / "model.safetensors")(x)[0], x)
    assert tuned > damaged + 0.5 * (sound - damaged) > damaged + 3


def test_a_broken_file_is_named_and_the_output_is_no_data(tmp_path, capsys):
    arguments(tmp_path, "kl", "")
    photo().save(tmp_path / "data" / "cut.jpg")
    os.truncate(tmp_path / "data" / "cut.jpg", 700)
    for steps in (8, 9):
        assert finetune(tmp_path, "kl", f"--steps={steps}", out="data/out") == 0
    assert "cut.jpg: cannot be read" in capsys.readouterr().err
    (tmp_path / "data" / "1.png").rename(tmp_path / "data" / "1b.png")
    assert finetune(tmp_path, "kl", "--steps=10", out="data/out") == 1
    assert "1.png, 1b.png" in capsys.readouterr().err


def test_a_full_disk_gets_one_line_and_keeps_the_last_state(tmp_path, capsys, monkeypatch):
    assert finetune(tmp_path, "kl", "--steps=1") == 0

    def full(*_):
        raise RuntimeError("[enforce fail at inline_container.cc] unexpected pos") from OSError(
            28, "No space left on device"
        )

    monkeypatch.setattr(torch, "save", full)
    assert finetune(tmp_path, "kl", "--steps=2") == 1
    assert "state.pt: cannot be written" in capsys.readouterr().err.splitlines()[-1]
    assert torch.load(tmp_path / "out" / "state.pt")["step"] == 1


def test_a_run_resumes_with_its_own_loss(tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT / "tests" / "fixtures")
    shutil.copytree("run-v1", tmp_path / "run")
    settings = ["--steps=2", "--size=8", "--frames=5", "--batch-size=1"]
    assert vaezoo_command("finetune", "model-v1-folder", "media", tmp_path / "run", *settings) == 0
    assert torch.load(tmp_path / "run" / "state.pt")["settings"]["perceptual"] == "none"


def test_the_average_warms_up_to_its_decay():
    averages = [torch.zeros(3)]
    _update_average(0.75, averages, [torch.ones(3)], 1000)
    close(averages[0], torch.full((3,), 0.25))


@pytest.mark.parametrize("damage", [float("nan"), 1e38])
def test_a_diverged_step_keeps_the_last_good_model(damage, tmp_path, capsys, monkeypatch):
    assert finetune(tmp_path, "kl", "--steps=1") == 0
    before = contents(tmp_path / "out")
    monkeypatch.setattr(torch.optim.AdamW, "step", lambda self: self.param_groups[0]["params"][0].data.fill_(damage))
    assert finetune(tmp_path, "kl", "--steps=2") == 1
    assert "not finite" in capsys.readouterr().err and contents(tmp_path / "out") == before


@pytest.mark.parametrize(
    ("change", "words"), [("edit", "same.bmp"), ("validation", "validation files"), ("model", "other weights")]
)
@pytest.mark.quick_cases("edit")
def test_a_run_does_not_resume_on_other_inputs(change, words, tmp_path, capsys):
    arguments(tmp_path, "kl", "")
    for name, shift in (("data/same.bmp", 0), ("one/a.bmp", 1), ("two/a.bmp", 2)):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        photo(shift=shift).save(tmp_path / name)
    assert finetune(tmp_path, "kl", "--steps=1", "--validation", tmp_path / "one") == 0
    os.utime(tmp_path / "data" / "1.png")
    assert finetune(tmp_path, "kl", "--steps=2", "--validation", tmp_path / "one") == 0
    if change == "edit":
        photo(shift=5).save(tmp_path / "data" / "same.bmp")
    if change == "model":
        vaezoo.save(small("wan"), tmp_path / "start")
    validation = tmp_path / ("two" if change == "validation" else "one")
    assert finetune(tmp_path, "kl", "--steps=3", "--validation", validation) == 1
    assert words in capsys.readouterr().err.splitlines()[-1]


def test_a_run_that_was_killed_before_it_wrote_its_model_writes_it(tmp_path):
    assert finetune(tmp_path, "kl", "--steps=1") == 0
    earlier = (model := tmp_path / "out" / "model.safetensors").read_bytes()
    assert finetune(tmp_path, "kl", "--steps=2") == 0
    model.write_bytes(earlier)
    assert finetune(tmp_path, "kl", "--steps=2") == 0
    torch.testing.assert_close(vaezoo.load(model).state_dict(), torch.load(tmp_path / "out" / "state.pt")["model"])


@pytest.mark.parametrize("kind", ["kl", "wan", "flux2", "ltx", "dc", "hunyuan"])
def test_measured_statistics_normalise_the_latents(kind, tmp_path, no_grad):
    x = pixels(vae := small(kind), 5)
    vaezoo.save(with_measured_statistics(vae, x.split(1)), tmp_path)
    z = vaezoo.load(tmp_path).normalize(vae.encode(x).mode())
    assert z.std().item() == pytest.approx(1, abs=0.01)


def test_a_fresh_model_gets_its_own_statistics(tmp_path):
    data = arguments(tmp_path, "kl", "")[5]
    options = ["--fresh", "--steps=1", "--size=16", "--frames=1", "--perceptual=none"]
    assert vaezoo_command("finetune", "demo-vae", data, tmp_path / "out", *options) == 0
    own, published = (vaezoo.inspect(model).config for model in (tmp_path / "out" / "model.safetensors", "demo-vae"))
    assert max(own["latents_std"]) < min(published["latents_std"])


@pytest.mark.parametrize(
    "option", [f"--seed={2**64}", "--device=meta", "--lr=nan", "--ema=1", "--steps=0", "--workers=-1"]
)
def test_a_bad_option_gets_one_line(option, tmp_path, capsys):
    assert finetune(tmp_path, "kl", option) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert option[2:].partition("=")[0] in line and not (tmp_path / "out").exists()


@pytest.mark.slow
def test_a_budget_changes_no_weight_and_one_that_is_too_small_is_refused_at_once(tmp_path, capsys):
    vae, shape = small("wan"), (1, 3, 5, 8, 8)
    shapes = {"encode": shape, "decode": vae.latent_shape(shape)}
    budget = max(smallest(vae, *pair, backward=True) for pair in shapes.items())
    common = ("--steps=2", "--batch-size=1", "--lr=1e-4")
    finetune(tmp_path, "wan", *common, out="plain")
    finetune(tmp_path, "wan", *common, f"--max-memory={budget}", out="bounded")
    assert metrics(tmp_path / "bounded")[-1]["loss"] == pytest.approx(metrics(tmp_path / "plain")[-1]["loss"], rel=1e-4)
    assert finetune(tmp_path, "wan", *common, "--max-memory=1kB") != 0
    assert "smallest budget" in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


def test_a_run_goes_on_with_a_control_image_that_it_began_with(tmp_path, monkeypatch):
    options = arguments(tmp_path, "kl", "out")[2:]
    photo().save(tmp_path / "data" / "1.depth.png")
    with monkeypatch.context() as earlier_release:
        earlier_release.setattr(_companions, "reason_for_picture", lambda *_: None)
        assert vaezoo_command(*options, "--steps=1") == 0
    assert vaezoo_command(*options, "--steps=2") == 0
    assert "1.depth.png" in torch.load(tmp_path / "out" / "state.pt")["sources"]
