"""`vaezoo encode`, `vaezoo decode` and `LatentDataset`."""

import os
import shutil
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

import vaezoo
from tests.media import pan, photo, read_video, vaezoo_command, write_video
from tests.processes import command, environment, python
from tests.zoo import close, every_model, small
from vaezoo._measure import peak_memory
from vaezoo.data import _workers as workers
from vaezoo.data import read


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "in").mkdir()
    return tmp_path / "in"


@pytest.fixture
def encode(folder, capsys):
    def run(*options, model="demo-vae", out="out", expect=0):
        capsys.readouterr()
        assert vaezoo_command("encode", model, folder, folder.parent / out, *options) == expect
        captured = capsys.readouterr()
        run.errors = captured.err
        run.summary = captured.out
        return captured.out.partition("\n")[0]

    return run


def stored(folder, name, out="out"):
    return load_file(folder.parent / out / f"{name}.safetensors")["mean"].clone()


def fill(folder, count):
    for i in range(count):
        photo(48, 32 + 8 * (i % 2), shift=i % 50).save(folder / f"{i:03}.png")


@every_model
@pytest.mark.filterwarnings("ignore:With trained weights")
def test_the_dataset_gives_the_normalised_posterior_of_each_file(kind, folder, encode, no_grad):
    vae = small(kind, **({"scaling_factor": 0.7} if kind == "taehv" else {}))
    vaezoo.save(vae, folder.parent / "vae")
    photo().save(folder / "a.png")
    write_video(folder / "b.mp4", pan(19, 16, 16))
    assert encode(model=folder.parent / "vae") == "2 written, 0 skipped, 0 failed"
    image, frames = (read(folder / name, channels=vae.pixel_channels)[None] for name in ("a.png", "b.mp4"))
    clip = vae.encode(frames if vae.causal else frames[0].transpose(0, 1), pad=True, window=vae.arch.usual_window).mean
    clip = vae.normalize(clip)[0] if vae.causal else vae.normalize(clip).transpose(0, 1)
    modes, samples = (vaezoo.LatentDataset(folder.parent / "out", sample=sample) for sample in (False, True))
    assert modes.sources == ["a.png", "b.mp4"]
    close(modes[1], clip, 1e-4)
    close(modes[0], vae.normalize(vae.encode(image).mean)[0])
    torch.manual_seed(0)
    expected = vae.normalize(vae.encode(image).sample())[0]
    torch.manual_seed(0)
    close(samples[0], expected)

    assert vaezoo_command("decode", folder.parent / "vae", folder.parent / "out", folder.parent / "back") == 0
    assert read_video(folder.parent / "back" / "b.mp4.mp4").shape == (19, 16, 16, 3)


def test_decoding_gives_the_content_back_and_refuses_another_model(folder, encode, capsys):
    photo(45, 37).save(folder / "a.png")
    write_video(folder / "b.mp4", pan(14, 46, 38))
    encode()
    out, back = folder.parent / "out", folder.parent / "back"
    assert vaezoo_command("decode", "demo-vae", out / "a.png.safetensors", back / "a.png", "--dtype", "bf16") == 0
    assert vaezoo_command("decode", "demo-vae", out / "b.mp4.safetensors", back / "b.mkv") == 0
    assert np.abs(np.array(Image.open(back / "a.png"), float) - photo(45, 37)).mean() < 12
    assert np.abs(read_video(back / "b.mkv").astype(float) - pan(14, 46, 38)).mean() < 20
    vaezoo.save(small("wan"), folder.parent / "other")
    assert vaezoo_command("decode", folder.parent / "other", out, back) == 1
    assert "latents of the model demo-vae" in capsys.readouterr().err


def test_only_what_changed_is_redone(folder, encode):
    fill(folder, 4)
    photo().save(folder / "same size.bmp")
    assert encode("--batch-size", 8) == "5 written, 0 skipped, 0 failed"
    assert all(file.stat().st_size < 2 * 16 * 5 * 6 * 4 + 2000 for file in (folder.parent / "out").iterdir())
    os.utime(folder / "000.png")
    assert encode() == "0 written, 5 skipped, 0 failed"
    before = (folder / "same size.bmp").stat()
    photo(shift=9).save(folder / "same size.bmp")
    os.utime(folder / "same size.bmp", ns=(before.st_atime_ns, before.st_mtime_ns))
    os.truncate(folder.parent / "out" / "001.png.safetensors", 1500)
    assert encode() == "2 written, 3 skipped, 0 failed"
    assert encode("--force", "--crop", "top") == "5 written, 0 skipped, 0 failed"
    vaezoo.save(small("wan"), folder.parent / "other")
    assert encode("--force", "--crop", "top", model=folder.parent / "other") == "5 written, 0 skipped, 0 failed"


