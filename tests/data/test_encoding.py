"""`vaezoo.data.encode`: captions, flips, masks, windows, and an account of every file."""

import os
import shutil
import sys

import numpy as np
import pytest
import torch
from PIL import Image

import vaezoo
from tests.conftest import ROOT
from tests.media import pan, photo, vaezoo_command, write_video
from tests.zoo import close, small
from vaezoo.data import _images, encode, read

pytestmark = pytest.mark.usefixtures("no_grad")


@pytest.fixture
def vae():
    return small("wan")


@pytest.fixture
def folders(tmp_path):
    (tmp_path / "in").mkdir()
    return tmp_path / "in", tmp_path / "out"


def items(out):
    return list(vaezoo.LatentDataset(out, sample=False, normalize=False, details=True))


def mean(vae, x):
    return vae.encode(x[None], pad=True).mean[0]


def test_every_file_is_accounted_for(vae, folders, monkeypatch):
    source, out = folders
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    _images.lacks_plug_in.cache_clear()
    photo().save(source / "a.png")
    write_video(source / "short.mp4", pan(3))
    for name in ("a.txt", "lone.txt", "b.heic", ".hidden", "broken.jpg"):
        (source / name).write_text("text")
    (source / "link.png").symlink_to("a.png")
    report = encode(vae, source, out, min_frames=5)
    assert (report.written, list(report.failed)) == ([source / "a.png"], [source / "broken.jpg"])
    reasons = {
        "a.txt": "caption",
        "lone.txt": "no picture",
        "b.heic": "pip install pillow-heif",
        ".hidden": "hidden",
        "link.png": "link",
        "short.mp4": "shorter than 5",
    }
    assert {path.name for path in report.ignored} == reasons.keys()
    assert all(reasons[path.name] in reason for path, reason in report.ignored.items())
    assert str(report).startswith("1 written, 0 skipped, 1 failed, 6 ignored\n") and "1 ignored: is hidden" in str(
        report
    )
    assert encode(vae, source, out, min_frames=5).skipped == [source / "a.png"]


def test_a_file_and_a_list_are_sources_and_the_model_is_left_as_it_is(folders):
    (source, out), vae = folders, small("wan", dropout=0.5).train()
    for name in ("a", "b"):
        (source / name).mkdir()
        photo().save(source / name / "x.png")
    encode(vae, source / "a" / "x.png", out / "one", dtype="bfloat16")
    report = encode(vae, [source / "a" / "x.png", str(source / "b" / "x.png"), source / "absent.png"], out / "list")
    assert [item["source"] for name in ("one", "list") for item in items(out / name)] == ["x.png", "a/x.png", "b/x.png"]
    assert list(report.failed) == [source / "absent.png"]
    assert vae.training and vae.dtype == torch.float32
    close(items(out / "list")[0]["latents"], mean(vae.eval(), read(source / "a" / "x.png")))


def test_an_edited_caption_is_stored_without_encoding(vae, folders):
    source, out = folders
    photo().save(source / "a.png")
    write_video(source / "b.mp4", pan(10))
    (source / "a.txt").write_bytes("\ufeffeine Katze, 猫\r\n".encode())
    encode(vae, source, out, frames=5, stride=5)
    before = items(out)
    assert [item["caption"] for item in before] == ["eine Katze, 猫", "", ""]
    (source / "a.txt").unlink()
    (source / "b.txt").write_text("a pan")
    vae.encoder.register_forward_hook(lambda *_: pytest.fail("encoded again"))
    assert len(encode(vae, source, out, frames=5, stride=5).recaptioned) == 2
    assert [item["caption"] for item in items(out)] == ["", "a pan", "a pan"]
    assert all(torch.equal(a["latents"], b["latents"]) for a, b in zip(before, items(out)))
    for encoding in ("cp1252", "utf-16", "utf-16-le"):
        (source / "a.txt").write_bytes("café".encode(encoding))
        assert "a.txt is not UTF-8" in encode(vae, source, out, frames=5, stride=5).failed[source / "a.png"]


@pytest.mark.parametrize("name", ["a.png", "a.mp4"])
def test_each_read_picks_the_picture_or_its_mirror_image(name, vae, folders):
    source, out = folders
    photo(45, 30).save(source / name) if name == "a.png" else write_video(source / name, pan(11, 45, 30))
    encode(vae, source, out, flip=True, batch_size=2)
    torch.manual_seed(0)
    found, x = {item["flipped"]: item["latents"] for _ in range(12) for item in items(out)}, read(source / name)
    close(found[False], mean(vae, x))
    close(found[True], mean(vae, x.flip(-1)))


