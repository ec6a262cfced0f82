"""What vaezoo adds to the safetensors files that it writes. docs/formats.md describes the versions."""

import json
from collections.abc import Mapping
from typing import Any

from .._errors import CheckpointError

VERSION = 1


def encode(config: Mapping[str, Any], layout: str) -> dict[str, str]:
    return {"format": "pt", "vaezoo.format": str(VERSION), "vaezoo.layout": layout, "vaezoo.config": json.dumps(config)}


def decode(metadata: Mapping[str, str]) -> dict[str, Any] | None:
    """The config, if the file is one of ours."""
    if "vaezoo.format" not in metadata:
        return None
    if metadata["vaezoo.format"] != str(VERSION):
        raise CheckpointError(f"has the format version {metadata['vaezoo.format'][:20]}, from a newer vaezoo. Upgrade")
    try:
        config = json.loads(metadata.get("vaezoo.config", ""))
    except (ValueError, RecursionError):
        config = None
    if not isinstance(config, dict) or "_class_name" not in config:
        raise CheckpointError("has damaged metadata: vaezoo.config is no config")
    return config