def test_buckets_are_batched_by_shape(folder, encode):
    for i, size in enumerate([(90, 60), (60, 80), (75, 50), (70, 70), (96, 64)]):
        photo(*size).save(folder / f"{i}.png")
    encode("--resolution", 32, "--bucket-step", 8, "--crop", "random", "--batch-size", 2)
    encode("--buckets", "24x40,40x24,32x32", "--crop", "random", out="single")
    assert [stored(folder, f"{i}.png").shape[1:] for i in range(5)] == [(3, 5), (5, 3), (3, 5), (4, 4), (3, 5)]
    close(stored(folder, "2.png"), stored(folder, "2.png", "single"))
    assert vaezoo.LatentDataset(folder.parent / "out", details=True)[1]["original_size"].tolist() == [80, 60]
    dataset = vaezoo.LatentDataset(folder.parent / "out")
    assert sorted(len(batch) for batch in torch.utils.data.DataLoader(dataset, batch_sampler=dataset.batches(2))) == [
        1,
        1,
        1,
        2,
    ]
    shares = [dataset.batches(2, seed=1, rank=rank, world_size=3) for rank in range(3)]
    assert [[len(batch) for batch in share] for share in shares] == [[1, 1, 1]] * 3
    assert {index for share in shares for batch in share for index in batch} == set(range(5))


def test_images_as_people_have_them_give_the_latents_of_clean_ones(folder, encode):
    clean, grey, palette = photo(), photo().convert("L"), photo().quantize(64)
    turned = Image.Exif()
    turned[0x0112] = 6
    (folder / "sub dir").mkdir()
    clean.rotate(90, expand=True).save(folder / "exif.png", exif=turned)
    clean.save(folder / "a.webp", lossless=True)
    variants = {
        "sub dir/Ünï çödé 猫.PNG": (clean, clean),
        "cmyk.tif": (clean.convert("CMYK"), clean),
        "opaque.png": (clean.convert("RGBA"), clean),
        "clear.png": (Image.new("LA", clean.size), Image.new("RGB", clean.size, "white")),
        "grey.png": (grey, grey.convert("RGB")),
        "deep.png": (Image.fromarray(np.array(grey).astype(np.uint16) * 257), grey.convert("RGB")),
        "a.png": (palette, palette.convert("RGB")),
        "exif.png": (None, clean),
        "a.webp": (None, clean),
    }
    for i, (name, (image, twin)) in enumerate(variants.items()):
        twin.save(folder / f"twin{i}.png")
        if image:
            image.save(folder / name)
    for other in ("a.txt", ".DS_Store", "._a.png"):
        (folder / other).write_text("not a picture")
    assert encode() == "18 written, 0 skipped, 0 failed, 3 ignored"
    for i, name in enumerate(variants):
        close(stored(folder, name), stored(folder, f"twin{i}.png"))


def test_a_four_channel_model_keeps_alpha(folder):
    image = photo()
    image.putalpha(51)
    image.save(folder / "a.png")
    close(read(folder / "a.png", channels=4), torch.tensor(np.array(image)).permute(2, 0, 1) / 127.5 - 1)


