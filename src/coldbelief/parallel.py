"""Independent jobs, on this machine's processes or a Dask cluster's, through joblib."""

import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import BrokenExecutor
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import joblib

from coldbelief.errors import ColdbeliefError, InputError
from coldbelief.extras import require
from coldbelief.progress import listening, log, track

Item = TypeVar("Item")
Result = TypeVar("Result")

_CONNECTING_SECONDS = 10
# A batch queue can take long to start the first worker.
_WAITING_SECONDS = 24 * 3600


class _Pool(NamedTuple):
    n_jobs: int
    client: Any


_pool: ContextVar[_Pool | None] = ContextVar("pool", default=None)


@contextmanager
def workers(n_jobs: int = 1, cluster: str | None = None) -> Iterator[None]:
    """Inside, `spread` uses ``n_jobs`` processes (-1: one a core), or the workers of the scheduler at ``cluster``."""
    if cluster and n_jobs != 1:
        raise InputError("Choose --jobs or --cluster, not both: a cluster runs as many jobs as it has threads.")
    with ExitStack() as stack:
        client = stack.enter_context(_connect(cluster)) if cluster else None
        stack.callback(_pool.reset, _pool.set(_Pool(n_jobs, client) if client or n_jobs != 1 else None))
        yield


def spread(task: str, function: Callable[[Item], Result], items: Sequence[Item]) -> Iterator[Result]:
    """Like `map`, with progress. Other processes get a pickle of the function and the item, and spread no further."""
    pool = _pool.get()
    if pool is None or (len(items) < 2 and pool.client is None):
        return track(task, map(function, items), len(items))
    settings = {"backend": "loky", "n_jobs": pool.n_jobs}
    if pool.client:
        settings = {"backend": "dask", "n_jobs": -1, "client": pool.client}
    with joblib.parallel_config(**settings):
        run = joblib.Parallel(return_as="generator", batch_size=1, pre_dispatch="all" if pool.client else "2*n_jobs")
    parent = None if pool.client else os.getpid()
    # Bound, not passed: Dask would keep a large argument on one worker only, and lose it with that worker.
    calls = (joblib.delayed(partial(_work, function, item, parent, _choices(), Path.cwd()))() for item in items)
    return _naming_losses(track(task, run(calls), len(items)))


def _naming_losses(results: Iterator[Result]) -> Iterator[Result]:
    try:
        yield from results
    except Exception as error:
        if not isinstance(error, BrokenExecutor) and type(error).__name__ != "KilledWorker":
            raise
        raise ColdbeliefError(
            "A worker was killed, perhaps for lack of memory. With fewer jobs, the same command goes on."
        ) from error


def _connect(address: str) -> Any:
    distributed = require("distributed", "cluster")
    try:
        client = distributed.Client(address, timeout=_CONNECTING_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise InputError(f"No Dask scheduler answers at {address}: {error}") from error
    if not client.nthreads():
        log.info("Waiting for a worker to join %s.", address)
        client.wait_for_workers(1, _WAITING_SECONDS)
    return client


def _choices() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if name.startswith("COLDBELIEF_")}


def _work(
    function: Callable[[Item], Result], item: Item, parent: int | None, choices: dict[str, str], folder: Path
) -> Result:
    """A worker takes on the command's working folder, cache and device. On a cluster, it has no ``parent``."""
    os.chdir(folder)
    for name in _choices().keys() - choices.keys():
        os.environ.pop(name, None)
    os.environ.update(choices)
    if parent is None:
        _use_one_thread()
    elif os.name == "posix" and parent != os.getpid():
        _end_with(parent)
    token = _pool.set(None)
    try:
        with listening(lambda task, done, total: None):
            return function(item)
    finally:
        _pool.reset(token)


@cache
def _end_with(parent: int) -> None:
    """A killed command's workers would go on spending chip time, and write into a folder that is no longer locked."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.1)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def _use_one_thread() -> None:
    """Dask gives each job one thread of a worker. On one machine, joblib divides the cores by itself."""
    import threadpoolctl
    import torch

    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)
    threadpoolctl.threadpool_limits(1)
