"""The ComfyUI node. `vaezoo comfyui PATH` installs it. Nothing outside this folder imports ComfyUI."""

from ._node import NODE_CLASS_MAPPINGS, NODE_DISPLAY_NAME_MAPPINGS
from ._swap import swap

__all__ = ["NODE_CLASS_MAPPINGS", "NODE_DISPLAY_NAME_MAPPINGS", "swap"]
