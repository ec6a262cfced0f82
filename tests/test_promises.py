"""What a release promises: its public names keep working, and the files that it wrote keep opening.

Never change or remove a file in fixtures/. A line leaves public_api.txt only with an upgrade step in CHANGELOG.md.
"""

import shutil
import zipfile

import diffusers
import pytest
import torch
import webdataset
from safetensors.torch import load_file

import vaezoo
from tests.conftest import ROOT
from tests.media import vaezoo_command
from tests.processes import python
from tests.public_surface import PINNED, keeps, surface
from tests.swap_in.pairs import CURRENT
from tests.zoo import close
from vaezoo._registry import DATA, RECORDS

FIXTURES = ROOT / "tests" / "fixtures"


def test_nothing_that_was_pinned_is_removed_or_changed():
    current, pinned = surface(), PINNED.read_text().splitlines()
    if not CURRENT:  # The swap-in offers only the classes that the installed diffusers has.
        classes = [line for line in pinned if line.startswith(("vaezoo.diffusers.Auto", "vaezoo.diffusers.LTX"))]
        pinned = [line for line in pinned if line not in classes or hasattr(diffusers, line.split(".")[2])]
    assert [line for line in pinned if not any(keeps(now, line) for now in current)] == []


def test_all_that_is_public_is_pinned():
    """Run `python -m tests.public_surface` to pin an addition."""
    assert set(surface()) - set(PINNED.read_text().splitlines()) == set()
    for module in (vaezoo, vaezoo.data, vaezoo.training):
        names = {name for name in dir(module) if not name.startswith("_")}
        assert names - {"comfyui", "data", "diffusers", "training"} == set(module.__all__)


@pytest.mark.parametrize(
    ("pinned", "current", "kept"),
    [
        ("f(a, b=1, *, c=2)", "f(a, b=1, d=0, *, e=None, c=2)", True),
        ("f(a, b=1, *, c=2)", "f(a, d=0, b=1, *, c=2)", False),
        ("f(a, b=1, *, c=2)", "f(a, b=1, *, c=3)", False),
        ("f(a, b=1, *, c=2)", "f(a, b=1, *, c=2, required)", False),
        ("f(a, b=1, *, c=2)", "f(a, b=1)", False),
        ("f(a, **rest)", "f(a)", False),
        ("f(a)", "g(a)", False),
        ("tool run --to a b", "tool run -t --to a c b", True),
        ("tool run --to a b", "tool run --to a", False),
        ("tool --to", "tool run --to", False),
    ],
)
def test_only_additions_keep_a_promise(pinned, current, kept):
    assert keeps(current, pinned) == kept


@pytest.mark.parametrize("name", ["model-v1-wan.safetensors", "model-v1-folder", "run-v1/model.safetensors"])
def test_stored_models_open(name, no_grad):
    vae, recorded = vaezoo.load(FIXTURES / name), load_file(FIXTURES / "outputs.safetensors")
    close(vae.normalize(vae.encode(recorded["x"]).mean), recorded[name])


def test_a_stored_cache_continues(no_grad):
    vae, recorded = vaezoo.load(FIXTURES / "model-v1-folder"), load_file(FIXTURES / "outputs.safetensors")
    close(vae.decode_step(recorded["z"], load_file(FIXTURES / "cache-v1.safetensors"))[0], recorded["continued"])


@pytest.mark.slow
def test_a_stored_pipeline_opens_with_the_swap_in(no_grad):
    pipe = diffusers.WanPipeline.from_pretrained(FIXTURES / "pipeline-v1", tokenizer=None, text_encoder=None)
    recorded = load_file(FIXTURES / "outputs.safetensors")
    assert isinstance(pipe.vae, vaezoo.Autoencoder)
    close(pipe.vae.normalize(pipe.vae.encode(recorded["x"]).latent_dist.mean), recorded["model-v1-folder"])


def test_stored_latents_open_and_still_belong_to_their_model(tmp_path):
    recorded = load_file(FIXTURES / "outputs.safetensors")
    dataset = vaezoo.LatentDataset(shutil.copytree(FIXTURES / "latents-v1", tmp_path / "latents"), sample=False)
    for index, source in enumerate(["a.png", "b.mp4"]):
        close(dataset[index], recorded[source])
    assert vaezoo_command("decode", FIXTURES / "model-v1-folder", FIXTURES / "latents-v1", tmp_path) == 0


