"""`progress`."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator

import torch

from ._errors import UsageError

TOTAL = 10_000
Report = Callable[[float], None]
"""Takes the share of the work that is done."""
_report = contextvars.ContextVar[Report | None]("vaezoo.progress", default=None)


def progress(callback: Callable[[int, int], object]) -> contextlib.AbstractContextManager[None]:
    """Report on this thread's encoding and decoding calls: `with vaezoo.progress(callback): pipe(...)`.

    Args:
        callback: Is given `(done, total)` after each chunk of frames and each band of rows. `done` rises to `total` in
            each call. On a GPU it counts the work that was queued. Whatever the callback raises cancels the call.
    """
    if not callable(callback):
        raise UsageError(f"progress takes a function of (done, total), not {callback!r:.60}.")
    last = None

    def report(share: float) -> None:
        nonlocal last
        if not share:  # A call begins.
            last = 0
        elif (done := int(share * TOTAL + 1e-6)) != last:
            last = done
            callback(done, TOTAL)

    return reporting_to(report)


@contextlib.contextmanager
def reporting_to(report: Report | None) -> Iterator[None]:
    token = _report.set(report)
    try:
        yield
    finally:
        _report.reset(token)


def part(index: int, count: int) -> Report | None:
    """What one of `count` equal parts of the running work reports to. None if nobody listens."""
    if torch.compiler.is_compiling() or (report := _report.get()) is None:
        return None
    return lambda share: report((index + share) / count)


def in_part(index: int, count: int) -> contextlib.AbstractContextManager[None]:
    """For a call that is made of `count` passes: the passes inside report as that part of it."""
    return contextlib.nullcontext() if (report := part(index, count)) is None else reporting_to(report)
