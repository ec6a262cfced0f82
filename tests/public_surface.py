"""The public surface as lines of text, and whether one line keeps the promise of another.

`python -m tests.public_surface` appends what is new to the pinned file.
"""

import argparse
import ast
import dataclasses
import inspect

import vaezoo
import vaezoo.comfyui
import vaezoo.diffusers
from tests.conftest import ROOT
from vaezoo._cli.arguments import parser as vaezoo_parser
from weights_convert._cli import parser as convert_parser

PINNED = ROOT / "tests" / "fixtures" / "public_api.txt"
CONSTRUCTED_BY_USERS = ("vaezoo.LatentDataset", "vaezoo.training.Loss")


def signature(name, fn):
    bare = [p.replace(annotation=p.empty) for p in inspect.signature(fn).parameters.values()]
    return f"{name}{inspect.Signature(bare)}"


def members(name, value):
    if not inspect.isclass(value):
        return [signature(name, value)]
    builtins = [base.__name__ for base in value.__mro__ if base.__module__ == "builtins"]
    lines = [f"{name}: {', '.join(builtins)}"]
    lines += [f"{name}.{field.name}" for field in dataclasses.fields(value)] if dataclasses.is_dataclass(value) else []
    for key, member in vars(value).items():
        if not key.startswith("_") or (key == "__init__" and name in CONSTRUCTED_BY_USERS):
            lines.append(signature(f"{name}.{key}", member) if inspect.isfunction(member) else f"{name}.{key}")
    return lines


def flags(parser):
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            yield from (line for sub in action.choices.values() for line in flags(sub))
        else:
            yield " ".join([parser.prog, *(action.option_strings or [action.metavar]), *(action.choices or [])])


def surface():
    lines = []
    for module in (vaezoo, vaezoo.data, vaezoo.training):
        lines += [
            line for name in module.__all__ for line in members(f"{module.__name__}.{name}", getattr(module, name))
        ]
    lines += [f"vaezoo.diffusers.{name}" for name in vaezoo.diffusers.__all__]
    lines += [signature(f"vaezoo.diffusers.{name}", getattr(vaezoo.diffusers, name)) for name in ("load", "swap")]
    lines += [signature("vaezoo.diffusers.AutoencoderKL.set_max_memory", vaezoo.diffusers.AutoencoderKL.set_max_memory)]
    lines += [signature("vaezoo.comfyui.swap", vaezoo.comfyui.swap)]
    lines += [*flags(vaezoo_parser()), *flags(convert_parser()), *(f"model {name}" for name in vaezoo.list_models())]
    return list(dict.fromkeys(lines))


def parameters(line):
    """Those that can be given by position, in order, and the others. Each is its name and its default's text."""
    found = ast.parse(f"def f{line[line.index('(') :]}: ...").body[0].args
    defaults = [None] * (len(found.args) - len(found.defaults)) + found.defaults
    positional, keywords = (
        [(name.arg, default and ast.unparse(default)) for name, default in zip(*pairs)]
        for pairs in ((found.args, defaults), (found.kwonlyargs, found.kw_defaults))
    )
    return positional, {*keywords, *((star, "any") for star, has in (("*", found.vararg), ("**", found.kwarg)) if has)}


def keeps(current, pinned):
    """True if `current` is `pinned`, or adds only optional parameters, spellings or choices to it."""
    if "(" in pinned and current.startswith(pinned[: pinned.index("(") + 1]):
        (old, old_keywords), (new, new_keywords) = parameters(pinned), parameters(current)
        added = {*new[len(old) :], *new_keywords} - old_keywords
        return new[: len(old)] == old and old_keywords <= new_keywords and all(default for _, default in added)
    if " -" in pinned:
        return current.partition(" -")[0] == pinned.partition(" -")[0] and set(pinned.split()) <= set(current.split())
    return current == pinned


if __name__ == "__main__":
    # A line that is no longer kept stays, so that the test fails until someone removes it on purpose.
    current = surface()
    broken = [line for line in PINNED.read_text().splitlines() if not any(keeps(now, line) for now in current)]
    PINNED.write_text("".join(f"{line}\n" for line in dict.fromkeys([*current, *broken])))
