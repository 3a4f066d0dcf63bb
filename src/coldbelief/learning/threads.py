"""Parallel work whose result does not depend on the number of threads.

PyTorch divides a sum among however many threads it has, which changes its rounding, and training magnifies
that into a different model. So each operation runs on one thread, and whole pieces of work run side by side.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeVar

import torch

Item = TypeVar("Item")
Result = TypeVar("Result")

_workers: ContextVar[tuple[ThreadPoolExecutor, int] | None] = ContextVar("workers", default=None)


@contextmanager
def reproducible_threads() -> Iterator[None]:
    """Inside, PyTorch's threads serve `parallel_map` instead of single operations."""
    n_threads = torch.get_num_threads()
    if n_threads == 1:
        yield
        return
    torch.set_num_threads(1)
    try:
        with ThreadPoolExecutor(n_threads, initializer=torch.set_num_threads, initargs=(1,)) as pool:
            token = _workers.set((pool, n_threads))
            try:
                yield
            finally:
                _workers.reset(token)
    finally:
        torch.set_num_threads(n_threads)


def parallel_map(function: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
    """Like `map`, in order, and only a few items ahead of the consumer."""
    workers = _workers.get()
    if workers is None:
        yield from map(function, items)
        return
    pool, n_threads = workers
    running: deque[Future[Result]] = deque()
    for item in items:
        running.append(pool.submit(function, item))
        if len(running) > 4 * n_threads:
            yield running.popleft().result()
    while running:
        yield running.popleft().result()


def start(function: Callable[[], Result]) -> Callable[[], Result]:
    """Begin work on a spare thread, if there is one. Calling what is returned gives the result."""
    workers = _workers.get()
    return function if workers is None else workers[0].submit(function).result
