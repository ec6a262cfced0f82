"""After `encode`, the dataset serves exactly the input's usable sources, and nothing that took work is lost."""

import errno
import json
import os
import shutil
import tempfile
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import vaezoo
from tests.conftest import ROOT
from tests.media import contents, pan, photo, vaezoo_command, write_video
from tests.zoo import close, small
from vaezoo.data import _latent_files, encode, pack, read

pytestmark = pytest.mark.usefixtures("no_grad")
FIXTURES = ROOT / "tests" / "fixtures"


@pytest.fixture(scope="module")
def vae():
    """`passes` counts the calls of its encoder."""
    model = small("wan")
    model.passes = []
    model.encoder.conv_in.register_forward_pre_hook(lambda *_: model.passes.append(1))
    return model


def pictures(folder, **shifts):
    for name, shift in shifts.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        photo(16, 16, shift).save(folder / f"{name}.png")
    return folder


def served(out):
    return {item["source"]: item for item in vaezoo.LatentDataset(out, sample=False, normalize=False, details=True)}


def without_encoding(vae, *args, **options):
    vae.passes.clear()
    report = encode(vae, *args, **options)
    assert not vae.passes
    return report


def test_a_second_input_is_refused_where_it_would_replace_the_first_and_else_joins_it(vae, tmp_path):
    cats, dogs, out = (
        pictures(tmp_path / "cats", a=0, b=1, logo=9),
        pictures(tmp_path / "dogs", a=2, c=3, logo=9),
        tmp_path / "L",
    )
    encode(vae, cats, out)
    before = contents(out)
    with pytest.raises(vaezoo.UsageError, match=r"a\.png\.safetensors.*another input.*--force"):
        encode(vae, dogs, out)
    assert contents(out) == before
    (dogs / "a.png").rename(dogs / "d.png")
    assert not encode(vae, dogs, out).set_aside and not without_encoding(vae, cats, out).set_aside
    assert list(served(out)) == ["a.png", "b.png", "c.png", "d.png", "logo.png"]
    assert encode(vae, pictures(dogs, a=4), out, force=True).replaced == [dogs / "a.png"]


@pytest.mark.parametrize(
    "options",
    [{"frames": 5}, {"frames": 9, "stride": 5, "min_frames": 9}, {"frames": 5, "stride": 5, "buckets": "8x8"}],
    ids=str,
)
def test_other_settings_are_refused_before_anything_is_touched(options, vae, tmp_path):
    source, out = pictures(tmp_path / "in", a=0, gone=1), tmp_path / "L"
    write_video(source / "b.mp4", pan(8, 8, 8))
    encode(vae, source, out, frames=5, stride=5)
    (source / "gone.png").unlink()
    before = contents(out)
    with pytest.raises(vaezoo.UsageError, match=r"other settings.*force=True"):
        encode(vae, pictures(source, new=2), out, **options)
    assert contents(out) == before
    encode(vae, source, out, force=True, **options)
    assert len(vaezoo.LatentDataset(out)) == {1: 3, 3: 4}[len(options)] - 2 * ("min_frames" in options)


@pytest.mark.parametrize(
    "content", [b"my notes", (FIXTURES / "outputs.safetensors").read_bytes()], ids=["text", "tensors"]
)
def test_a_foreign_file_in_a_latent_files_place_is_kept(content, vae, tmp_path):
    (tmp_path / "L").mkdir()
    (tmp_path / "L" / "a.png.safetensors").write_bytes(content)
    with pytest.raises(vaezoo.UsageError, match="is no latent file"):
        encode(vae, pictures(tmp_path / "in", a=0), tmp_path / "L")


@pytest.mark.parametrize("moved", [False, True])
def test_deleted_and_broken_sources_are_set_aside_and_come_back_without_encoding(moved, vae, tmp_path):
    source, out = pictures(tmp_path / "in", a=0, b=1, c=2, d=6, private=3, old=4, broken=5), tmp_path / "L"
    encode(vae, source, out, buckets="8x16", crop="random")
    before, whole = served(out), shutil.copytree(source, tmp_path / "whole")
    source = source.rename(tmp_path / "moved") if moved else source
    (source / "private.png").unlink()
    (source / "old.png").rename(source / "new.png")
    os.truncate(source / "broken.png", 99)
    report = without_encoding(vae, source, out, buckets="8x16", crop="random")
    assert report.set_aside == {
        source / "private.png": "its source is gone",
        source / "broken.png": "its source failed",
    }
    assert "1 set aside: its source is gone" in str(report) and report.restored == [source / "new.png"]
    assert list(now := served(out)) == ["a.png", "b.png", "c.png", "d.png", "new.png"]
    assert all(torch.equal(now["new.png"][key], before["old.png"][key]) for key in ("latents", "crop"))
    assert b"private" not in pack(out, tmp_path / "shards")[0].read_bytes()
    for name in ("private.png", "broken.png"):
        shutil.copy(whole / name, source)
    assert len(without_encoding(vae, source, out, buckets="8x16", crop="random").restored) == 2
    assert len(served(out)) == 7 and not (out / ".set-aside").exists()


