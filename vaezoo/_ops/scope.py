"""What the loop over chunks tells the operations inside a chunk, for the calling thread."""

import contextlib
import contextvars
from collections.abc import Hashable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from .witness import Witness

if TYPE_CHECKING:
    from .maps import FeatureMap


class Narrowing(Protocol):
    """Cuts maps down to what a region of the output needs. See `narrowing.py`."""

    def of_input(self, module: nn.Module, x: "FeatureMap") -> "FeatureMap": ...

    def of_constant(self, values: Tensor, beside: "FeatureMap") -> Tensor:
        """The part of the whole map `values` that lies where `beside` does."""


class Scope(NamedTuple):
    checkpoints: bool = False
    """Every block is checkpointed, whatever its own switch says."""
    prepared: dict[Hashable, Any] | None = None
    """Where convolutions keep their laid-out weights for the later chunks of a call."""
    witness: Witness | None = None
    """Watches other people's code, if the backward pass will run that code again."""
    is_rerun: bool = False
    """True while the backward pass runs a part of the forward pass again."""
    narrowing: Narrowing | None = None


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
