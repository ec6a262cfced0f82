"""Threads that read files while the model runs."""

import collections
import contextlib
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

import torch

T = TypeVar("T")
R = TypeVar("R")


@contextlib.contextmanager
def pool(size: int) -> Iterator[ThreadPoolExecutor]:
    """Each worker runs torch on one thread. Teams of their own, even idle, would slow the model's by a fifth."""
    threads = torch.get_num_threads()
    try:
        with ThreadPoolExecutor(size, initializer=_use_one_thread) as executor:
            yield executor
    finally:
        torch.set_num_threads(threads)  # The last setting is also the default for later threads.


def _use_one_thread() -> None:
    torch.get_num_threads()  # A thread takes the default on first use, which must not come after its own setting.
    torch.set_num_threads(1)


def ahead(
    executor: ThreadPoolExecutor, fn: Callable[[T], R], items: Iterable[T], depth: int
) -> Iterator[tuple[T, Future[R]]]:
    """Each item with its running `fn(item)`, in order, and no more than `depth` of them ahead."""
    queue: collections.deque[tuple[T, Future[R]]] = collections.deque()
    for item in items:
        queue.append((item, executor.submit(fn, item)))
        if len(queue) > depth:
            yield queue.popleft()
    while queue:
        yield queue.popleft()


def one_ahead(items: Iterator[T]) -> Iterator[T]:
    """`items`, of which a worker makes the next while the caller uses this one."""
    with pool(1) as worker:
        coming = worker.submit(next, items, None)
        while (item := coming.result()) is not None:
            coming = worker.submit(next, items, None)
            yield item
