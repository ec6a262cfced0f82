"""The options of `vaezoo finetune`. Bad values are refused here, before any work."""

import math
from argparse import Namespace

from .._errors import UsageError
from ..data._options import MAX_COUNT, MAX_SIDE, MAX_WORKERS, require_count

FIXED = (
    "like", "fresh", "decoder_only", "batch_size", "accumulate", "size", "frames", "augment", "lr", "loss",
    "kl_weight", "bf16", "seed", "perceptual", "perceptual_weight", "adversarial", "adversarial_start", "ema",
)  # fmt: skip
"""A run resumes only with the same values of these."""
_RANGES = {
    "lr": (0, math.inf),
    "kl_weight": (0, math.inf),
    "perceptual_weight": (0, math.inf),
    "adversarial": (0, math.inf),
    "adversarial_start": (0, math.inf),
    "ema": (0, 1),
    "workers": (0, MAX_WORKERS + 1),
    "seed": (-(2**63), 2**64),
}
"""From the first to below the second."""


def check(args: Namespace) -> None:
    for most, names in (
        (MAX_COUNT, ("steps", "batch_size", "accumulate", "save_every")),
        (MAX_SIDE, ("size", "frames")),
    ):
        require_count(most, **{_flag(name): getattr(args, name) for name in names})
    for name, (least, limit) in _RANGES.items():
        if (value := getattr(args, name)) is not None and not least <= value < limit:
            below = "finite" if limit == math.inf else f"below {limit}"
            raise UsageError(f"{_flag(name)} must be at least {least} and {below}, not {value!r:.40}.")


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")
