"""The tables and charts of a benchmark's JSON. `python -m benchmarks.report` puts them into the manual."""

import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from .rows import FLUX, GRADIENTS, LTX25, QWEN, WAN21

ROOT = Path(__file__).parent.parent
RESULTS, SIMULATED = ROOT / "benchmarks" / "results.json", ROOT / "benchmarks" / "simulated.json"
PAGE = ROOT / "docs" / "performance.md"
NAMES = {"onnxruntime": "ONNX Runtime", "openvino": "OpenVINO"}

Result = dict[str, Any]
Cell = Callable[[Result], str]
Columns = dict[str, Cell]


def two_digits(value: float) -> str:
    rounded = float(f"{value:.2g}")
    return f"{rounded:,.0f}" if rounded >= 10 else f"{rounded:#.2g}"


def _value(*path: str, unit: float = 1) -> Cell:
    """The number that a row has under these keys."""

    def cell(row: Any) -> str:
        for key in path:
            if key not in row:
                return "–"
            row = row[key]
        return two_digits(row / unit)

    return cell


def _seconds(name: str) -> Cell:
    return _value("contenders", name, "median")


def _mib(name: str) -> Cell:
    return _value("contenders", name, "peak_bytes", unit=2**20)


def _gib(key: str) -> Cell:
    return _value(key, unit=2**30)


def _speed_up(ours: str, other: str) -> Cell:
    def cell(row: Result) -> str:
        found = row["contenders"]
        if not {ours, other} <= found.keys():
            return "–"
        return f"**{two_digits(found[other]['median'] / found[ours]['median'])}**"

    return cell


def _moved(name: str) -> Cell:
    return _value(name, "other_bytes", unit=1e9)


def _allocated(name: str) -> Cell:
    """In GiB: what the allocator handed out, and what it reserved."""
    allocated, reserved = (_value(name, key, unit=2**30) for key in ("bytes", "reserved_bytes"))
    return lambda row: f"{allocated(row)} ({reserved(row)})" if name in row else "–"


def _launches(name: str) -> Cell:
    return lambda row: f"{row[name]['launches']:,}" if "launches" in row.get(name, {}) else "–"


def _time_and_peak(name: str) -> Cell:
    return lambda row: f"{_seconds(name)(row)} s, {_mib(name)(row)} MiB" if name in row["contenders"] else "–"


def _share_of_peak(row: Result) -> str:
    return f"{row['flops_per_second'] / row['limit']:.0%}"


def _in(*sections: str) -> Callable[[Result], bool]:
    return lambda row: row["section"] in sections


