"""What the loader and the saver need to know about a family."""

import functools
import importlib
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from .._arch import Arch
from .._errors import UsageError
from . import FOLDERS
from .in_comfyui import InComfyUI
from .names import Layout
from .shapes import Config, Shapes

Names = Collection[str]


@dataclass(frozen=True)
class Family:
    name: str
    """As `CheckpointInfo.family` gives it."""
    archs: tuple[type[Arch], ...]
    claims: Callable[[Mapping[str, Tensor]], bool]
    """True for its own tensors, in any of its layouts and with either half absent, and for no other family's."""
    layouts: Mapping[str, Callable[[Names, Arch | None], Layout]]
    """Beside "diffusers", which has our own names. Each is generated from the names in either layout."""
    layout_of: Callable[[Names], str]
    infer: Callable[[Shapes, Config], Config]
    """All the config that shapes show. It is given what is known otherwise."""
    comfyui: Callable[[Arch], str | None] | None
    """The layout that ComfyUI reads. None if it lacks the family, or that member of it."""
    comfyui_extras: Callable[[Mapping[str, Tensor], Any, Names], dict[str, Tensor]] = lambda *_: {}
    """The tensors that ComfyUI needs beside the weights, given the arch and the models that they could be.

    It raises if ComfyUI would take the weights for another model's.
    """
    in_comfyui: Callable[[Any], InComfyUI] = InComfyUI
    """Is given ComfyUI's model, for the node."""
    comfyui_settings: tuple[str, ...] = ()
    """The names of those tensors, if a file's own values of them are to be saved again. They are among `unread` too."""
    reading: Callable[[Names], Layout] | None = None
    """Every renaming that a file may need, if that is more than the first of `layouts`."""
    outside_halves: tuple[str, ...] = ("quant_conv", "post_quant_conv")
    """The first parts of its names, beside `encoder` and `decoder`, in any layout."""
    unread: tuple[str, ...] = ()
    """Tensors that published files have, and that nothing reads."""
    padding: Callable[[Mapping[str, Tensor], Any], dict[str, Tensor]] = lambda weights, arch: {}
    """Those of them that the authors' code requires, as they are written in its layouts."""
    statistics_as_tensors: tuple[str, ...] = ()
    """Config keys that some files hold as tensors. They are among `unread` too."""
    passed_on: tuple[str, ...] = ()
    """Trained tensors for which a model may have no place. It then keeps them aside, for saving in `layouts`."""
    absorbed: Callable[[Names], Mapping[str, Collection[str]]] = lambda names: {}
    """The tensors that older files have and the model lacks. Each gives the ones whose rows it multiplies."""
    zeros_if_absent: tuple[str, ...] = ()
    locate: Callable[[Names], dict[str, str] | None] = lambda names: None
    """For files whose names do not begin with a half: their names within the model, or None for any other file."""
    foreign_configs: Mapping[str, Callable[[Config], Config]] = field(default_factory=dict)
    """By its `_class_name`, what turns a config of the authors', or of a renamed class, into ours."""
    config_in_metadata: Callable[[Mapping[str, str], Names], Config | None] = lambda metadata, names: None
    """Reads the authors' own description from a file's metadata. It is also given all the names in the file."""
    metadata: Callable[[Arch, str], dict[str, str]] = lambda arch, layout: {}
    """Writes that description, for a layout."""
    refuse_guessing: Callable[[Any, Config], None] = lambda arch, known: None
    """Is given a decoder's arch as read from shapes, and the settings that are known. It raises if others are open."""


@functools.cache
def families() -> dict[str, Family]:
    found = (importlib.import_module(f"{__package__}.{folder}.checkpoint").FAMILY for folder in FOLDERS)
    return {family.name: family for family in found}


def arch_of(config: Mapping[str, Any]) -> Arch:
    """The architecture that a config describes."""
    config = in_our_terms(config)
    for kind in (kind for family in families().values() for kind in family.archs):
        if kind.config_class == config.get("_class_name"):
            return kind.from_config(config)
    raise UsageError(f"The config is of {config.get('_class_name')!r:.80}, which is no supported autoencoder.")


def is_config_class(name: object) -> bool:
    return any(kind.config_class == name for family in families().values() for kind in family.archs)


def in_our_terms(config: Mapping[str, Any]) -> Config:
    """A diffusers config as it is, and one of the authors' translated."""
    for family in families().values():
        if (translate := family.foreign_configs.get(str(config.get("_class_name")))) is not None:
            return translate(dict(config))
    return dict(config)
