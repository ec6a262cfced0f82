"""Which targets a row of results misses. The benchmark prints them, and the manual has none."""

from collections.abc import Iterator
from typing import Any

from .rows import DC, FLUX, QWEN

OURS = ("vaezoo", "prepacked", "compiled")
"""The default call; after `prepack()`; and after `compile()` as well."""
OVER_BEST_ENGINE = {"float32": 1.5, "bfloat16": 1.1}
OVER_OPENVINO = {FLUX: (2, 2.5), QWEN: (2, 2.5), DC: (1.7, 2)}
"""In float32, to encode and to decode."""
SHARE_OF_PEAK_FLOPS = 0.6
LESS_IS_BETTER = (
    "scaling",
    "memory",
    "peaks",
    "card",
    "region",
    "planning",
    "length",
    "gradients",
    "step",
    "calls",
    "host",
    "traffic",
    "overhead",
    "tiles",
    "upscaling",
)


def best_of(row: dict[str, Any], ours: bool) -> tuple[str, float] | None:
    """The fastest of our contenders, or of the others, and its seconds."""
    times = [(found["median"], name) for name, found in row["contenders"].items() if (name in OURS) == ours]
    return min(times)[::-1] if times else None


def misses(row: dict[str, Any], limit: float, on_cpu: bool) -> Iterator[str]:
    target, found = row["target"], row.get("contenders", {})
    if row["dtype"] != "float32" and row["section"] in ("speed", "decoding"):
        on_gpu = 5 if row["model"] == QWEN else 3.5 if len(row["size"]) == 2 else 2.5
        target = (3.5 if row["model"] == QWEN else 1.2) if on_cpu else on_gpu
    if row["section"] != "quick" and (
        row["ratio"] > target if row["section"] in LESS_IS_BETTER else row["ratio"] < target
    ):
        yield f"{row['ratio']:.2f} against {target:g}"
    if row["budget"] and row["bytes"] > row["budget"] << 30:
        yield "a peak above the budget"
    if row["section"] == "training" and found["vaezoo"]["peak_bytes"] > found["diffusers"]["peak_bytes"]:
        yield "a higher peak than diffusers'"
    if row["section"] != "speed" or "prepacked" not in found:
        return
    best, other = best_of(row, True), best_of(row, False)
    if best and other and other[1] / best[1] < (OVER_BEST_ENGINE[row["dtype"]] if on_cpu else 1):
        yield f"{other[1] / best[1]:.2f} times {other[0]}"
    if row["dtype"] == "float32" and row["model"] in OVER_OPENVINO and best and "openvino" in found:
        lead = found["openvino"]["median"] / best[1]
        if lead < OVER_OPENVINO[row["model"]][row["task"] == "decode"]:
            yield f"{lead:.2f} times OpenVINO"
    if "compiled" in found and found["compiled"]["median"] > found["vaezoo"]["median"]:
        yield "slower compiled"
    if on_cpu and row["flops_per_second"] < SHARE_OF_PEAK_FLOPS * limit:
        yield f"{row['flops_per_second'] / limit:.0%} of the processor's peak FLOP/s"