_TIMES: Columns = {
    "diffusers, s": _seconds("diffusers"),
    "vaezoo, s": _seconds("vaezoo"),
    "Speed-up": _speed_up("vaezoo", "diffusers"),
    "diffusers, MiB": _mib("diffusers"),
    "vaezoo, MiB": _mib("vaezoo"),
}
_ENGINES: Columns = {
    "OpenVINO, s": _seconds("openvino"),
    "vaezoo after `prepack()`, s": _seconds("prepacked"),
    "Speed-up": _speed_up("prepacked", "openvino"),
    "Of the processor's peak": lambda row: _share_of_peak(row) if row["dtype"] == "float32" else "–",
}
_ALL_CONTENDERS: Columns = {
    f"{NAMES.get(name, name)}, s": _seconds(name)
    for name in ("diffusers-channels-last", "diffusers-compiled", *NAMES, "prepacked", "compiled")
} | {"Percent of the processor's peak FLOP/s": _share_of_peak}
_MEMORY: Columns = {
    "diffusers, GiB": _gib("untiled_bytes"),
    "diffusers with tiles, GiB": _gib("tiled_bytes"),
    "vaezoo, GiB": _gib("default_bytes"),
}
_PEAKS: Columns = {
    "diffusers, GiB": _allocated("diffusers"),
    "vaezoo, GiB": _allocated("vaezoo"),
    "In the thinnest bands, GiB": _value("least", "bytes", unit=2**30),
    "diffusers, launches": _launches("diffusers"),
    "vaezoo, launches": _launches("vaezoo"),
}
_CARDS: Columns = {
    "Card, GiB": lambda row: str(row["budget"]),
    "Peak, GiB": _allocated("vaezoo"),
    "On the host, GiB": _value("vaezoo", "host_bytes", unit=2**30),
    "Moved, GB": _value("vaezoo", "moved_bytes", unit=1e9),
    "Launches": _launches("vaezoo"),
    "diffusers, GiB": _value("untiled", "bytes", unit=2**30),
    "With its tiles, GiB": _value("diffusers", "bytes", unit=2**30),
    "Their launches": _launches("diffusers"),
}
_REGIONS: Columns = {"Share of the work": _value("ratio"), "With gradients": _value("with_gradients")}
_PLANNING: Columns = {
    "By default, s": _value("default"),
    "To refuse a budget, s": _value("refusal"),
    "With gradients, s": _value("backward"),
    "To refuse a budget for gradients, s": _value("backward_refusal"),
}
_GRADIENTS: Columns = {
    "Plain autograd, GiB": _gib("plain_bytes"),
    "`max_memory`, GiB": lambda row: str(row["budget"]),
    "Peak, GiB": _gib("bytes"),
    "Work, in forward passes": _value("ratio"),
}
_STEP: Columns = {
    "diffusers": _time_and_peak("diffusers"),
    "vaezoo": _time_and_peak("plain"),
    "With `set_checkpointing`": _time_and_peak("checkpointed"),
    "With `max_memory`": _time_and_peak("vaezoo"),
}
_TRAFFIC: Columns = {
    "diffusers, GB": _moved("diffusers"),
    "Without Triton, GB": _moved("torch"),
    "With Triton, GB": _moved("triton"),
}
TABLES: dict[str, tuple[Callable[[Result], bool], Columns]] = {
    "speed": (_in("speed", "decoding", "narrow", "training", "quick"), _TIMES),
    "engines": (lambda row: "openvino" in row.get("contenders", {}), _ENGINES),
    "contenders": (lambda row: "flops_per_second" in row, _ALL_CONTENDERS),
    "small": (_in("small", "batch"), _TIMES),
    "traffic": (lambda row: _in("traffic", "tiles")(row) and row["task"] == "decode", _TRAFFIC),
    "more_traffic": (lambda row: _in("overhead")(row) or ("triton" in row and row["task"] == "encode"), _TRAFFIC),
    "calls": (_in("calls"), {"diffusers, Python calls": _value("diffusers"), "vaezoo": _value("vaezoo")}),
    "host": (_in("host"), {f"{name}, ms on the host": _value(name, unit=1e-3) for name in ("diffusers", "vaezoo")}),
    "memory": (_in("memory"), _MEMORY),
    "tiling": (_in("memory"), {"The tiles' error": lambda row: f"{row['tiling_error']:.0%}"}),
    "planning": (_in("planning"), _PLANNING),
    "peaks": (_in("peaks"), _PEAKS),
    "cards": (_in("card"), _CARDS),
    "regions": (_in("region"), _REGIONS),
    "length": (_in("length", "upscaling"), {"GiB": _gib("bytes"), "At four times the frames": _gib("longer_bytes")}),
    "gradients": (_in("gradients"), _GRADIENTS),
    "step": (_in("step"), _STEP),
    "scaling": (_in("scaling"), {"Time per pixel at ten times the size, over that at this size": _value("ratio")}),
    "precompute": (_in("precompute"), {"Speed of `vaezoo encode`, over that of a bare loop": _value("ratio")}),
}


def _label(row: Result) -> list[str]:
    size = "×".join(map(str, row["size"])) + f", {row['batch']} of them" * (row["batch"] > 1)
    if row.get("region"):
        size += ", a part of " + "×".join(str(stop - start) for start, stop in row["region"])
    model = row["model"] + ", narrowed" * (row["section"] == "narrow")
    return [model, row["task"] + ", bfloat16" * (row["dtype"] == "bfloat16"), size]