FOLDER = st.dictionaries(st.sampled_from(["a", "b", "c", "sub/a", "sub/d"]), st.integers(0, 5), min_size=1)


@settings(max_examples=15)
@given(states=st.lists(FOLDER, min_size=2, max_size=3), ranks=st.sampled_from([[0], [0, 1], [2, 0, 1]]))
def test_after_any_edits_the_items_are_the_sources(vae, states, ranks):
    with tempfile.TemporaryDirectory() as root:
        source, out, earlier = Path(root, "in"), Path(root, "L"), []
        for state in states:
            shutil.rmtree(source, ignore_errors=True)
            pictures(source, **state)
            reports = [encode(vae, source, out, rank=rank, world_size=len(ranks), progress=False) for rank in ranks]
            assert served(out).keys() == {f"{name}.png" for name in state}
            for name, item in served(out).items():
                close(item["latents"], vae.encode(read(source / name)[None]).mean[0])
            if len(ranks) == 1 and len(set(state.values())) == len(state):
                assert len(reports[0].written) <= len(set(state.values()) - set(earlier))
            earlier = state.values()


def test_one_file_is_one_item_however_it_is_named(vae, tmp_path, monkeypatch):
    source, out = pictures(tmp_path / "in", a=0, **{"sub/b": 1}), tmp_path / "L"
    (tmp_path / "link").symlink_to(source)
    monkeypatch.chdir(source)
    encode(vae, source / "sub" / "b.png", out)
    assert len(encode(vae, ["a.png", source / "a.png", "sub/../a.png", "sub", source], out).written) == 1
    for spelling in (".", tmp_path / "link", "sub", "sub/b.png", ["../link/a.png", "sub/b.png"], source):
        without_encoding(vae, spelling, out)
        assert list(served(out)) == ["a.png", "sub/b.png"]


def test_excluded_files_and_masks_are_no_items_and_missing_captions_are_counted(tmp_path, capsys):
    names = {"a": 0, "b": 1, "masks/a": 2, "deep/control/a": 3, "a-masklabel": 4}
    source, out = pictures(tmp_path / "in", **names), tmp_path / "L"
    (source / "a.caption").write_text("a cat")
    assert vaezoo_command("encode", "demo-vae", source, out) == 0
    assert "3 without a caption" in capsys.readouterr().out
    assert vaezoo_command("encode", "demo-vae", source, out, "--exclude", "masks/*", "--exclude", "control") == 0
    assert "2 set aside: its source is excluded" in capsys.readouterr().out
    assert {name: item["caption"] for name, item in served(out).items()} == {"a.png": "a cat", "b.png": ""}


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("metadata.jsonl", '{"file_name": "./a.png", "text": "a, café"}\n\n{"file_name": "sub\\\\b.png", "text": "b"}'),
        ("metadata.csv", '\ufefffile_name,text\r\na.png,"a, café"\r\n\r\nsub/b.png,b\r\n'),
        ("metadata.csv", 'image,prompt\na.png,"a, café"\nsub/b.png,b'),
        ("Metadata.CSV", 'id,File Name,Caption\n1,a.png,"a, café" \n2,sub/b.png,b'),
        ("metadata.csv", 'bild,text,caption\na.png,,"a, café"\nsub/b.png,b,other'),
        ("captions.tsv", "image_path\tprompt\na.png\ta, café\nsub/b.png\tb\nsub/b.png\t"),
        (
            "metadata.jsonl",
            '{"image": "a.png", "text": null, "caption": "a, café"}\n{"path": "sub/b.png", "text": "b"}',
        ),
        ("metadata.json", '[{"image": "a.png", "prompt": "a, café"}, {"image": "sub/b.png", "prompt": "b"}]'),
        ("captions.json", '{"a.png": {"caption": "a, café"}, "sub/b.png": "b"}'),
        ("metadata.csv", "Captions\n\nText; File_name \na, café;a.png\nb;sub/b.png\n;\n"),
    ],
)
def test_captions_come_from_a_metadata_file(name, text, vae, tmp_path):
    source = pictures(tmp_path / "in", a=0, **{"sub/b": 1})
    (source / name).write_bytes(text.encode())
    (source / "a.txt").write_text("\n")
    encode(vae, source, tmp_path / "L")
    assert [item["caption"] for item in served(tmp_path / "L").values()] == ["a, café", "b"]


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("metadata.jsonl", b'{"file_name": "a.png"}\n{broken', "line 2"),
        ("metadata.csv", b"file_name,text\na.png,a cat, sitting", "line 2.*quotes"),
        ("metadata.csv", "file_name,text\na.png,café".encode("cp1252"), "UTF-8"),
        ("metadata.csv", b'file_name,text\na.png,"a cat\nb.png,a dog\n', "line 2.*not closed"),
        ("metadata.csv", b'text,file_name\n"a cat,a.png\n"a dog",b.png\n', "line 2.*not closed"),
        ("metadata.csv", b"file_name,label\na.png,3", r"metadata\.csv: has no column of captions"),
        ("metadata.csv", b"a.png,a cat", r"metadata\.csv: has no header"),
        ("metadata.csv", b"id,text\n1,a cat", r"metadata\.csv: has no column of paths"),
        ("metadata.csv", b"before,after,text\na.png,b.png,a cat", "several columns of paths"),
        ("metadata.jsonl", b'{"image": "data/a.png", "text": "a cat"}', r"metadata\.jsonl: names no file that exists"),
        ("metadata.csv", b"file_name,text,llava\na.png,,a cat", "only empty captions"),
        ("metadata.jsonl", b"", "has no rows"),
        ("metadata.parquet", b"PAR1", "Parquet"),
    ],
)
def test_a_broken_metadata_file_is_named_before_any_work(name, content, words, tmp_path):
    (pictures(tmp_path / "in", a=0) / name).write_bytes(content)
    with pytest.raises(vaezoo.MediaError, match=words):
        encode("no-such-model", tmp_path / "in", tmp_path / "L")