@pytest.mark.parametrize(
    "how",
    [
        {},
        {"matrix": 601},
        {"full": True},
        {"matrix": 601, "full": True},
        {"rotation": 90},
        {"rotation": -90},
        {"times": [0, 1, 9, 10, 30]},
    ],
    ids=str,
)
def test_videos_as_people_have_them_give_the_pixels_of_clean_ones(how, folder):
    frames = pan(5, 45, 31)
    write_video(folder / "a.mp4", [np.rot90(frame, -how.get("rotation", 0) // 90) for frame in frames], **how)
    found = read(folder / "a.mp4").transpose(0, 1)
    close(found, torch.tensor(np.stack(frames)).permute(0, 3, 1, 2) / 127.5 - 1, 2.5 / 127.5)


def test_frame_rate_and_count_follow_the_timestamps(folder):
    write_video(folder / "a.mp4", pan(5), times=[0, 1, 9, 10, 30])
    every, resampled = (read(folder / "a.mp4", **how).transpose(0, 1) for how in ({}, {"frames": 7, "fps": 20}))
    assert torch.equal(resampled, every[[0, 1, 3, 3, 3, 3, 4]])


def test_a_broken_file_is_named_and_the_others_are_done(folder, encode):
    fill(folder, 3)
    os.truncate(folder / "001.png", 900)
    (folder / "empty.jpg").touch()
    (folder / "text.mp4").write_text("no video")
    for name in ("cut.mp4", "cut.mkv"):
        write_video(folder / name, pan(30), options={"movflags": "faststart"} if name.endswith("4") else {})
        os.truncate(folder / name, (folder / name).stat().st_size * 2 // 3)
    Image.fromarray(np.full((32, 48), np.nan, np.float32)).save(folder / "nan.tif")
    Image.new("1", (20_000, 20_000)).save(folder / "bomb.png")
    assert encode("--batch-size", 4, expect=1) == "2 written, 0 skipped, 7 failed"
    for words in (
        "001.png",
        "empty.jpg",
        "text.mp4",
        "cut.mp4",
        "cut.mkv",
        "nan.tif: its latents are not finite",
        "limit of 100000000",
    ):
        assert words in encode.errors
    assert sorted(file.name for file in (folder.parent / "out").iterdir()) == [
        "000.png.safetensors",
        "002.png.safetensors",
    ]


@pytest.mark.slow
def test_memory_is_flat_in_the_length_of_a_clip(folder, encode):
    peaks = []
    for count in (25, 250):
        write_video(folder / "a.mp4", pan(count, 16, 16))
        peaks.append(peak_memory(lambda: encode("--workers", 1))[0])
    assert stored(folder, "a.mp4").shape == (16, 64, 2, 2)
    assert peaks[1] < 1.05 * peaks[0]


@pytest.mark.slow
def test_two_ranks_write_the_files_of_one_process(folder, encode):
    fill(folder, 7)
    (folder / "broken.png").touch()
    python("-m", "vaezoo", "encode", "demo-vae", folder, folder.parent / "out", expect=1)
    result = python("-m", "vaezoo", "encode", "demo-vae", folder, folder.parent / "ranks", processes=2, expect=1)
    assert result.stdout.count("7 written, 0 skipped, 1 failed") == 1
    one, two = ({f.name: f.read_bytes() for f in (folder.parent / name).iterdir()} for name in ("out", "ranks"))
    assert one == two


@pytest.mark.slow
def test_a_killed_run_and_two_runs_at_once_do_no_harm(folder, encode):
    fill(folder, 60)
    out = folder.parent / "out"
    arguments = command("-m", "vaezoo", "encode", "demo-vae", folder, out)
    with subprocess.Popen(arguments, env=environment(), stderr=subprocess.DEVNULL) as killed:
        while not list(out.glob("*.safetensors")) and killed.poll() is None:
            time.sleep(0.01)
        killed.kill()
    assert 0 < len(vaezoo.LatentDataset(out)) < 60
    twins = [subprocess.Popen(arguments, env=environment(), stderr=subprocess.DEVNULL) for _ in range(2)]
    assert [twin.wait() for twin in twins] == [0, 0]
    assert encode() == "0 written, 60 skipped, 0 failed"
    assert len(vaezoo.LatentDataset(out)) == 60


def test_a_dataset_refuses_what_would_train_on_wrong_latents(folder, encode):
    fill(folder, 1)
    torch.save(small("wan").state_dict(), folder.parent / "lone.pt")
    encode(model=folder.parent / "lone.pt", out="unknown")
    with pytest.raises(vaezoo.UsageError, match="--like"):
        vaezoo.LatentDataset(folder.parent / "unknown")
    encode()
    shutil.move(folder.parent / "unknown", folder.parent / "out")
    with pytest.raises(vaezoo.CheckpointError, match=r"lone\.pt.*demo-vae"):
        vaezoo.LatentDataset(folder.parent / "out")
    with pytest.raises(vaezoo.CheckpointError, match="no latent files"):
        vaezoo.LatentDataset(folder)


def test_readers_use_one_thread_and_leave_the_models_alone():
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        with workers.pool(2) as pool:
            assert (pool.submit(torch.get_num_threads).result(), torch.get_num_threads()) == (1, 3)
        with ThreadPoolExecutor(1) as later:
            assert later.submit(torch.get_num_threads).result() == 3
    finally:
        torch.set_num_threads(before)
