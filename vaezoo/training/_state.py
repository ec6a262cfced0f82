"""`state.pt`: all that a fine-tuning run needs in order to go on. See docs/formats.md."""

from pathlib import Path, PureWindowsPath
from typing import Any

import torch

from .._atomic import replacing
from .._errors import CheckpointError
from .._saving import write_pickle
from ._files import Record, changed

FORMAT = 3
_IMPLIED_BY_FORMAT_1 = {"perceptual": "none", "adversarial": 0.0, "ema": None}


def save(path: Path, state: dict[str, Any]) -> None:
    with replacing(path) as temporary:
        write_pickle(temporary, {"format": FORMAT, **state})


def load(path: Path) -> dict[str, Any] | None:
    """In today's format, whichever it has. What an older format did not record is None."""
    if not path.exists():
        return None
    try:
        state = torch.load(path, "cpu", weights_only=True)
        version = state["format"]
    except Exception as error:  # The loader raises whatever the damage happens to trip.
        raise CheckpointError(f"{path}: is damaged, or is no state of a run.") from error
    if version > FORMAT:
        raise CheckpointError(f"{path}: has the format version {version}, from a newer vaezoo. Upgrade.")
    if version == 1:
        state |= {"settings": state["settings"] | _IMPLIED_BY_FORMAT_1, "sources": None, "metrics": []}
    if version <= 2:
        state["settings"]["model"] = PureWindowsPath(state["settings"]["model"]).name  # It was kept as it was typed.
        sizes = state["sources"] and {name: [size] for name, size in state["sources"].items()}
        state |= {"sources": sizes, "validation": None, "start": None, "saved_models": None, "keeps_masks": True}
    return state


def difference(state: dict[str, Any], settings: dict[str, Any], start: str, records: dict[str, Record]) -> str | None:
    """In words, what makes `state` that of another run. `start` is the fingerprint of the model that it begins with."""
    for key, value in state["settings"].items():
        if settings.get(key, value) != value and not (key == "model" and state["start"] == start):
            return f"is of a run with {key}={value}, not {settings[key]}"
    if state["start"] not in (None, start):
        return f"is of a run that began with other weights than {settings['model']} has now"
    for key, kind in (("sources", "training"), ("validation", "validation")):
        if state[key] is not None and (names := changed(state[key], records[key])):
            return f"is of a run on other {kind} files. Added, removed, renamed or edited since: {', '.join(names[:4])}"
    return None
