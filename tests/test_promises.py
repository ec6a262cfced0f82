"""What a release promises: its public names keep working, and the files that it wrote keep opening.

Add to public_api.txt and to fixtures/. Never change or remove what is there.
"""

import argparse
import dataclasses
import inspect
import shutil
import zipfile

import pytest
import torch
from safetensors.torch import load_file

import vaezoo
import vaezoo.diffusers
from tests.conftest import ROOT
from tests.media import vaezoo_command
from tests.processes import python
from tests.zoo import close
from vaezoo._cli.arguments import parser as vaezoo_parser
from vaezoo._registry import DATA, RECORDS
from weights_convert._cli import parser as convert_parser

FIXTURES = ROOT / "tests" / "fixtures"


def signature(name, fn):
    bare = [p.replace(annotation=p.empty) for p in inspect.signature(fn).parameters.values()]
    return f"{name}{inspect.Signature(bare)}"


def members(name, value):
    if not inspect.isclass(value):
        return [signature(name, value)]
    builtins = [base.__name__ for base in value.__mro__ if base.__module__ == "builtins"]
    lines = [f"{name}: {', '.join(builtins)}"]
    lines += [f"{name}.{field.name}" for field in dataclasses.fields(value)] if dataclasses.is_dataclass(value) else []
    for key, member in vars(value).items():
        if not key.startswith("_") or (key == "__init__" and value is vaezoo.LatentDataset):
            lines.append(signature(f"{name}.{key}", member) if inspect.isfunction(member) else f"{name}.{key}")
    return lines


def flags(parser):
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            yield from (line for sub in action.choices.values() for line in flags(sub))
        else:
            yield " ".join([parser.prog, *(action.option_strings or [action.metavar]), *(action.choices or [])])


def surface():
    lines = [line for name in vaezoo.__all__ for line in members(f"vaezoo.{name}", getattr(vaezoo, name))]
    lines += [f"vaezoo.diffusers.{name}" for name in vaezoo.diffusers.__all__]
    lines.append(
        signature("vaezoo.diffusers.AutoencoderKL.set_max_memory", vaezoo.diffusers.AutoencoderKL.set_max_memory)
    )
    return [
        *lines,
        *flags(vaezoo_parser()),
        *flags(convert_parser()),
        *(f"model {name}" for name in vaezoo.list_models()),
    ]


def test_the_public_surface_is_the_pinned_one():
    assert surface() == (FIXTURES / "public_api.txt").read_text().splitlines()
    assert {name for name in dir(vaezoo) if not name.startswith("_")} - {"diffusers"} == set(vaezoo.__all__)


@pytest.mark.parametrize("name", ["model-v1-wan.safetensors", "model-v1-folder", "run-v1/model.safetensors"])
def test_stored_models_open(name, no_grad):
    vae, recorded = vaezoo.load(FIXTURES / name), load_file(FIXTURES / "outputs.safetensors")
    close(vae.normalize(vae.encode(recorded["x"]).mean), recorded[name])


def test_a_stored_cache_continues(no_grad):
    vae, recorded = vaezoo.load(FIXTURES / "model-v1-folder"), load_file(FIXTURES / "outputs.safetensors")
    close(vae.decode_step(recorded["z"], load_file(FIXTURES / "cache-v1.safetensors"))[0], recorded["continued"])


def test_stored_latents_open_and_still_belong_to_their_model(tmp_path):
    recorded = load_file(FIXTURES / "outputs.safetensors")
    dataset = vaezoo.LatentDataset(FIXTURES / "latents-v1", sample=False)
    for index, source in enumerate(["a.png", "b.mp4"]):
        close(dataset[index], recorded[source])
    assert vaezoo_command("decode", FIXTURES / "model-v1-folder", FIXTURES / "latents-v1", tmp_path) == 0


def test_a_stored_training_run_resumes(tmp_path):
    shutil.copytree(FIXTURES / "run-v1", tmp_path / "run")
    settings = ["--steps=2", "--size=8", "--frames=5", "--batch-size=1"]
    python(ROOT / "examples/finetune.py", "model-v1-folder", "media", tmp_path / "run", *settings, cwd=FIXTURES)
    assert [torch.load(run / "state.pt")["step"] for run in (FIXTURES / "run-v1", tmp_path / "run")] == [1, 2]


@pytest.mark.parametrize(
    ("name", "key"), [("model-v1-wan.safetensors", "format"), ("latents-v1/a.png.safetensors", "latent_format")]
)
def test_a_newer_format_is_refused(name, key, tmp_path):
    old, new = (f'"vaezoo.{key}":"{version}"'.encode() for version in (1, 2))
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


def test_the_wheel_works_with_the_required_dependencies_alone(tmp_path):
    python("-m", "build", "--no-isolation", "--outdir", tmp_path)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        assert {"vaezoo/py.typed", "vaezoo/_data/CREDITS.md"} < set(wheel.namelist())
        wheel.extractall(tmp_path / "site")
    shape, message = python("-c", BARE, tmp_path / "site", cwd=tmp_path).stdout.splitlines()[-2:]
    assert shape == "(1, 3, 5, 16, 24)"
    assert "pip install '.[diffusers]'" in message
