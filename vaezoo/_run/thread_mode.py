"""Keeps the thread's settings of a call for its later work: the rest of a stream, or a backward pass."""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from .._kernels import select
from .._kernels.tensors import autocast_dtype


class ThreadMode(NamedTuple):
    device: torch.device
    inference: bool
    grad: bool
    autocast: torch.dtype | None
    backend: str | None

    @classmethod
    def current(cls, device: torch.device) -> "ThreadMode":
        return cls(
            device=device,
            inference=torch.is_inference_mode_enabled(),
            grad=torch.is_grad_enabled(),
            autocast=autocast_dtype(device),
            backend=select.current_name(),
        )

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        with (
            torch.inference_mode(self.inference),
            torch.set_grad_enabled(self.grad),
            select.named(self.backend),
            self.autocasting(),
        ):
            yield

    def autocasting(self) -> contextlib.AbstractContextManager[object]:
        """Enters only this mode's autocast setting."""
        if autocast_dtype(self.device) == self.autocast:
            return contextlib.nullcontext()
        return torch.autocast(self.device.type, self.autocast, enabled=self.autocast is not None)

    def kept_for(self, pieces: Iterator[Tensor]) -> Iterator[Tensor]:
        """`pieces`, each computed in this mode, whatever the mode of whoever asks for it."""
        while True:
            with self.entered():
                piece = next(pieces, None)
            if piece is None:
                return
            yield piece
            del piece
