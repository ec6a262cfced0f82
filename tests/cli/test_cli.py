"""`vaezoo list`, `roundtrip` and `compare`."""

import json

import numpy as np
import pytest
import skimage
from PIL import Image

import vaezoo
from tests.media import pan, photo, read_video, vaezoo_command, write_video
from tests.processes import python
from tests.zoo import IN_DIFFUSERS, every_family, every_model, small
from vaezoo._cli.arguments import parser
from vaezoo.data import _videos
from vaezoo.training import _comparing


def report(capsys, *args):
    capsys.readouterr()
    assert vaezoo_command("roundtrip", *args, "--json") == 0
    return json.loads(capsys.readouterr().out)


@pytest.mark.parametrize("arguments", [["vaezoo", "list"], ["vaezoo", "--help"], ["weights_convert", "--help"]])
def test_help_and_list_need_no_torch(arguments):
    result = python("-X", "importtime", "-m", *arguments)
    assert "torch" not in result.stderr
    assert "list" not in arguments or all(name in result.stdout for name in vaezoo.list_models())


def test_the_first_command_runs_offline_on_the_bundled_sample(tmp_path):
    output = python("-m", "vaezoo", "roundtrip", "demo-vae", cwd=tmp_path, HF_HUB_OFFLINE=1).stdout
    assert "(1, 16, 38, 57)" in output
    assert Image.open(tmp_path / "sample-roundtrip.png").size == (451, 300)


@pytest.mark.parametrize("name", ["chelsea", "coffee"])
def test_the_demo_model_reaches_24_db_on_unseen_photographs(name, tmp_path, capsys):
    original = getattr(skimage.data, name)()
    Image.fromarray(original).save(tmp_path / "in.png")
    (result,) = report(capsys, "demo-vae", tmp_path / "in.png", "-o", tmp_path / "out.png")["files"]
    written, metrics = np.array(Image.open(tmp_path / "out.png")), skimage.metrics
    assert result["psnr"] == pytest.approx(metrics.peak_signal_noise_ratio(original, written), abs=1e-3)
    expected = metrics.structural_similarity(
        original, written, channel_axis=2, gaussian_weights=True, use_sample_covariance=False
    )
    assert result["ssim"] == pytest.approx(expected, abs=1e-3)
    assert result["psnr"] >= 24


