"""The docs' tables and chart, from a benchmark's JSON: `python -m benchmarks.report [JSON]`."""

import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from .rows import TO_BEST

ROOT = Path(__file__).parent.parent
RESULTS, PAGE = ROOT / "benchmarks" / "results.json", ROOT / "docs" / "performance.md"
START, END = "<!-- tables -->\n", "<!-- end of tables -->\n"

Result = dict[str, Any]
Columns = dict[str, Callable[[Result], str]]


def _time(name: str) -> Callable[[Result], str]:
    def cell(row: Result) -> str:
        found = row["contenders"].get(name)
        spread = f" ±{found['spread'] / 2:.0%}" if found and len(found["seconds"]) > 1 else ""
        wait = f" (after {found['compile_seconds']:.0f})" if found and "compile_seconds" in found else ""
        return f"{found['median']:.3g}{spread}{wait}" if found else "not run"

    return cell


def _verdict(more_is_better: bool) -> Callable[[Result], str]:
    def cell(row: Result) -> str:
        met = row["ratio"] >= row["target"] if more_is_better else row["ratio"] <= row["target"]
        return f"{row['target']:g}" + ("" if met else ", missed")

    return cell


def _gib(key: str) -> Callable[[Result], str]:
    return lambda row: f"{row[key] / 2**30:.2f}"


def _to_best(row: Result) -> str:
    judged = row["section"] == "speed" and row["dtype"] == "float32"
    return f"{row['ratio_to_best']:.2f}" + ", missed" * (judged and row["ratio_to_best"] < TO_BEST)


def _peaks(row: Result) -> str:
    return " / ".join(f"{row['contenders'][name]['peak_bytes'] / 2**20:.0f}" for name in ("vaezoo", "diffusers"))


_RATIO: Columns = {"Ratio": lambda row: f"**{row['ratio']:.2f}**"}
_TIMES: Columns = {"vaezoo, s": _time("vaezoo"), "diffusers, s": _time("diffusers")} | _RATIO
_SIMPLE: Columns = _TIMES | {"Target": _verdict(True), "Peak, MiB": _peaks}
_FULL: Columns = {
    "Channels-last, s": _time("channels-last"),
    "Compiled, s": _time("compiled"),
    "Ratio to best": _to_best,
    "Share of limit": lambda row: f"{row['flops_per_second'] / row['limit']:.0%}" if "flops_per_second" in row else "",
}
_MEMORY: Columns = {
    "diffusers": _gib("untiled_bytes"),
    "Tiled": _gib("tiled_bytes"),
    "Tiling's error": lambda row: f"{row['tiling_error']:.0%}",
    "vaezoo": _gib("default_bytes"),
    "With a budget": _gib("bytes"),
    **_RATIO,
    "Target": _verdict(False),
    "Time with the budget": lambda row: f"{row['seconds'] / row['default_seconds']:.2f}×",
}
SECTIONS: dict[str, tuple[str, Columns]] = {
    "speed": ("Encoding and decoding", _SIMPLE | _FULL),
    "quick": ("Quick", _TIMES | {"Peak, MiB": _peaks} | _FULL),
    "training": ("A training step", _SIMPLE),
    "small": ("Small inputs", _SIMPLE),
    "batch": ("Batches", _SIMPLE),
    "scaling": ("Time per pixel at ten times the size", _RATIO | {"Target": _verdict(False)}),
    "memory": ("Peak memory, GiB", _MEMORY),
    "checkpointing": (
        "Checkpointing, GiB",
        {"Plain": _gib("plain_bytes"), "Checkpointed": _gib("bytes")} | _RATIO | {"Target": _verdict(False)},
    ),
    "precompute": ("`vaezoo encode` against a bare loop", _RATIO | {"Target": _verdict(True)}),
}


def _label(row: Result) -> list[str]:
    size = "×".join(map(str, row["size"])) + f", {row['batch']} of them" * (row["batch"] > 1)
    return [row["model"], row["task"] + ", bfloat16" * (row["dtype"] == "bfloat16"), size]


def _in_order(results: Result) -> list[Result]:
    """By model, in whatever order they were run."""
    return sorted(
        results["rows"].values(), key=lambda row: (row["dtype"] != "float32", row["model"], row["task"] != "encode")
    )


def tables(results: Result) -> str:
    machine = results["machine"]
    limits = ", ".join(f"{rate / 1e9:.0f} GFLOP/s in {name}" for name, rate in results["limit_flops"].items())
    parts = [
        f"Machine: {machine['device']}, {machine['threads']} threads, {machine['instructions']}; "
        f"torch {machine['torch']}, diffusers {machine['diffusers']}. Limit: {limits}."
    ]
    measured = [row | {"limit": results["limit_flops"][row["dtype"]]} for row in _in_order(results)]
    for section, (title, columns) in SECTIONS.items():
        if rows := [row for row in measured if row["section"] == section]:
            lines = [["Model", "Task", "Size", *columns], ["---"] * (3 + len(columns))]
            lines += [[*_label(row), *(cell(row) for cell in columns.values())] for row in rows]
            parts += [f"### {title}", "\n".join(f"| {' | '.join(line)} |" for line in lines)]
    return "\n\n".join(parts) + "\n"


def chart(results: Result, path: Path) -> None:
    from matplotlib.figure import Figure

    rows = [row for row in _in_order(results) if row["section"] == "speed" and row["dtype"] == "float32"][::-1]
    figure = Figure((7.5, 4.5), layout="constrained")
    axes = figure.subplots()
    bars = axes.barh([" ".join(_label(row)) for row in rows], [row["ratio"] for row in rows], color="#3b6fb6")
    axes.bar_label(bars, fmt="%.1f×", padding=3)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xlabel(f"times faster than diffusers in float32\n{results['machine']['device']}")
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)


if __name__ == "__main__":
    measured = json.loads(Path(sys.argv[1] if sys.argv[1:] else RESULTS).read_text())
    before, _, rest = PAGE.read_text("utf-8").partition(START)
    PAGE.write_text(before + START + tables(measured) + END + rest.partition(END)[2], "utf-8")
    chart(measured, PAGE.with_name("images") / "speed.png")
