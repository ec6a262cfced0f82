"""The README and the manual say what is true.

Blocks marked `python` are run. Those marked `py` are fragments, which need a cluster or a pipeline.
"""

import json
import re
import shlex

import pytest
import torch

from benchmarks import report
from tests.conftest import ROOT
from tests.processes import python
from vaezoo._cli.arguments import parser
from vaezoo._registry import RECORDS
from weights_convert._cli import main as convert

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.MULTILINE)


def pages_with(language):
    return pytest.mark.parametrize(
        "page", [page for page in PAGES if blocks(page, language)], ids=lambda page: page.name
    )


@pages_with("python")
def test_python_blocks_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    exec(compile("\n".join(blocks(page, "python")), page.name, "exec"), {"__name__": "docs"})


@pages_with("sh")
def test_commands_parse_and_conversions_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for line in "".join(blocks(page, "sh")).splitlines():
        words = shlex.split(line, comments=True)
        assert all((ROOT / word).exists() for word in words if word.endswith(".py") or word == "./run")
        if "vaezoo" in words:
            assert parser().parse_args(words[words.index("vaezoo") + 1 :]).module
        if "vaezoo-convert" in words:
            assert convert(words[1:]) == 0


def test_the_model_table_is_the_registry():
    manual, readme = ((ROOT / name).read_text("utf-8") for name in ("docs/models.md", "README.md"))
    expected = []
    for r in RECORDS.values():
        card = f"[{r.repo}]({r.card})" + ", gated" * r.gated if r.repo else "In the package"
        family, factors, channels = r.summary
        expected.append(f"| `{r.name}` | {family} | {factors.replace('x', '×')} | {channels} | {r.licence} | {card} |")
    assert re.findall(r"^\| `[^`]+` \| (?:kl|wan|cogvideox|dc) \|.*", manual, re.MULTILINE) == expected
    listed = {}
    for names, compression, channels in re.findall(
        r"^\| [^|]+ \| (`.*`) \| ([\d×]+) \| (\d+) \|$", readme, re.MULTILINE
    ):
        listed |= dict.fromkeys(re.findall("`(.*?)`", names), (compression.replace("×", "x"), int(channels)))
    assert listed == {name: record.summary[1:] for name, record in RECORDS.items()}


def test_the_figures_are_those_of_the_benchmarks_json():
    assert report.START + report.tables(json.loads(report.RESULTS.read_text())) + report.END in report.PAGE.read_text(
        "utf-8"
    )


def test_the_manual_builds_in_strict_mode(tmp_path):
    python("-m", "mkdocs", "build", "--strict", "--site-dir", tmp_path)
    assert "max_memory" in (tmp_path / "api" / "index.html").read_text("utf-8")


def test_the_benchmark_runs(tmp_path):
    output = python(
        "-m",
        "benchmarks",
        "--quick",
        "--rows=quick/qwen-image-vae/encode",
        "--repeats=1",
        "--dtype=float32",
        "--json",
        tmp_path / "a.json",
    ).stdout
    (row,) = json.loads((tmp_path / "a.json").read_text())["rows"].values()
    assert row["contenders"].keys() == {"vaezoo", "diffusers", "channels-last"}
    assert row["flops_per_second"] > 0
    assert "| qwen-image-vae | encode | 128×128 |" in output
