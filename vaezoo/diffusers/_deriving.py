"""How our classes derive from diffusers' own, which are black boxes here: their networks are never built."""

import inspect
from typing import Any

import diffusers
from diffusers.configuration_utils import register_to_config

from .._arch import Arch
from .._errors import UsageError

RENAMED = {"AutoencoderKLPH3Image": "AutoencoderKLPImageOSS"}
"""diffusers 0.44 has both names."""


class EqualToTheirs(type):
    """`from_pipe` keeps a component only if its type equals the pipeline's annotation.

    Being a subclass is not enough.
    """

    def __eq__(cls, other: object) -> bool:
        from_diffusers = isinstance(other, type) and other.__module__.startswith("diffusers.")
        return cls is other or (from_diffusers and other.__name__ == cls.__name__ and issubclass(cls, other))  # type: ignore[attr-defined,arg-type]

    __hash__ = type.__hash__


def current_name(name: str) -> str:
    """What this version of diffusers calls the class that configs call `name`."""
    return RENAMED[name] if name in RENAMED and hasattr(diffusers, RENAMED[name]) else name


def their_class(name: str) -> Any:
    """diffusers' class of that name, or else the one that it was renamed to. None if this version has neither."""
    return getattr(diffusers, name, None) or getattr(diffusers, current_name(name), None)


def theirs(name: str) -> Any:
    """The base of our class. If diffusers lacks one, it is an empty class, and ours is then not offered."""
    return their_class(name) or type("Absent", (), {})


def constructor(kind: type[Arch]) -> Any:
    """An `__init__` with the arguments of diffusers' class, and after them any keys of ours that this version lacks."""
    stock, argument = theirs(current_name(kind.config_class)).__init__, inspect.Parameter.POSITIONAL_OR_KEYWORD
    known = inspect.signature(stock).parameters.values()
    defaults = {p.name: p.default for p in known if p.kind is argument and p.name != "self"}
    defaults |= {key: value for key, value in kind().to_config().items() if key not in (*defaults, "_class_name")}
    parameters = [inspect.Parameter(key, argument, default=value) for key, value in defaults.items()]
    signature = inspect.Signature([inspect.Parameter("self", argument), *parameters])

    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        given = signature.bind(self, *args, **kwargs).arguments
        for key in given.keys() - {"self", *kind.keys()}:
            if given[key] != defaults[key]:
                raise UsageError(f"vaezoo's {kind.config_class} does not support {key}={given[key]!r:.60}.")
        self._build(kind.from_config(given))

    __init__.__signature__ = signature  # type: ignore[attr-defined]
    return register_to_config(__init__)
