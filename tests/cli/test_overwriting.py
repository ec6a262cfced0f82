"""No command replaces a file but its own earlier result for the same job, and none ever replaces an input."""

import shutil

import pytest
from PIL import Image, PngImagePlugin

import vaezoo
from tests.media import contents, pan, photo, vaezoo_command, write_video
from tests.zoo import small
from weights_convert._cli import main as convert

TRAIN = "--perceptual none --steps 1 --size 8 --batch-size 1"


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "in").mkdir()
    photo(16, 16).save("in/a.png")
    write_video("in/b.mp4", pan(5, 16, 16))
    vaezoo.save(small("wan"), "vae/model.safetensors")
    vaezoo.data.encode("demo-vae", "in", "L")


@pytest.fixture
def refused(tmp_path, capsys):
    def check(command, words, run=vaezoo_command):
        before = contents(tmp_path)
        assert run(*command.split()) == 1
        assert words in capsys.readouterr().err.splitlines()[-1]
        assert contents(tmp_path) == before

    return check


@pytest.mark.parametrize(
    ("command", "output"),
    [
        ("decode demo-vae L out", "out/b.mp4.mp4"),
        ("decode demo-vae L/b.mp4.safetensors b.webm", "b.webm"),
        ("roundtrip demo-vae in/a.png", "a-roundtrip.png"),
        ("roundtrip demo-vae in -o out", "out/a.png.png"),
        *((f"roundtrip demo-vae in/a.png -o o.{e}", f"o.{e}") for e in ("jpg", "webp", "gif", "bmp", "tif", "avif")),
        ("compare demo-vae --data in -o sheet.png", "sheet.png"),
        ("pack L out", "out/latents-000000.tar"),
        *((f"finetune demo-vae in out {TRAIN}", f"out/{name}") for name in ("model.safetensors", "state.pt")),
    ],
)
@pytest.mark.quick_cases(r"webm|roundtrip\.png|pack")
def test_a_command_replaces_its_own_result_and_no_other_file(command, output, refused):
    assert [vaezoo_command(*command.split()) for _ in range(2)] == [0, 0]
    if not output.endswith(("tar", "safetensors", "pt")):
        assert vaezoo.data.read(output).numel()
    shutil.copy("vae/model.safetensors" if output.endswith("safetensors") else "in/a.png", output)
    refused(command, "--force")
    assert [vaezoo_command(*command.split(), *force) for force in (["--force"], [])] == [0, 0]


def test_the_result_of_another_job_is_kept(refused, tmp_path):
    assert vaezoo_command("roundtrip", "demo-vae", "in/a.png") == 0
    refused("roundtrip vae in/a.png -o a-roundtrip.png", "--force")
    assert vaezoo_command("finetune", "vae", "in", "out", *TRAIN.split()) == 0
    refused(f"finetune vae in out {TRAIN} --lr 1", "lr=1e-05")
    (tmp_path / "out" / "state.pt").unlink()
    refused(f"finetune vae in out {TRAIN}", "--force")


@pytest.mark.parametrize(
    "command",
    [
        f"finetune vae/model.safetensors in vae {TRAIN}",
        f"finetune vae in in/../vae {TRAIN}",
        "roundtrip demo-vae in/a.png -o in/../in/a.png",
        "compare demo-vae --data in -o in/a.png",
        "decode demo-vae L/a.png.safetensors L/a.png.safetensors",
    ],
)
def test_an_input_is_never_an_output(command, refused):
    refused(f"{command} --force", "is an input")


def test_the_converter_follows_the_same_rule(refused):
    refused("convert vae vae/model.safetensors --dtype fp16 --force", "is an input", lambda *args: convert(args))
    refused("convert demo-vae vae/model.safetensors", "--force", lambda *args: convert(args))


@pytest.mark.parametrize(
    ("command", "output"),
    [
        ("roundtrip demo-vae in/a.png -o o.png", "o.png"),
        ("decode demo-vae L/b.mp4.safetensors b.mkv", "b.mkv"),
        pytest.param("compare demo-vae --data in -o sheet.jpg", "sheet.jpg", marks=pytest.mark.slow),
        pytest.param(f"finetune demo-vae in out {TRAIN}", "out/validation.png", marks=pytest.mark.slow),
    ],
)
def test_a_result_that_was_edited_is_kept_even_with_its_metadata(command, output, refused, tmp_path):
    assert vaezoo_command(*command.split()) == 0
    content = bytearray((tmp_path / output).read_bytes())
    content[-80] ^= 1
    (tmp_path / output).write_bytes(content)
    refused(command, "edited")


def test_a_round_trip_goes_beside_an_edited_one(tmp_path):
    assert vaezoo_command("roundtrip", "demo-vae", "in/a.png") == 0
    with Image.open("a-roundtrip.png") as picture:
        (metadata := PngImagePlugin.PngInfo()).add_text("Software", picture.info["Software"])
        edited = picture.rotate(90)
    edited.save("a-roundtrip.png", pnginfo=metadata)
    before = (tmp_path / "a-roundtrip.png").read_bytes()
    assert vaezoo_command("roundtrip", "demo-vae", "in/a.png") == 0
    assert (tmp_path / "a-roundtrip.png").read_bytes() == before
    assert (tmp_path / "a-roundtrip-2.png").exists()
