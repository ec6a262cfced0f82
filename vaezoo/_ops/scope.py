"""What the loop over chunks tells the operations inside a chunk, for the calling thread."""

import contextlib
import contextvars
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

import torch

from .witness import Witness


class Scope(NamedTuple):
    checkpoints: bool = False
    """Every block is checkpointed, whatever its own switch says."""
    prepared: dict[Hashable, Any] | None = None
    """Where convolutions keep their laid-out weights for the later chunks of a call."""
    witness: Witness | None = None
    """Watches other people's code, if the backward pass will run that code again."""
    is_rerun: bool = False
    """True while the backward pass runs a part of the forward pass again."""


_DEFAULT = Scope()
_scope = contextvars.ContextVar("vaezoo.scope", default=_DEFAULT)


def current() -> Scope:
    return _DEFAULT if torch.compiler.is_compiling() else _scope.get()


@contextlib.contextmanager
def entered(scope: Scope) -> Iterator[None]:
    token = _scope.set(scope)
    try:
        yield
    finally:
        _scope.reset(token)