def test_a_table_that_is_not_needed_stands_in_nobodys_way(vae, tmp_path):
    source = pictures(tmp_path / "in", a=0)
    (source / "metadata.csv").write_text("file_name,label\na.png,3")
    (source / "metadata.json").write_text('{"licence": "CC0"}')
    assert encode(vae, source, tmp_path / "L", exclude=["metadata.csv"]).written
    (source / "a.png.txt").write_text("a cat,\nsitting")
    encode(vae, source, tmp_path / "L")
    assert served(tmp_path / "L")["a.png"]["caption"] == "a cat,\nsitting"


def test_a_picture_that_belongs_to_another_item_is_none(vae, tmp_path):
    items = {"a": 0, "face": 1, "face_mask": 2, "deep_depth": 3}
    others = ("_controls/a.depth", "@eaDir/a.png/THUMB", "a.pose", "a_mask", "a-MaskLabel", "before/a")
    source = pictures(tmp_path / "in", **items, **dict.fromkeys(others, 4))
    (source / "face_mask.txt").write_text("a mask")
    (source / "metadata.csv").write_text("edit_image,image,prompt\nbefore/a.png,a.png,red\na.png,face.png,blue")
    report = encode(vae, source, tmp_path / "L")
    assert served(tmp_path / "L").keys() == {f"{name}.png" for name in items}
    assert {source / f"{name}.png" for name in others} < report.ignored.keys()


def test_new_pictures_under_old_names_leave_the_first_latents_set_aside(vae, tmp_path):
    source, out = pictures(tmp_path / "in", a=0, b=1), tmp_path / "L"
    encode(vae, source, out)
    report = encode(vae, pictures(source, a=2, b=3), out)
    assert report.set_aside == {source / name: "its source was changed" for name in ("a.png", "b.png")}
    assert len(without_encoding(vae, pictures(source, a=0, b=1), out).restored) == 2


@pytest.mark.parametrize("share", [shutil.copy2, os.link, os.symlink])
def test_a_second_folder_with_most_of_the_firsts_files_takes_none_of_its_items(share, vae, tmp_path):
    first, second = pictures(tmp_path / "first", a=0, b=1, c=2, own=3), pictures(tmp_path / "second", new=4)
    for name in ("a.png", "b.png", "c.png"):
        share(first / name, second / name)
    encode(vae, first, tmp_path / "L")
    with pytest.warns(UserWarning, match=r"1 other items stay.*own\.png"):
        assert not encode(vae, second, tmp_path / "L").set_aside
    assert not without_encoding(vae, first, tmp_path / "L").set_aside
    assert list(served(tmp_path / "L")) == ["a.png", "b.png", "c.png", "new.png", "own.png"]


