"""Dealing whole groups into parts that each get their share of every stratum."""

from collections.abc import Sequence

import numpy as np
import pandas as pd


def clusters_of(rows: pd.DataFrame) -> pd.Series:
    """Name the independent unit of each row: its group, together with any groups that copies have joined to it."""
    return rows["cluster" if "cluster" in rows else "group"]


def deal(groups: np.ndarray, strata: np.ndarray, shares: Sequence[float], seed: int) -> np.ndarray:
    """The part of each row, as an index into ``shares``.

    Groups are taken in random order, those with the largest part of a stratum first. Each goes to the part that
    is emptiest, for its share, in the group's own strata, so a stratum's first groups reach every part.
    """
    group_of, stratum_of = (np.unique(values, return_inverse=True)[1] for values in (groups, strata))
    counts = np.zeros((group_of.max() + 1, stratum_of.max() + 1))
    np.add.at(counts, (group_of, stratum_of), 1)
    counts /= counts.sum(axis=0)
    order = np.random.default_rng(seed).permutation(len(counts))
    # Only groups that are large enough to upset the balance go first; sorting all would undo the shuffle.
    order = order[np.argsort(counts.max(axis=1)[order] < 1 / 8, kind="stable")]

    parts = np.flatnonzero(shares)
    wanted = np.asarray(shares, float)[parts]
    filled = np.zeros((len(parts), counts.shape[1]))
    totals = np.zeros(len(parts))
    part_of = np.empty(len(counts), int)
    for group in order:
        own = counts[group]
        # Ties go to the part that is emptiest overall, and then to the largest.
        part = np.argmin((filled @ own / (own @ own) + 1e-3 * totals + 1e-9) / wanted)
        filled[part] += own
        totals[part] += own.sum()
        part_of[group] = parts[part]
    return part_of[group_of]
