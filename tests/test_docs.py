"""The README and the manual say what is true.

Blocks marked `python` are run. Those marked `py` are fragments, which need a cluster. The recipes' commands are run
too, in a folder where small stand-ins lie under the published models' names: a path that exists comes before a name.
"""

import json
import re
import runpy
import shlex
import sys
from pathlib import Path

import diffusers
import pytest
import torch

import vaezoo
from benchmarks import report
from tests.conftest import ROOT
from tests.entries import KL
from tests.media import pan, photo, vaezoo_command, write_video
from tests.processes import python
from tests.swap_in import test_pipelines as pipelines
from tests.zoo import least, published_as, small
from vaezoo._cli.arguments import parser
from vaezoo._registry import RECORDS
from weights_convert._cli import main as convert

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
RECIPES = sorted((ROOT / "docs" / "recipes").glob("*.md"))
SHORTENED = {
    "finetune": "--steps=2 --size=16 --perceptual=none",
    "check": "--size=32",
    "examples/make_drawings.py": "--count=3 --size=32",
}
"""Flags that are added to a recipe's command, so that it takes a moment and downloads nothing."""
NARROW_LTX = {
    "block_out_channels": (8, 16, 32, 64, 128),
    "decoder_block_out_channels": (16, 32, 64),
    "layers_per_block": (1,) * 5,
    "decoder_layers_per_block": (1,) * 4,
}


def blocks(page, language):
    return re.findall(rf"^```({language})\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.MULTILINE)


def pages_with(language):
    return pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, language)], ids=lambda p: p.name)


def commands(block):
    return [shlex.split(line, comments=True) for line in block.replace("\\\n", " ").splitlines()]


@pytest.fixture
def workplace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)


@pytest.fixture
def stand_ins(workplace, monkeypatch):
    kl = small("kl", block_out_channels=(32, 32, 32), norm_num_groups=32)
    flux = vaezoo.create("flux1-vae", **KL)
    models = {
        "sd-vae-ft-mse": kl,
        "sdxl-vae": kl,
        "flux1-vae": flux,
        "wan2.1-vae": least("wan"),
        "taesd": small("taesd"),
        "ltx-video-0.9.5-vae": vaezoo.create("ltx-video-0.9.5-vae", **NARROW_LTX),
    }
    for name, vae in models.items():
        vaezoo.save(vae, name)
    for folder in ("pictures", "clips", "path/to/ComfyUI/custom_nodes"):
        Path(folder).mkdir(parents=True)
    photo().save("pictures/a.jpg")
    Path("pictures/a.txt").write_text("a photograph")
    write_video("clips/a.mp4", pan(40))
    monkeypatch.setattr(diffusers.DiffusionPipeline, "from_pretrained", small_pipeline)
    with published_as("sd-vae-ft-mse", kl), published_as("flux1-vae", flux):
        yield


def small_pipeline(repo, torch_dtype=None):
    """It has no text encoder, so every prompt gets the same embedding."""
    pipe, text = pipelines.build(pipelines.flux1 if "FLUX" in repo else pipelines.sd)[0], pipelines.TEXT.to(torch_dtype)
    if "FLUX" in repo:
        pipe = diffusers.FluxPipeline(**pipe.components)
        pipe.default_sample_size = 8
        pipe.encode_prompt = lambda *_, **__: (text, pipelines.POOLED.to(text), torch.zeros(text.shape[1], 3))
    else:
        pipe = diffusers.StableDiffusionPipeline(**pipe.components, requires_safety_checker=False)
        pipe.encode_prompt = lambda *_, **__: (text, text)
    return pipe.to(dtype=torch_dtype)


@pytest.mark.parametrize("page", RECIPES, ids=lambda page: page.stem)
@pytest.mark.slow
def test_a_recipe_runs_from_top_to_bottom(page, stand_ins, monkeypatch):
    names, steps = {"__name__": "recipe"}, blocks(page, "python|sh")
    assert steps
    for language, block in steps:
        block = re.sub(r"(resolution[ =])\d+", r"\g<1>64", block)
        if language == "python":
            exec(compile(block, page.name, "exec"), names)
        for program, *words in commands(block) if language == "sh" else ():
            words += SHORTENED.get(words[0], "").split()
            if program == "python":
                monkeypatch.setattr(sys, "argv", words)
                runpy.run_path(ROOT / words[0], run_name="__main__")
            else:
                assert (vaezoo_command(*words) if program == "vaezoo" else convert(words)) == 0


@pages_with("python")
@pytest.mark.slow
def test_python_blocks_run(page, workplace):
    exec(compile("\n".join(block for _, block in blocks(page, "python")), page.name, "exec"), {"__name__": "docs"})


@pages_with("sh")
def test_commands_parse_and_conversions_run(page, workplace):
    for words in commands("".join(block for _, block in blocks(page, "sh"))):
        assert all((ROOT / word).exists() for word in words if word.endswith(".py") or word == "./run")
        if "vaezoo" in words:
            assert parser().parse_args(words[words.index("vaezoo") + 1 :]).module
        if "vaezoo-convert" in words:
            assert convert(words[1:]) == 0


def test_the_model_table_is_the_registry():
    expected = []
    for r in RECORDS.values():
        card = f"[{r.repo or r.card.removeprefix('https://')}]({r.card})" if r.card else "In the package"
        family, factors, channels = r.summary
        cells = [f"`{r.name}`", family, factors.replace("x", "×"), str(channels), r.licence, card + ", gated" * r.gated]
        expected.append(f"| {' | '.join(cells)} |")
    assert (
        re.findall(r"^\| `.*", (ROOT / "docs" / "models.md").read_text("utf-8"), re.MULTILINE)[: len(RECORDS)]
        == expected
    )


def test_the_figures_are_those_of_the_benchmarks_json():
    page, results = report.PAGE.read_text("utf-8"), json.loads(report.RESULTS.read_text())
    assert report.filled(page) == page
    rounds = [len(one["seconds"]) for row in results["rows"].values() for one in row.get("contenders", {}).values()]
    assert min(rounds) >= 3
    readme = (ROOT / "README.md").read_text("utf-8")
    assert report.filled(readme) == readme


@pytest.mark.slow
def test_the_manual_builds_in_strict_mode(tmp_path):
    python("-m", "mkdocs", "build", "--strict", "--site-dir", tmp_path)
    assert "max_memory" in (tmp_path / "api" / "index.html").read_text("utf-8")


@pytest.mark.slow
def test_the_benchmark_runs_and_adds_to_its_file(tmp_path):
    benchmark = ["-m", "benchmarks", "--quick", "--repeats=1", "--dtype=float32", "--json", tmp_path / "a.json"]
    for task in ("encode", "decode"):
        output = python(*benchmark, f"--rows=quick/qwen-image-vae/{task}").stdout
    row, _ = json.loads((tmp_path / "a.json").read_text())["rows"].values()
    assert row["contenders"].keys() == {"vaezoo", "diffusers", "prepacked"}
    assert row["flops_per_second"] > 0
    assert "| qwen-image-vae | encode | 128×128 |" in output
