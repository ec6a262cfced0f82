"""The settings of a thread that change what a pass does."""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple, TypeVar

import torch

from .._kernels import select
from .._kernels.tensors import autocast_dtype

T = TypeVar("T")


class Mode(NamedTuple):
    """Taken when a call is made, for work that happens later: the rest of a stream, or a rerun in a backward pass."""

    device: torch.device
    inference: bool
    grad: bool
    autocast: torch.dtype | None
    backend: str | None

    @classmethod
    def current(cls, device: torch.device) -> "Mode":
        inference, grad = torch.is_inference_mode_enabled(), torch.is_grad_enabled()
        return cls(device, inference, grad, autocast_dtype(device), select.current_name())

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.inference_mode(self.inference))
            stack.enter_context(torch.set_grad_enabled(self.grad))
            stack.enter_context(select.named(self.backend))
            if autocast_dtype(self.device) != self.autocast:
                stack.enter_context(torch.autocast(self.device.type, self.autocast, enabled=self.autocast is not None))
            yield

    def kept_for(self, pieces: Iterator[T]) -> Iterator[T]:
        """`pieces`, each computed in this mode, whatever the mode of whoever asks for it."""
        while True:
            with self.entered():
                piece = next(pieces, None)
            if piece is None:
                return
            yield piece
