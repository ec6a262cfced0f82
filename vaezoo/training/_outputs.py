"""The folder that a run writes, and which of the files in it are the run's own."""

import contextlib
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from torch import Tensor

from .._atomic import replacing
from .._errors import CheckpointError
from .._loading import load
from .._overwriting import check_outputs, is_stamped, stamp_of, was_edited
from ..data import _fingerprints, _images

_STAMP = stamp_of("finetune")


class Outputs:
    def __init__(self, folder: Path) -> None:
        self.state, self.model = folder / "state.pt", folder / "model.safetensors"
        self.metrics, self.picture = folder / "metrics.jsonl", folder / "validation.png"
        self.all = [self.state, self.model, self.metrics, self.picture]

    def refuse_inputs(self, inputs: Iterable[Path], models: list[str]) -> None:
        check_outputs(self.all, inputs=inputs, models=models, force=True)

    def refuse_others(self, state: dict[str, Any] | None, why_not_resumed: str | None, force: bool) -> None:
        """`state` is that of the run that goes on. If there is a state of another run, `why_not_resumed` says so."""

        def objection(path: Path) -> str | None:
            if path == self.state:
                return why_not_resumed
            if path == self.picture and was_edited(path):
                return "was edited since this run wrote it"
            if state is not None:
                is_ours = path != self.model or state["saved_models"] is None
                return None if is_ours or self.saved_model() in state["saved_models"] else "is not of this run"
            # A run that ended before its first save leaves the scores and the picture of the untrained model.
            if (path == self.picture and is_stamped(path, _STAMP)) or (path == self.metrics and self._has_no_steps()):
                return None
            return "exists already, and no state.pt of this run lies beside it"

        check_outputs(self.all, objection=objection, force=force)

    def saved_model(self) -> str | None:
        """The fingerprint of the weights in model.safetensors."""
        with contextlib.suppress(CheckpointError):
            return _fingerprints.of_weights(load(self.model).state_dict())
        return None

    def write_report(self, metrics: list[dict[str, float]], picture: Tensor | None) -> None:
        if picture is not None:
            _images.write(self.picture, picture, stamp=_STAMP)
        with replacing(self.metrics) as temporary:
            temporary.write_text("".join(json.dumps(line) + "\n" for line in metrics))

    def _has_no_steps(self) -> bool:
        with contextlib.suppress(OSError, ValueError, TypeError, KeyError):
            return json.loads(self.metrics.read_bytes())["step"] == 0
        return False
