"""Makes a clone of this repository in ComfyUI's `custom_nodes` a node pack. This file is no part of the package."""

import importlib
import importlib.util
import sys
from pathlib import Path


def _import_the_package_beside_this_file() -> None:
    """The repository does not go on `sys.path`, where its `tests` and `examples` would hide those of other packs."""
    spec = importlib.util.spec_from_file_location("vaezoo", Path(__file__).parent / "vaezoo" / "__init__.py")
    assert spec is not None and spec.loader is not None
    sys.modules["vaezoo"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules["vaezoo"])


# Another pack may have imported the package already. And in a folder called vaezoo, this file may have its name.
if not hasattr(sys.modules.get("vaezoo"), "__version__"):
    _import_the_package_beside_this_file()

_node = importlib.import_module("vaezoo.comfyui")
NODE_CLASS_MAPPINGS = _node.NODE_CLASS_MAPPINGS
NODE_DISPLAY_NAME_MAPPINGS = _node.NODE_DISPLAY_NAME_MAPPINGS
