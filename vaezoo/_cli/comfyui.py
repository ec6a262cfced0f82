"""`vaezoo comfyui`."""

import sys
from argparse import Namespace
from pathlib import Path

from .._atomic import replacing
from .._errors import NotFoundError
from .._overwriting import check_outputs
from .report import printable

_NODE = '''"""Written by `vaezoo comfyui`. The node itself is in the vaezoo package, and is upgraded with it."""

from vaezoo.comfyui import NODE_CLASS_MAPPINGS, NODE_DISPLAY_NAME_MAPPINGS

__all__ = ["NODE_CLASS_MAPPINGS", "NODE_DISPLAY_NAME_MAPPINGS"]
'''
_PYTHONS = (
    "../python_embeded/python.exe",
    *(f"{folder}/{program}" for folder in (".venv", "venv") for program in ("bin/python", "Scripts/python.exe")),
)
"""Where the portable build, the desktop app and manual installations keep theirs."""


def run(args: Namespace) -> int:
    given = args.path.expanduser().absolute()
    places = (given / "custom_nodes", given / "ComfyUI" / "custom_nodes", given.with_name("custom_nodes"))
    nodes = next((place for place in places[: 2 + (given.name == "custom_nodes")] if place.is_dir()), None)
    if nodes is None:
        raise NotFoundError(f"{args.path}: is no ComfyUI installation: it has no folder custom_nodes.")
    file = nodes / "comfyui-vaezoo" / "__init__.py"
    check_outputs([file], objection=_objection, force=args.force)
    with replacing(file) as temporary:
        temporary.write_text(_NODE)
    python = next((nodes.parent / name for name in _PYTHONS if (nodes.parent / name).is_file()), None)
    print(printable(f"wrote {file}"))
    if python is None:
        print(printable(f"The Python that runs ComfyUI must have vaezoo. This one has it: {sys.executable}"))
    else:
        print(printable(f"The Python that runs ComfyUI must have vaezoo. That seems to be: {python}"))
    print('Restart ComfyUI, and put the node "VAE through vaezoo" after your VAE loader.')
    return 0


def _objection(file: Path) -> str | None:
    return (
        None if file.read_text("utf-8", "replace") == _NODE else "exists already, and is not what this command writes"
    )
