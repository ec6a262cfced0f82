"""What the loop over chunks tells the operations inside a chunk, for the calling thread."""

import contextlib
import contextvars
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Scope(NamedTuple):
    checkpoints: bool = False
    """Every block is checkpointed, whatever its own switch says."""
    prepared: dict[Hashable, Any] | None = None
    """Where convolutions keep their laid-out weights for the later chunks of a call."""
    trainables: dict[int, Tensor] | None = None
    """In a pass that autograd does not record: the trainable tensors that called modules turn out to use."""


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