@every_family
def test_a_folder_of_any_sizes_comes_back_side_by_side(kind, tmp_path, capsys):
    vaezoo.save(small(kind), tmp_path / "vae")
    (tmp_path / "in").mkdir()
    photo(1, 1).save(tmp_path / "in" / "dot.png")
    photo(45, 37).save(tmp_path / "in" / "odd.jpg")
    write_video(tmp_path / "in" / "clip.mp4", pan(12, 21, 15))
    found = report(capsys, tmp_path / "vae", tmp_path / "in", "-o", tmp_path / "out", "--side-by-side")
    assert {r["file"]: r["size"] for r in found["files"]} == {
        "clip.mp4": [12, 15, 21],
        "dot.png": [1, 1],
        "odd.jpg": [37, 45],
    }
    assert found["overall"]["psnr"] == pytest.approx(np.mean([r["psnr"] for r in found["files"]]))
    assert Image.open(tmp_path / "out" / "odd.jpg.png").size == (90, 37)
    assert read_video(tmp_path / "out" / "clip.mp4.mp4").shape == (12, 15, 42, 3)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("demo-vae absent.png", "no such file"),
        ("demo a.png", "Did you mean 'demo-vae'"),
        ("demo-vae a.png -o a.png", "would be lost"),
        ("demo-vae a.png -o b.txt", "must end in"),
        ("demo-vae broken.png", "broken.png: cannot be read"),
        ("demo-vae a.png --device gpu", "not available"),
        ("demo-vae a.png --max-memory 1KB", "smallest budget"),
    ],
)
def test_a_mistake_gets_one_line(arguments, words, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    photo().save("a.png")
    (tmp_path / "broken.png").write_text("no picture")
    assert vaezoo_command("roundtrip", *arguments.split()) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert words in line


@pytest.mark.parametrize(("package", "file", "extra"), [("PIL", "a.png", "image"), ("av", "a.mp4", "video")])
@pytest.mark.slow
def test_a_missing_extra_gets_the_install_command(package, file, extra, tmp_path):
    (tmp_path / file).touch()
    code = f"import sys; sys.modules[{package!r}] = None; from vaezoo._cli import main; sys.exit(main())"
    (line,) = python("-c", code, "roundtrip", "demo-vae", tmp_path / file, expect=1).stderr.splitlines()
    assert f"pip install '.[{extra}]'" in line


def test_compare_scores_each_model_as_roundtrip_does(tmp_path, capsys):
    vaezoo.save(small("kl"), other := tmp_path / "vae")
    (tmp_path / "in").mkdir()
    photo(64, 48).save(tmp_path / "in" / "a.png")
    write_video(tmp_path / "in" / "b.mp4", pan(5, 32, 32))
    models, sheet = [other, "demo-vae"], tmp_path / "sheet.png"
    expected = [report(capsys, model, tmp_path / "in")["overall"] for model in models]
    assert vaezoo_command("compare", *models, "--data", tmp_path / "in", "--json", "-o", sheet) == 0
    rows = json.loads(capsys.readouterr().out)
    assert [row["model"] for row in rows] == list(map(str, models))
    for row, overall in zip(rows, expected):
        assert (row["psnr"], row["ssim"]) == pytest.approx((overall["psnr"], overall["ssim"]))
        assert row["peak_bytes"] > 0 and row["seconds"] > 0
    assert rows[0]["latent_values_per_pixel"] == 4 / 4**2
    assert Image.open(sheet).size == (3 * 192, 14 + 2 * (48 + 32))

    (tmp_path / "in" / "broken.png").touch()
    assert vaezoo_command("compare", *models, "--data", tmp_path / "in", "--buckets", "16x24", "--frames", 1) == 1
    table, errors = capsys.readouterr()
    assert len(table.splitlines()) == 3 and "broken.png" in errors


def test_every_help_text_is_ascii():
    (commands,) = (action.choices for action in parser()._actions if action.choices)
    assert all(command.format_help().isascii() for command in commands.values())


def test_compare_measures_only_the_start_of_a_clip(tmp_path, monkeypatch):
    """The measurement keeps a record of every allocation, so its own memory grows with what it watches."""
    write_video(tmp_path / "a.mp4", pan(120, 8, 8))
    watched, frames, read_frame = [], [], _videos._values
    monkeypatch.setattr(_videos, "_values", lambda *given: frames.append(1) or read_frame(*given))

    def peak_memory(run, device):
        frames.clear()
        run()
        watched.append(len(frames))
        return 1, None

    monkeypatch.setattr(_comparing, "peak_memory", peak_memory)
    assert vaezoo_command("compare", "demo-vae", "--data", tmp_path) == 0
    assert watched == [33]


@every_model
def test_check_finds_that_every_model_agrees_with_diffusers(kind, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(
        "vaezoo._kernels.select.available", lambda device: ["torch"]
    )  # Interpreted Triton takes minutes.
    vaezoo.save(small(kind), tmp_path)
    assert vaezoo_command("check", tmp_path, "--size=16", "--json") == 0
    backends = {row["backend"] for row in json.loads(capsys.readouterr().out)["results"]}
    assert ("diffusers" in backends) == (kind in IN_DIFFUSERS)


def test_round_trips_through_two_models_lie_side_by_side(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    photo().save("a.png")
    vaezoo.save(small("kl"), "other")
    assert vaezoo_command("roundtrip", "demo-vae", "a.png") == 0
    first = (tmp_path / "a-roundtrip.png").read_bytes()
    assert [vaezoo_command("roundtrip", "other", "a.png") for _ in range(2)] == [0, 0]
    assert {path.name for path in tmp_path.glob("a-*")} == {"a-roundtrip.png", "a-roundtrip-2.png"}
    assert (tmp_path / "a-roundtrip.png").read_bytes() == first
