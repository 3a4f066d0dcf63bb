"""How kernels are compiled, cached and spread over threads."""

import hashlib
import os
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from itertools import pairwise
from pathlib import Path
from typing import Any

import numba
import numpy as np
from numpy.typing import DTypeLike

# Below about this many weight visits, waking a thread costs more than it saves.
_WORK_PER_THREAD = 30_000_000
_CACHE_LINE = 64
# Kernels allocate nothing, so they need no reference counts, which would cost time in every helper call.
_OPTIONS: dict[str, Any] = {"error_model": "numpy", "no_cfunc_wrapper": True, "_nrt": False}


@cache
def _shared_code_digest() -> str:
    shared = (Path(__file__).with_name(name).read_bytes() for name in ("simd.py", "draws.py", "lanes.py"))
    return hashlib.sha256(b"".join(shared)).hexdigest()[:8]


def kernel(*variant: object) -> Callable[[Any], Any]:
    """Compile a function on first use and cache it on disk, once for each ``variant`` of its constants.

    A kernel may close over numbers only: any other closure has a new cache key in every process.
    """

    def decorate(function: Any) -> Any:
        # Numba's cache watches only a function's own file, so the code it inlines is part of its name.
        function.__qualname__ = "_".join(map(str, (function.__name__, *variant, _shared_code_digest())))
        compiled = numba.njit(nogil=True, **_OPTIONS)(function)
        with suppress(RuntimeError):  # neither the package's folder nor the user's cache can be written
            compiled.enable_caching()
        return compiled

    return decorate


def helper(function: Any) -> Any:
    """Compile a function that only kernels call."""
    return numba.njit(forceinline=True, no_cpython_wrapper=True, **_OPTIONS)(function)


@cache
def _pool(process_id: int) -> ThreadPoolExecutor:
    """Keyed by process, since threads do not survive a fork."""
    return ThreadPoolExecutor(thread_name_prefix="coldbelief")


def _allowed_threads() -> int:
    """What ``numba.set_num_threads`` says, or else ``NUMBA_NUM_THREADS`` and ``OMP_NUM_THREADS``."""
    try:
        numba.threading_layer()
    except ValueError:
        # Asking Numba now would start its OpenMP layer, which overwrites PyTorch's thread count.
        limit = os.environ.get("OMP_NUM_THREADS", "")
        return min(numba.config.NUMBA_NUM_THREADS, int(limit) if limit.isdecimal() else sys.maxsize)
    return numba.get_num_threads()


def run_blocks(function: Callable[..., None], n_blocks: int, work: float, *arguments: Any) -> None:
    """Call ``function(first, last, *arguments)`` on ranges of blocks, in as many threads as are allowed.

    Each block seeds its own random stream, so the division of blocks never changes the result.
    """
    n_threads = min(n_blocks, int(work // _WORK_PER_THREAD))
    if n_threads > 1:
        n_threads = min(n_threads, _allowed_threads())
    if n_threads <= 1:
        function(0, n_blocks, *arguments)
        return
    own, *others = pairwise(n_blocks * thread // n_threads for thread in range(n_threads + 1))
    jobs = [_pool(os.getpid()).submit(function, *blocks, *arguments) for blocks in others]
    function(*own, *arguments)
    for job in jobs:
        job.result()


def aligned_zeros(size: int, dtype: DTypeLike) -> np.ndarray:
    """A flat array that starts on a cache line, so that no vector load straddles two."""
    n_bytes = size * np.dtype(dtype).itemsize
    buffer = np.zeros(n_bytes + _CACHE_LINE, np.uint8)
    start = -buffer.__array_interface__["data"][0] % _CACHE_LINE
    return buffer[start : start + n_bytes].view(dtype)