def test_latents_of_version_1_count_as_up_to_date(tmp_path):
    shutil.copytree(FIXTURES / "latents-v1", tmp_path / "out")
    report = vaezoo.data.encode(FIXTURES / "model-v1-folder", FIXTURES / "media", tmp_path / "out", device="cpu")
    assert (len(report.skipped), report.written) == (2, [])


@pytest.mark.parametrize(("version", "index", "shard"), [(2, 1, 1), (3, 2, 2)])
def test_stored_latents_open_from_a_folder_an_index_and_a_shard(version, index, shard, tmp_path):
    recorded = load_file(FIXTURES / "outputs-latents-v2.safetensors")
    shutil.copytree(FIXTURES / f"latents-v{version}", tmp_path / "out")
    shutil.copy(FIXTURES / f"latents-v{version}.index-v{index}", tmp_path / "out" / ".vaezoo-index")
    dataset = vaezoo.LatentDataset(tmp_path / "out", sample=False, details=True)
    shard = webdataset.WebDataset(str(FIXTURES / f"shard-v{shard}.tar"), shardshuffle=False)
    for items in (list(dataset), [vaezoo.data.unpack(sample, sample=False) for sample in shard]):
        assert [(item["source"], item["start"], item["caption"]) for item in items] == [
            ("a.png", 0, "a café"),
            ("b.mp4", 0, ""),
            ("b.mp4", 4, ""),
        ]
        for number, item in enumerate(items):
            close(item["latents"], recorded[f"{number}.{'flipped' if item['flipped'] else 'plain'}"])
            assert item["mask"].shape[1:] == item["latents"].shape[1:]


@pytest.mark.parametrize(
    ("name", "options"), [("run-v1", []), ("run-v2", ["--ema=0.5", "--decoder-only"]), ("run-v3", ["--decoder-only"])]
)
def test_a_stored_training_run_resumes(name, options, tmp_path, monkeypatch):
    monkeypatch.chdir(FIXTURES)
    shutil.copytree(FIXTURES / name, tmp_path / "run")
    settings = ["--steps=2", "--size=8", "--frames=5", "--batch-size=1", *options]
    assert vaezoo_command("finetune", "model-v1-folder", "media", tmp_path / "run", *settings) == 0
    assert [torch.load(run / "state.pt")["step"] for run in (FIXTURES / name, tmp_path / "run")] == [1, 2]


@pytest.mark.parametrize(
    ("name", "key", "version"),
    [("model-v1-wan.safetensors", "format", 1), ("latents-v3/a.png.safetensors", "latent_format", 3)],
)
def test_a_newer_format_is_refused(name, key, version, tmp_path):
    old, new = (f'"vaezoo.{key}":"{number}"'.encode() for number in (version, version + 1))
    (tmp_path / "a.safetensors").write_bytes((FIXTURES / name).read_bytes().replace(old, new))
    with pytest.raises(vaezoo.CheckpointError, match="newer vaezoo"):
        (vaezoo.load if key == "format" else vaezoo.LatentDataset)(tmp_path)


def test_the_demo_model_is_small_and_matches_its_record():
    assert (DATA / "demo-vae.safetensors").stat().st_size <= 4_000_000
    assert vaezoo.load("demo-vae").arch == vaezoo.create("demo-vae").arch
    assert RECORDS["demo-vae"].summary == ("wan", "4x8x8", 16)


BARE = """
import sys
sys.path.insert(0, sys.argv[1])
sys.modules.update(dict.fromkeys(["numpy", "PIL", "av", "diffusers", "accelerate", "peft", "transformers"]))
import torch, vaezoo
from weights_convert._cli import main
assert vaezoo.__file__.startswith(sys.argv[1])
assert main(["convert", "demo-vae", "a.safetensors", "--to", "wan"]) == 0
print(tuple(vaezoo.load("a.safetensors")(torch.zeros(1, 3, 5, 16, 24))[0].shape))
try:
    import vaezoo.diffusers
except ImportError as error:
    print(error)
"""


@pytest.mark.slow
def test_the_wheel_works_with_the_required_dependencies_alone(tmp_path):
    python("-m", "build", "--no-isolation", "--outdir", tmp_path)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        assert {"vaezoo/py.typed", "vaezoo/_data/CREDITS.md"} < set(wheel.namelist())
        wheel.extractall(tmp_path / "site")
    shape, message = python("-c", BARE, tmp_path / "site", cwd=tmp_path).stdout.splitlines()[-2:]
    assert shape == "(1, 3, 5, 16, 24)"
    assert "pip install '.[diffusers]'" in message
