"""Which backend runs: the one that the user named, or else the best for the device."""

import contextlib
import contextvars
import functools
import importlib
import os
import warnings
from collections.abc import Hashable, Iterator
from types import ModuleType
from typing import NamedTuple

import torch

from .._errors import UsageError, missing_extra
from . import devices
from .cpu import CPU, CPU_FOR_COMPILERS, processor
from .cpu.native import library
from .enclosing_checkpoint import as_in_forward_pass
from .interface import Backend, KernelError
from .tensors import autocast_dtype
from .torch import FOR_COMPILERS, TORCH
from .torch_private import is_exporting, is_transformed

NAMES = ("torch", "cpu", "triton")
_named = contextvars.ContextVar[str | None]("vaezoo.backend", default=None)


class Selection(NamedTuple):
    backend: Backend
    caveat: str = ""
    """Why this is not the backend that was named, or the usual one for the device."""


_pinned = contextvars.ContextVar[tuple[torch.device, Selection] | None]("vaezoo.selection", default=None)


def backend(name: str) -> contextlib.AbstractContextManager[None]:
    """Use the kernels of one backend in this thread: `with vaezoo.backend("torch"): ...`.

    By default, CUDA and ROCm devices get "triton" if Triton is installed, the CPU gets "cpu", and every other device
    gets "torch". The environment variable `VAEZOO_BACKEND` changes that default. On the meta device all three work.

    Args:
        name: "torch" for the plain formulas, "cpu" or "triton".
    """
    return named(_checked(name, "The backend"))


@contextlib.contextmanager
def named(name: str | None) -> Iterator[None]:
    """As `backend`, and None is the default."""
    token = _named.set(name)
    try:
        yield
    finally:
        _named.reset(token)


@contextlib.contextmanager
def pinned(device: torch.device, selection: Selection) -> Iterator[None]:
    """Make `select` repeat an earlier answer, for work that belongs to an earlier call."""
    token = _pinned.set((device, selection))
    try:
        yield
    finally:
        _pinned.reset(token)


def current_name() -> str | None:
    """The backend that the user has named for this thread, if any."""
    return _named.get() or _checked(os.environ.get("VAEZOO_BACKEND") or None, "VAEZOO_BACKEND", optional=True)


def _checked(name: str | None, what: str, optional: bool = False) -> str | None:
    if name not in NAMES and not (optional and name is None):
        raise UsageError(f"{what} must be one of {', '.join(NAMES)}, not {name!r}.")
    return name


def select(device: torch.device, dtype: torch.dtype) -> Selection:
    if is_exporting() or (not torch.compiler.is_compiling() and torch.jit.is_tracing()):
        return Selection(TORCH)
    if torch.compiler.is_compiling():
        if device.type == "cpu":
            return Selection(CPU_FOR_COMPILERS)
        return Selection(TORCH if devices.why_not_channels_last(device) else FOR_COMPILERS)
    if is_transformed():
        return Selection(TORCH, "a transform of torch.func or forward-mode autograd is active")
    return as_in_forward_pass("backend", lambda: _for_eager_calls(device, dtype))


def _for_eager_calls(device: torch.device, dtype: torch.dtype) -> Selection:
    if (earlier := _pinned.get()) is not None and earlier[0] == device:
        return earlier[1]
    name = current_name()
    if name == "triton" or (name is None and device.type == "cuda"):
        return _triton_or_torch(device, dtype, was_named=name is not None)
    if name == "cpu" and device.type not in ("cpu", "meta"):
        raise UsageError(f"The backend 'cpu' cannot run on the device {device}.")
    return Selection(CPU if name == "cpu" or (name is None and device.type == "cpu") else TORCH)


def environment(device: torch.device) -> Hashable:
    """Changes with anything outside a model that changes which kernels run on `device`, or how much they allocate."""
    return (
        processor.this_processor(),
        torch.get_num_threads(),
        autocast_dtype(device),
        devices.distrusts_conv3d(device, torch.bfloat16),
        devices.unfolds_convolutions(device),
    )


def available(device: torch.device) -> list[str]:
    """The backends that can be named on `device`."""
    triton = _triton_package()
    has_triton = isinstance(triton, ModuleType) and triton.runs_on(device)
    return ["torch", *["cpu"] * (device.type == "cpu"), *["triton"] * has_triton]


def why_without_c() -> str | None:
    """Why the `cpu` backend runs without its kernels in C, as a clause. None if it has them."""
    cause = library.why_unavailable()
    return cause and f"the CPU's faster kernels in C are not used, because {cause}"


def after_failure(error: KernelError, device: torch.device, dtype: torch.dtype) -> Selection:
    """What replaces Triton on `device` from now on, since one of its kernels has raised `error`."""
    triton = _triton_package()
    assert isinstance(triton, ModuleType)
    triton.note_failure(error.args[0], device, error)
    return Selection(TORCH, triton.failure_on(device, dtype))


def _triton_or_torch(device: torch.device, dtype: torch.dtype, was_named: bool) -> Selection:
    triton = _triton_package()
    if triton is None:
        if was_named:
            raise missing_extra("triton", "triton")
        return Selection(TORCH, "Triton is not installed")
    if isinstance(triton, str):
        return Selection(TORCH, triton)
    if not triton.runs_on(device):
        raise UsageError(
            f"The backend 'triton' cannot run on the device {device}. It needs a CUDA or ROCm device, or "
            "TRITON_INTERPRET=1 set before Triton is imported."
        )
    if dtype == torch.float64:
        return Selection(TORCH, "the Triton kernels do not compute in float64")
    if not was_named and (reason := devices.why_not_channels_last(device)):
        return Selection(TORCH, reason)
    failure = triton.failure_on(device, dtype)
    return Selection(TORCH, failure) if failure else Selection(triton.TRITON)


@functools.cache
def _triton_package() -> ModuleType | str | None:
    """Our Triton kernels, or why they do not load. None if Triton is not installed."""
    try:
        importlib.import_module("triton.language")
        return importlib.import_module(".triton", __package__)
    except Exception as error:  # An old or broken Triton fails in ways of its own.
        if isinstance(error, ModuleNotFoundError) and error.name in ("triton", "triton.language"):
            return None
        failure = f"the installed Triton does not load our kernels ({type(error).__name__}: {error})"
        warnings.warn(f"vaezoo uses the slower torch backend, because {failure}.", RuntimeWarning, stacklevel=2)
        return failure