def _headlines(rows: list[Result]) -> str:
    """The README's table. It is empty unless the results have all of its rows."""

    def row(section: str, model: str, index: int = 0) -> Result:
        return [r for r in rows if (r["section"], r["model"], r["task"]) == (section, model, "decode")][index]

    def of_time(name: str, found: Result) -> list[str]:
        ours, theirs = (_seconds(contender)(found) for contender in ("vaezoo", "diffusers"))
        return [f"Decoding {name}, {_label(found)[2]}", f"{ours} s", f"{theirs} s in diffusers", "Time on a CPU"]

    def gib(found: Result, name: str, key: str = "bytes") -> str:
        return _value(name, key, unit=2**30)(found)

    simulated = "Memory on a simulated GPU"
    try:
        gradients, card, ltx = row("gradients", WAN21), row("card", FLUX), row("peaks", LTX25, -1)
        wan, qwen = row("peaks", WAN21), row("peaks", QWEN)
        lines = [
            ["Task", "vaezoo", "Otherwise", "Kind of figure"],
            ["---"] * 4,
            [
                f"Exact gradients through Wan 2.1, {_label(gradients)[2]}",
                f"{_gib('bytes')(gradients)} GiB",
                f"{_gib('plain_bytes')(gradients)} GiB with plain autograd",
                f"{simulated}; autograd's is estimated",
            ],
            [
                f"Decoding Qwen-Image, {_label(qwen)[2]}",
                f"{gib(qwen, 'vaezoo')} GiB",
                f"{gib(qwen, 'diffusers')} GiB in diffusers",
                simulated,
            ],
            [
                f"Decoding Wan 2.1, {_label(wan)[2]}",
                f"{gib(wan, 'least')} GiB with a budget, and {gib(wan, 'vaezoo')} without",
                f"{gib(wan, 'diffusers')} GiB in diffusers",
                f"{simulated}; the first is estimated",
            ],
            [
                f"Decoding FLUX.1, {_label(card)[2]}, without tiles",
                f"A card of {card['budget']} GiB, and {gib(card, 'vaezoo', 'host_bytes')} GiB on the host",
                f"{gib(card, 'untiled')} GiB in diffusers",
                simulated,
            ],
            [
                f"Decoding LTX-2.5, {_label(ltx)[2]}",
                f"{gib(ltx, 'vaezoo')} GiB, without tiles",
                "diffusers cannot, without NATTEN",
                simulated,
            ],
            of_time("Qwen-Image", row("speed", QWEN)),
            of_time("FLUX.1", row("speed", FLUX)),
            of_time("Wan 2.1", row("decoding", WAN21)),
            of_time("a narrow LTX-2.5", row("narrow", LTX25)),
        ]
    except IndexError:
        return ""
    return _markdown(lines)


def _markdown(lines: list[list[str]]) -> str:
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def _in_order(results: Result) -> list[Result]:
    """By model, in whatever order they were run."""
    rows = [row | {"limit": results["limit_flops"][row["dtype"]]} for row in results["rows"].values()]
    return sorted(
        rows,
        key=lambda row: (row["dtype"] != "float32", row["model"], list(row["size"]), row["task"], row["budget"] or 0),
    )


def tables(results: Result) -> dict[str, str]:
    """In Markdown, by name. A table without rows is left out."""
    machine = results["machine"]
    versions = ", ".join(f"{NAMES.get(name, name)} {version}" for name, version in machine["versions"].items())
    hardware = f"{machine['device']}, {machine['threads']} threads, {machine['instructions']}"
    found = {"machine": f"{hardware}; {versions}.\n"}
    for name, (belongs, columns) in TABLES.items():
        if rows := [row for row in _in_order(results) if belongs(row)]:
            lines = [["Model", "Call", "Size", *columns], ["---"] * (3 + len(columns))]
            lines += [[*_label(row), *(cell(row) for cell in columns.values())] for row in rows]
            found[name] = _markdown(lines)
    return found


def filled(page: str) -> str:
    """`page` with each table between its marks, `<!-- NAME -->` and `<!-- end -->`."""
    timed, simulated = (json.loads(path.read_text()) for path in (RESULTS, SIMULATED))
    found = tables(simulated)
    simulator = found["machine"]
    found |= tables(timed)
    found["machine"] = f"The CPU: {found['machine']}The simulated GPU: {simulator}"
    found["headlines"] = _headlines(_in_order(timed) + _in_order(simulated))
    return re.sub(
        r"<!-- (?!end)(\w+) -->\n.*?<!-- end -->",
        lambda m: f"<!-- {m[1]} -->\n\n{found[m[1]]}\n<!-- end -->",
        page,
        flags=re.DOTALL,
    )


def gradients_chart(path: Path) -> None:
    from matplotlib.figure import Figure

    from .gradients import trade_off

    figure = Figure((6.5, 3.6), layout="constrained")
    axes = figure.subplots()
    axes.step(*zip(*trade_off(GRADIENTS[0])), "o-", where="post", color="#3b6fb6", markersize=4)
    axes.set(xscale="log", xlabel="Peak memory in GiB", ylabel="Work of both passes, in forward passes", ylim=0)
    axes.set_xticks(ticks := [8, 12, 24, 48, 96], map(str, ticks))
    axes.minorticks_off()
    axes.set_title("Gradients through Wan 2.1's decoder, 81×480×832, counted in bfloat16", fontsize=10)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)


if __name__ == "__main__":
    for page in (PAGE, ROOT / "README.md"):
        page.write_text(filled(page.read_text("utf-8")), "utf-8")
    gradients_chart(PAGE.with_name("images") / "gradients.png")