def test_a_mask_leaves_the_colours_alone_and_may_be_a_file_of_its_own(vae, tmp_path):
    source, out = pictures(tmp_path / "in", b=0), tmp_path / "L"
    Image.new("RGBA", (16, 16), (8, 8, 60, 64)).save(source / "a.png")
    colour = (torch.tensor([8, 8, 60]) / 127.5 - 1).view(1, 3, 1, 1).expand(1, 3, 16, 16)
    for grey in (51, 204):
        Image.new("L", (32, 32), grey).save(source / "b-masklabel.png")
        encode(vae, source, out, mask=True)
        close(served(out)["a.png"]["latents"], vae.encode(colour).mean[0])
        assert [item["mask"].mean().item() * 255 for item in served(out).values()] == pytest.approx(
            [64, grey], abs=0.01
        )
    Image.new("L", (32, 16)).save(source / "b-masklabel.png")
    assert "aspect ratio" in encode(vae, source, out, mask=True).failed[source / "b.png"]


def test_items_of_version_2_are_adopted_and_follow_their_sources(tmp_path):
    source, out = (shutil.copytree(FIXTURES / name, tmp_path / name) for name in ("media", "latents-v2"))
    options = {"flip": True, "mask": True, "frames": 5, "stride": 4, "device": "cpu"}
    with pytest.raises(vaezoo.UsageError, match="another input"):
        encode(FIXTURES / "model-v1-folder", pictures(tmp_path / "dogs", a=3), out, **options)
    (source / "a.png").unlink()
    report = encode(FIXTURES / "model-v1-folder", source, out, **options)
    assert (report.skipped, list(report.set_aside)) == ([source / "b.mp4"], [source / "a.png"])
    assert vaezoo.LatentDataset(out).sources == ["b.mp4"] * 2


def test_no_path_of_this_machine_is_stored(vae, tmp_path, monkeypatch):
    vaezoo.save(vae, tmp_path / "vae.safetensors")
    encode(tmp_path / "vae.safetensors", pictures(tmp_path / "in", a=0), tmp_path / "L")
    pack(tmp_path / "L", tmp_path / "shards")
    old = _latent_files.LatentFile(tmp_path / "L" / "a.png.safetensors")
    with monkeypatch.context() as earlier_release:
        earlier_release.setattr(_latent_files, "VERSION", 2)
        header = _latent_files.replace(old.header, model=str(tmp_path / "vae.safetensors"))
        _latent_files.write(tmp_path / "old" / "a.png.safetensors", header, old.tensors())
    pack(tmp_path / "old", tmp_path / "old shards")
    for folder in ("L", "shards", "old shards"):
        assert not any(tmp_path.name.encode() in content for content in contents(tmp_path / folder).values())
    assert json.dumps(old.header.model) == '"vae.safetensors"'


def test_a_full_disk_ends_the_run_at_once(vae, tmp_path, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    vae.passes.clear()
    with pytest.raises(vaezoo.CheckpointError, match="No space left"):
        encode(vae, pictures(tmp_path / "in", a=0, b=1, c=2), tmp_path / "L")
    assert len(vae.passes) == 1


def test_a_dangling_link_among_the_latents_is_named(vae, tmp_path):
    encode(vae, pictures(tmp_path / "in", a=0), tmp_path / "L")
    (tmp_path / "L" / "b.png.safetensors").symlink_to("nowhere")
    with pytest.raises(vaezoo.CheckpointError, match=r"b\.png\.safetensors: is a link"):
        vaezoo.LatentDataset(tmp_path / "L")


def test_latents_in_bfloat16_outlive_a_fine_tune_of_the_decoder(tmp_path):
    vae = small("wan")
    encode(vae, pictures(tmp_path / "in", a=0), tmp_path / "L", dtype="bfloat16")
    vae.decoder.conv_out.bias += 0.1
    vaezoo.save(vae, tmp_path / "tuned")
    assert vaezoo_command("decode", tmp_path / "tuned", tmp_path / "L", tmp_path / "back") == 0


def test_pack_replaces_only_its_own_shards_and_as_one_set(vae, tmp_path, monkeypatch):
    source, shards = pictures(tmp_path / "in", a=0, b=1, c=2), tmp_path / "shards"
    encode(vae, source, tmp_path / "L")
    encode(vae, source / "a.png", tmp_path / "other")
    assert len(pack(tmp_path / "L", shards, shard_size=1)) == 3
    before = contents(shards)
    with pytest.raises(vaezoo.UsageError, match="--force"):
        pack(tmp_path / "other", shards)
    encode(vae, pictures(source, a=7, d=3), tmp_path / "L")
    for name, calls in [("fsync", n) for n in range(4)] + [("rename", n) for n in range(7)]:
        real, left = getattr(os, name), iter(range(calls, -99, -1))

        def interrupted(*args, real=real, left=left):
            if not next(left):
                raise KeyboardInterrupt
            return real(*args)

        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(os, name, interrupted)
            pack(tmp_path / "L", shards, shard_size=1)
        assert contents(shards) == before
    assert pack(tmp_path / "L", shards) == pack(tmp_path / "other", shards, force=True) == list(shards.iterdir())