def test_the_crop_is_in_the_resized_picture_and_follows_the_flip(vae, folders):
    source, out = folders
    photo(96, 32).save(source / "a.png")
    encode(vae, source, out, buckets=[(16, 16)], crop="random", flip=True)
    resized = torch.nn.functional.interpolate(read(source / "a.png")[None], (16, 48), mode="bicubic", antialias=True)[0]
    for item in (item for _ in range(6) for item in items(out)):
        whole, (top, left) = resized.flip(-1) if item["flipped"] else resized, item["crop"]
        errors = [(mean(vae, whole[..., n : n + 16]) - item["latents"]).abs().mean() for n in range(33)]
        assert top == 0 and abs(left - int(np.argmin(errors))) <= 1


@pytest.mark.parametrize("kind", ["wan", "flux2"])
def test_masks_are_alpha_at_the_latents_size_and_details_collate(kind, folders):
    (source, out), vae = folders, small(kind)
    image = photo(32, 16).convert("RGBA")
    image.paste((0, 0, 0, 0), (0, 0, 16, 16))
    image.save(source / "a.png")
    photo(32, 16).save(source / "b.jpg")
    encode(vae, source, out, mask=True)
    close(items(out)[0]["latents"], mean(vae, read(source / "a.png", channels=4)[:3]))
    (batch,) = torch.utils.data.DataLoader(vaezoo.LatentDataset(out, details=True), 2)
    assert batch.keys() == {
        "latents",
        "caption",
        "source",
        "original_size",
        "crop",
        "flipped",
        "start",
        "frames",
        "mask",
    }
    assert batch["mask"].shape == (2, 1, *batch["latents"].shape[2:])
    assert [half.mean((1, 2, 3)).tolist() for half in batch["mask"].chunk(2, -1)] == [[0, 1], [1, 1]]
    assert batch["original_size"].tolist() == [[16, 32]] * 2


def test_a_clips_mask_has_its_latent_frames(vae, folders):
    source, out = folders
    first, *rest = (Image.new("RGBA", (8, 8), (9 * i, 0, 0, 255 * (i % 2))) for i in range(6))
    first.save(source / "a.png", save_all=True, append_images=rest)
    encode(vae, source, out, mask=True)
    assert items(out)[0]["mask"][0, :, 0, 0].tolist() == [0, 0.5, 1]


@pytest.mark.parametrize(
    ("options", "cuts", "padded"),
    [
        ({}, [(0, 22)], True),
        ({"trim": True}, [(0, 21)], False),
        ({"frames": 8, "trim": True}, [(0, 5)], False),
        ({"frames": [9, 17, 33]}, [(0, 17)], False),
        ({"frames": "33,81"}, [(0, 22)], True),
        ({"frames": 9, "stride": 9}, [(0, 9), (9, 9), (18, 4)], True),
        ({"frames": 9, "stride": 9, "min_frames": 5}, [(0, 9), (9, 9)], False),
        ({"frames": 13, "stride": 4, "min_frames": 13}, [(0, 13), (4, 13), (8, 13)], False),
        ({"frames": (5, 13), "stride": 7, "min_frames": 5}, [(0, 13), (7, 13), (14, 5)], False),
        ({"frames": 5, "stride": 10, "trim": True}, [(0, 5), (10, 5), (20, 1)], False),
    ],
    ids=str,
)
@pytest.mark.quick_cases("trim|'frames': 9, 'stride': 9}")
def test_clips_are_cut_as_asked(options, cuts, padded, vae, folders):
    source, out = folders
    write_video(source / "a.mp4", pan(22, 8, 8))
    encode(vae, source, out, frames=1, stride=6)  # What this leaves must go.
    report = encode(vae, source, out, force=True, **options)
    found, clip = items(out), read(source / "a.mp4")
    assert [(item["start"], item["frames"]) for item in found] == cuts
    for item, (start, frames) in zip(found, cuts):
        close(item["latents"], mean(vae, clip[:, start : start + frames]))
    assert ("1 padded with copies" in str(report)) == padded
    assert encode(vae, source, out, **options).skipped
    vaezoo.LatentDataset(out).paths[-1].unlink()
    assert encode(vae, source, out, **options).written


