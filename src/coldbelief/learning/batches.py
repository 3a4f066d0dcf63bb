"""Randomness that is a function of the seed and the update, so that resuming needs no generator state."""

from collections.abc import Iterator
from zlib import crc32

import numpy as np


def stream(seed: int, purpose: str, *counters: int) -> np.random.Generator:
    """An independent generator for each purpose and counter."""
    return np.random.default_rng([crc32(purpose.encode()), *counters, seed])


def derive_seed(seed: int, purpose: str) -> int:
    return int(stream(seed, purpose).integers(2**31))


def evenly_spaced(n_rows: int, most: int) -> np.ndarray:
    """A sample that needs no seed: up to ``most`` rows, from the first to the last."""
    return np.unique(np.linspace(0, n_rows - 1, most).astype(int))


def updates_per_epoch(n_rows: int, batch_size: int) -> int:
    return -(-n_rows // batch_size)


def batches(n_rows: int, batch_size: int, seed: int, updates: range) -> Iterator[tuple[int, np.ndarray]]:
    """Each update with its rows. An epoch is a new shuffle, cut into batches of nearly equal size."""
    per_epoch, order = updates_per_epoch(n_rows, batch_size), None
    for update in updates:
        epoch, place = divmod(update, per_epoch)
        if order is None or place == 0:
            order = stream(seed, "shuffle", epoch).permutation(n_rows)
        yield update, order[place * n_rows // per_epoch : (place + 1) * n_rows // per_epoch]
