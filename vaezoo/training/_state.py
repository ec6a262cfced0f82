"""`state.pt`: all that a fine-tuning run needs in order to go on. See docs/formats.md."""

from pathlib import Path
from typing import Any

import torch

from .._atomic import replacing
from .._errors import CheckpointError, UsageError
from .._saving import write_pickle

FORMAT = 2
_IMPLIED_BY_FORMAT_1 = {"perceptual": "none", "adversarial": 0.0, "ema": None}


def save(path: Path, state: dict[str, Any]) -> None:
    with replacing(path) as temporary:
        write_pickle(temporary, {"format": FORMAT, **state})


def load(path: Path) -> dict[str, Any] | None:
    """In today's format, whichever it has. Format 1 knows only the number of its files, so `sources` is then None."""
    if not path.exists():
        return None
    try:
        state = torch.load(path, "cpu", weights_only=True)
        version = state["format"]
    except Exception as error:  # The loader raises whatever the damage happens to trip.
        raise CheckpointError(f"{path}: is damaged, or is no state of a run. Move it away to start afresh.") from error
    if version > FORMAT:
        raise CheckpointError(f"{path}: has the format version {version}, from a newer vaezoo. Upgrade.")
    if version == 1:
        state |= {"settings": state["settings"] | _IMPLIED_BY_FORMAT_1, "sources": None, "metrics": []}
    return state


def require_same_run(path: Path, state: dict[str, Any], settings: dict[str, Any], sources: dict[str, int]) -> None:
    """`sources` has the size of each training file, by its name."""
    for key, value in state["settings"].items():
        if settings.get(key, value) != value:
            raise UsageError(f"{path} is of a run with {key}={value}, not {settings[key]}. Use another OUT.")
    if state["sources"] is not None and (changed := sorted(state["sources"].items() ^ sources.items())):
        names = ", ".join(list(dict.fromkeys(name for name, _ in changed))[:4])
        raise UsageError(
            f"{path} is of a run on other files: these were added, removed, renamed or changed since: {names}. "
            f"Put them back, or start a new run from {path.with_name('model.safetensors')} with another OUT."
        )
