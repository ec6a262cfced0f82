"""The manual's tables and chart, from a benchmark's JSON: `python -m benchmarks.report [JSON]`."""

import json
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from .targets import best_of

ROOT = Path(__file__).parent.parent
RESULTS, PAGE = ROOT / "benchmarks" / "results.json", ROOT / "docs" / "performance.md"
NAMES = {"onnxruntime": "ONNX Runtime", "openvino": "OpenVINO"}

Result = dict[str, Any]
Columns = dict[str, Callable[[Result], str]]


def _seconds(name: str) -> Callable[[Result], str]:
    return lambda row: f"{row['contenders'][name]['median']:.3g}" if name in row["contenders"] else "–"


def _ratio(row: Result) -> str:
    return f"**{row['ratio']:.1f}**" if "diffusers" in row.get("contenders", ["diffusers"]) else "–"


def _over_best(row: Result) -> str:
    ours, other = best_of(row, True), best_of(row, False)
    return f"**{other[1] / ours[1]:.1f}**" if ours and other else "–"


def _gib(key: str) -> Callable[[Result], str]:
    return lambda row: f"{row[key] / 2**30:.2f}"


def _peak(name: str) -> Callable[[Result], str]:
    return lambda row: f"{row['contenders'][name]['peak_bytes'] / 2**20:,.0f}" if name in row["contenders"] else "–"


def _counts(name: str) -> Callable[[Result], str]:
    return lambda row: f"{row[name]['other_bytes'] / 1e9:.1f} GB, {row[name]['launches']:,}" if name in row else "–"


_TIMES: Columns = {"diffusers, s": _seconds("diffusers"), "vaezoo, s": _seconds("vaezoo"), "Times as fast": _ratio}
_PEAKS: Columns = {"diffusers, MiB": _peak("diffusers"), "vaezoo, MiB": _peak("vaezoo")}
_ENGINES: Columns = {
    **{f"{label}, s": _seconds(name) for name, label in NAMES.items()},
    "Prepacked, s": _seconds("prepacked"),
    "Also compiled, s": _seconds("compiled"),
    "Times the best other": _over_best,
    "Share of the limit": lambda row: f"{row['flops_per_second'] / row['limit']:.0%}",
}
_MEMORY: Columns = {
    "diffusers, GiB": _gib("untiled_bytes"),
    "Tiled, GiB": _gib("tiled_bytes"),
    "Tiling's error": lambda row: f"{row['tiling_error']:.0%}",
    "vaezoo, GiB": _gib("default_bytes"),
    "With a budget, GiB": _gib("bytes"),
}
_TRAFFIC: Columns = {
    "diffusers": _counts("diffusers"),
    "`torch` backend": _counts("torch"),
    "`triton` backend": _counts("triton"),
    "In the products": lambda row: f"{row['triton']['product_bytes'] / 1e9:.1f} GB",
}
TABLES: dict[str, tuple[Callable[[Result], bool], Columns]] = {
    "speed": (lambda row: row["section"] in ("speed", "decoding", "quick") and row["task"] != "train", _TIMES | _PEAKS),
    "engines": (lambda row: bool(NAMES.keys() & row.get("contenders", {})), _ENGINES),
    "small": (lambda row: row["section"] in ("small", "batch"), _TIMES),
    "training": (lambda row: row["task"] == "train", _TIMES | _PEAKS),
    "traffic": (lambda row: row["section"] in ("traffic", "overhead"), _TRAFFIC),
    "memory": (lambda row: row["section"] == "memory", _MEMORY),
    "length": (
        lambda row: row["section"] == "length",
        {"GiB": _gib("bytes"), "At four times the frames, GiB": _gib("longer_bytes")},
    ),
    "checkpointing": (
        lambda row: row["section"] == "checkpointing",
        {"Plain, GiB": _gib("plain_bytes"), "Checkpointed, GiB": _gib("bytes")},
    ),
    "scaling": (lambda row: row["section"] == "scaling", {"Time per pixel": lambda row: f"{row['ratio']:.2f}"}),
    "precompute": (
        lambda row: row["section"] == "precompute",
        {"Share of a bare loop's speed": lambda row: f"{row['ratio']:.2f}"},
    ),
}


def _label(row: Result) -> list[str]:
    size = "×".join(map(str, row["size"])) + f", {row['batch']} of them" * (row["batch"] > 1)
    return [row["model"], row["task"] + ", bfloat16" * (row["dtype"] == "bfloat16"), size]


def _in_order(results: Result) -> list[Result]:
    """By model, in whatever order they were run."""
    rows = [row | {"limit": results["limit_flops"][row["dtype"]]} for row in results["rows"].values()]
    return sorted(
        rows, key=lambda row: (row["dtype"] != "float32", row["model"], list(row["size"]), row["task"] != "encode")
    )


def tables(results: Result) -> dict[str, str]:
    """In Markdown, by name. A table without rows is left out."""
    machine = results["machine"]
    limits = ", ".join(f"{rate / 1e9:.0f} GFLOP/s in {name}" for name, rate in results["limit_flops"].items())
    versions = ", ".join(f"{NAMES.get(name, name)} {version}" for name, version in machine["versions"].items())
    hardware = f"{machine['device']}, {machine['threads']} threads, {machine['instructions']}"
    found = {"machine": f"{hardware}; {versions}. Its limit is {limits}.\n"}
    for name, (belongs, columns) in TABLES.items():
        if rows := [row for row in _in_order(results) if belongs(row)]:
            lines = [["Model", "Call", "Size", *columns], ["---"] * (3 + len(columns))]
            lines += [[*_label(row), *(cell(row) for cell in columns.values())] for row in rows]
            found[name] = "".join(f"| {' | '.join(line)} |\n" for line in lines)
    return found


def filled(page: str, results: Result) -> str:
    """`page` with each table between its marks, `<!-- NAME -->` and `<!-- end -->`."""
    found = tables(results)
    return re.sub(
        r"<!-- (?!end)(\w+) -->\n.*?<!-- end -->",
        lambda m: f"<!-- {m[1]} -->\n\n{found[m[1]]}\n<!-- end -->",
        page,
        flags=re.DOTALL,
    )


def chart(results: Result, path: Path) -> None:
    from matplotlib.figure import Figure

    rows = [row for row in _in_order(results) if row["section"] in ("speed", "decoding")][::-1]
    rows = [row for row in rows if (row["task"], row["dtype"]) == ("decode", "float32")]
    rows = [row for row in rows if "diffusers" in row["contenders"]]
    figure = Figure((7.5, 5.5), layout="constrained")
    axes = figure.subplots()
    bars = axes.barh([" ".join(_label(row)) for row in rows], [row["ratio"] for row in rows], color="#3b6fb6")
    axes.bar_label(bars, fmt="%.1f×", padding=3)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xlabel(f"times faster than diffusers in float32\n{results['machine']['device']}")
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)


if __name__ == "__main__":
    measured = json.loads(Path(sys.argv[1] if sys.argv[1:] else RESULTS).read_text())
    PAGE.write_text(filled(PAGE.read_text("utf-8"), measured), "utf-8")
    chart(measured, PAGE.with_name("images") / "speed.png")