def test_enlarging_and_replacing_are_said(folders, capsys):
    source, out = folders
    photo(24, 24).save(source / "a.png")
    for resolution in (64, 128):
        assert vaezoo_command("encode", "demo-vae", source, out, "--resolution", resolution, "--force") == 0
    said = capsys.readouterr().out
    assert said.count("1 enlarged") == 2 and said.count("were replaced") == 1


@pytest.mark.parametrize(
    "options", ["--resolution 100000000000", "--buckets 80000x80000", "--stride 4", "--frames 5 --min-frames 9"]
)
def test_absurd_options_are_refused_before_the_model_is_loaded(options, folders, capsys):
    assert vaezoo_command("encode", "no-such-model", *folders, *options.split()) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert "16384" in line or "--frames" in line


def test_a_picture_that_does_not_fit_in_memory_fails_alone(vae, folders):
    source, out = folders
    for name, width in (("a.png", 48), ("b.png", 64), ("c.png", 48)):
        photo(width).save(source / name)
    vae.encoder.register_forward_pre_hook(
        lambda _, x: torch.empty(1 << 60, dtype=torch.uint8) if x[0].shape[-1] == 64 else None
    )
    report = encode(vae, source, out)
    assert len(report.written) == 2 and "does not fit in memory" in report.failed[source / "b.png"]


@pytest.mark.skipif(sys.platform != "linux", reason="Other systems refuse such names.")
def test_a_name_that_is_not_utf8(folders):
    source, out = folders
    photo().save(source / os.fsdecode(b"caf\xe9.png"))
    write_video(source / "a.mp4", pan(2))
    (source / "a.mp4").rename(source / os.fsdecode(b"caf\xe9.mp4"))
    assert [len(getattr(encode("demo-vae", source, out), name)) for name in ("written", "skipped")] == [2, 2]
    assert os.fsencode(items(out)[1]["source"]) == b"caf\xe9.png"
    assert vaezoo_command("decode", "demo-vae", out, out.parent / "back") == 0


def test_a_new_link_and_a_tuned_decoder_change_nothing(vae, folders):
    source, out = folders
    (source / "photos").mkdir()
    photo().save(source / "photos" / "a.png")
    encode(vae, source, out)
    for folder in folders:
        (folder / "best").symlink_to("photos")
    vae.decoder.conv_out.bias += 1
    photo(shift=5).save(source / "photos" / "b.png")
    report = encode(vae, source, out)
    assert ([path.name for path in report.skipped], list(report.ignored)) == (["a.png"], [source / "best"])
    assert [item["source"] for item in items(out)] == ["photos/a.png", "photos/b.png"]
    vae.quant_conv.bias += 1
    with pytest.raises(vaezoo.UsageError, match="another model"):
        encode(vae, source, out)


@pytest.mark.parametrize(
    "damage", [lambda b: b[:-64] + bytes(64), lambda b: b[:-9], lambda b: b.replace(b"a cat", b"a car"), lambda b: b""]
)
def test_a_damaged_latent_file_is_named_and_redone(damage, folders, capsys):
    source, out = folders
    photo().save(source / "a.png")
    (source / "a.txt").write_text("a cat")
    encode("demo-vae", source, out)
    file, expected = out / "a.png.safetensors", items(out)[0]["latents"]
    file.write_bytes(damage(file.read_bytes()))
    with pytest.raises(vaezoo.CheckpointError, match=r"a\.png\.safetensors.*damaged"):
        items(out)
    assert vaezoo_command("decode", "demo-vae", out, out.parent / "back") == 1
    assert "a.png.safetensors" in capsys.readouterr().err
    assert encode("demo-vae", source, out).written
    close(items(out)[0]["latents"], expected)


def test_files_of_version_1_are_up_to_date_and_take_a_caption(tmp_path):
    fixtures = ROOT / "tests" / "fixtures"
    source, out = (shutil.copytree(fixtures / name, tmp_path / name) for name in ("media", "latents-v1"))
    before = items(out)
    (source / "a.txt").write_text("a cat")
    photo().save(source / "new.png")
    report = encode(fixtures / "model-v1-folder", source, out)
    assert ([path.name for path in report.written], len(report.skipped)) == (["new.png"], 2)
    assert [item["caption"] for item in items(out)] == ["a cat", "", ""]
    assert all(torch.equal(a["latents"], b["latents"]) for a, b in zip(before, items(out)))
