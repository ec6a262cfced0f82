"""The commands and the ComfyUI node take the card by default, and give the CPU's results there."""

import json
import logging

import numpy as np
import pytest
import safetensors.torch
import torch
from PIL import Image

import vaezoo
import vaezoo.comfyui
from tests.comfyui import stand_in
from tests.media import pan, photo, vaezoo_command, write_video
from tests.zoo import close, least, noise, published_as, small


@pytest.fixture
def workplace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "media").mkdir()
    photo(16, 12).save("media/a.png")
    write_video("media/b.mp4", pan(5, 16, 12))
    vaezoo.save(least("wan"), "model")
    return tmp_path


def on_the_card(*arguments):
    """Runs a command without `--device`."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    assert vaezoo_command(*arguments) == 0
    assert torch.cuda.max_memory_allocated() > before


def assert_same_picture(first, second):
    first, second = (np.array(Image.open(path)).astype(int) for path in (first, second))
    assert np.abs(first - second).max() <= 1


@pytest.mark.each_allocator
def test_roundtrip_through_triton(workplace):
    on_the_card("roundtrip", "model", "media/a.png", "-o", "card.png")
    assert vaezoo_command("roundtrip", "model", "media/a.png", "-o", "cpu.png", "--device=cpu") == 0
    assert_same_picture("card.png", "cpu.png")


@pytest.mark.each_allocator
def test_encode_and_decode(workplace, quick_backend):
    on_the_card("encode", "model", "media", "card")
    on_the_card("decode", "model", "card", "card-decoded")
    assert vaezoo_command("encode", "model", "media", "cpu", "--device=cpu") == 0
    assert vaezoo_command("decode", "model", "cpu", "cpu-decoded", "--device=cpu") == 0
    files = [sorted((workplace / name).glob("*.safetensors")) for name in ("card", "cpu")]
    assert len(files[0]) == 2
    for found, expected in zip(*files, strict=True):
        torch.testing.assert_close(*map(safetensors.torch.load_file, (found, expected)), rtol=0, atol=1e-3)
    assert_same_picture(*(next((workplace / name).glob("*.png")) for name in ("card-decoded", "cpu-decoded")))


@pytest.mark.each_allocator
def test_compare(workplace, quick_backend, capsys):
    on_the_card("compare", "model", "--data=media", "--json")
    (found,) = json.loads(capsys.readouterr().out)
    assert vaezoo_command("compare", "model", "--data=media", "--json", "--device=cpu") == 0
    (expected,) = json.loads(capsys.readouterr().out)
    assert found["psnr"] == pytest.approx(expected["psnr"], abs=0.01)


@pytest.mark.each_allocator
def test_check_passes_on_both_backends(workplace, capsys):
    vaezoo.save(least("kl"), "pictures")
    on_the_card("check", "pictures", "--size=8", "--json")
    results = json.loads(capsys.readouterr().out)["results"]
    assert {row["backend"] for row in results if row["ok"]} == {"torch", "triton", "diffusers"}


@pytest.mark.parametrize("options", [(), ("--bf16", "--adversarial=0.1", "--max-memory=1GiB")])
def test_finetune(workplace, quick_backend, options):
    settings = ("--perceptual=none", "--size=8", "--frames=5", "--steps=2", "--lr=1e-3", *options)
    on_the_card("finetune", "model", "media", "card", *settings)
    tuned, start = (vaezoo.load(path).decoder.conv_out.weight for path in ("card/model.safetensors", "model"))
    assert tuned.isfinite().all()
    assert not torch.equal(tuned, start)


@pytest.mark.each_allocator
def test_the_node(monkeypatch, quick_backend, tmp_path):
    warnings = []
    monkeypatch.setattr(logging.getLogger("vaezoo"), "warning", lambda _, reason: warnings.append(reason))
    comfy, vae, path = stand_in.install(monkeypatch), small("wan"), tmp_path / "vae.safetensors"
    with published_as("wan2.1-vae", vae):
        vaezoo.save(vae, path, "comfyui")
    with safetensors.safe_open(path, "pt") as file, torch.inference_mode():
        stock = comfy.sd.VAE(sd=safetensors.torch.load_file(path), metadata=file.metadata())
        pixels = noise(5, 16, 24, 3) / 2 + 0.5
        z = stock.encode(pixels)
        expected = stock.decode(z)
        stock.device = stock.patcher.load_device = torch.device("cuda", 0)
        node = vaezoo.comfyui.swap(stock, "1GiB")
        found = node.encode(pixels)
        assert found.is_cuda
        close(found.cpu(), z, 1e-4)
        close(node.decode(found), expected, 1e-4)
        assert not warnings
        monkeypatch.setattr(stand_in, "RESERVED", torch.cuda.mem_get_info()[1])  # As by --reserve-vram.
        close(node.decode(z), expected, 1e-4)
        assert ["it needs at least" in reason for reason in warnings] == [True]
