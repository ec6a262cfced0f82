"""The dataset's index and batches, and WebDataset shards."""

import shutil
import time

import pytest
import torch
import webdataset
from hypothesis import given
from hypothesis import strategies as st

import vaezoo
from tests.conftest import ROOT
from tests.media import photo, vaezoo_command
from tests.processes import python
from tests.zoo import small
from vaezoo.data import _index, encode, unpack


@pytest.fixture(scope="module")
def encoded(tmp_path_factory):
    root = tmp_path_factory.mktemp("serving")
    for i in range(13):
        (root / "in" / str(i % 2)).mkdir(parents=True, exist_ok=True)
        photo(16 + 8 * (i % 3 == 0), 16, i).save(root / "in" / str(i % 2) / f"{i:02}.v2.png")
        (root / "in" / str(i % 2) / f"{i:02}.v2.txt").write_text(f"number {i}")
    encode(small("kl"), root / "in", root / "out")
    return root / "out"


@pytest.fixture
def out(encoded, tmp_path):
    return shutil.copytree(encoded, tmp_path / "out", ignore=shutil.ignore_patterns(_index.NAME))


@given(size=st.integers(1, 5), world=st.integers(1, 4), drop_last=st.booleans())
def test_all_ranks_get_batches_of_equal_size_in_each_step(encoded, size, world, drop_last):
    dataset = vaezoo.LatentDataset(encoded)
    shares = [dataset.batches(size, drop_last=drop_last, seed=3, rank=rank, world_size=world) for rank in range(world)]
    assert len({tuple(map(len, share)) for share in shares}) == 1
    taken = [index for share in shares for batch in share for index in batch]
    assert len(set(taken)) == (len(taken) if drop_last else 13)
    assert all(
        len(batch) <= size and len({dataset[i].shape for i in batch}) == 1 for share in shares for batch in share
    )


@pytest.mark.parametrize("most_checked", [0, 1000])
def test_the_index_saves_reading_headers_and_is_never_stale(most_checked, out, monkeypatch):
    monkeypatch.setattr(_index, "MOST_CHECKED", most_checked)
    opened, describe = [], _index.Index._describe
    monkeypatch.setattr(_index.Index, "_describe", lambda self, *args: opened.append(args) or describe(self, *args))

    def reopened():
        time.sleep(0.05)
        opened.clear()
        return len(vaezoo.LatentDataset(out)), len(opened)

    assert [reopened(), reopened(), reopened()] == [(13, 13), (13, 0), (13, 0)]
    (out / "0" / "00.v2.png.safetensors").unlink()
    assert reopened() == (12, 0)
    shutil.copytree(out / "1", out / "0" / "deep")
    assert reopened() == (18, 6)
    (out / _index.NAME).write_bytes(b"junk")
    assert reopened() == (18, 18)


def test_a_file_that_was_overwritten_behind_a_large_index_is_noticed_when_read(out, monkeypatch):
    monkeypatch.setattr(_index, "MOST_CHECKED", 0)
    dataset = vaezoo.LatentDataset(out)
    shutil.copyfile(dataset.paths[1], dataset.paths[0])
    with pytest.raises(vaezoo.CheckpointError, match="was replaced"):
        dataset[0]
    assert vaezoo.LatentDataset(out)[0].shape == dataset[1].shape


def test_webdataset_reads_the_shards(out, tmp_path):
    assert vaezoo_command("pack", out, tmp_path / "shards", "--shard-size", 1) == 0
    assert vaezoo_command("pack", out, tmp_path / "shards", "--shard-size", "10KB", "--shuffle") == 0
    shards = sorted(map(str, (tmp_path / "shards").iterdir()))
    assert 1 < len(shards) < 13
    expected = {item["source"]: item for item in vaezoo.LatentDataset(out, sample=False, details=True)}
    for record in webdataset.WebDataset(shards, shardshuffle=False).decode():
        item, wanted = unpack(record, sample=False), expected.pop(record["json"]["source"])
        assert record["txt"] == item["caption"] == wanted["caption"] != ""
        assert torch.equal(item["latents"], wanted["latents"])
    assert not expected


@pytest.mark.slow
def test_the_training_example_runs_on_two_ranks(encoded):
    output = python(
        ROOT / "examples/train_on_latents.py",
        encoded.parent / "in",
        encoded.parent / "example",
        "--model=demo-vae",
        "--resolution=64",
        "--steps=3",
        processes=2,
    ).stdout
    assert "step 3: loss" in output


def test_the_manuals_webdataset_lines_share_the_items_between_two_ranks(out, tmp_path, monkeypatch):
    assert len(vaezoo.data.pack(out, tmp_path / "shards", shard_size=1)) >= 10
    lines = (ROOT / "docs/precomputing.md").read_text().partition("```py\n")[2].partition("```")[0]
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("WORLD_SIZE", "2")
    shares = []
    for rank in "01":
        monkeypatch.setenv("RANK", rank)
        exec(lines, names := {"webdataset": webdataset, "vaezoo": vaezoo})
        shares.append({item["source"] for item in names["items"]})
    assert (len(shares[0]), len(shares[0] | shares[1])) == (5, 10)
