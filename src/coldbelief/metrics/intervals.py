"""95% intervals, from a bootstrap over groups or from repeated trials."""

import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
from scipy import stats

N_RESAMPLES = 1000
_CELLS_AT_ONCE = 2_000_000
_FEWEST_GROUPS = 3


def resample_groups(groups: pd.Series, seed: int) -> Iterator[np.ndarray]:
    """Yield how often each row is drawn, of shape (rows, resamples), a few resamples at a time.

    The first array is the data itself, with every row once. If the groups are too few, one of NaN follows it.
    """
    group_of, names = pd.factorize(groups)
    n_rows, n_groups = len(group_of), len(names)
    yield np.ones((n_rows, 1))
    if n_groups < _FEWEST_GROUPS:
        yield np.full((n_rows, 1), np.nan)
        return
    rng = np.random.default_rng(seed)
    step = max(_CELLS_AT_ONCE // n_rows, 1)
    for start in range(0, N_RESAMPLES, step):
        drawn = rng.integers(n_groups, size=(min(step, N_RESAMPLES - start), n_groups))
        counts = np.stack([np.bincount(each, minlength=n_groups) for each in drawn], axis=1)
        yield counts.astype(float)[group_of]


def estimates(draws: dict[str, np.ndarray]) -> dict[str, Any]:
    """Return each value with its percentile interval. None stands for one that the data does not determine."""
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        intervals = {name: np.nanpercentile(values[1:], [2.5, 97.5]) for name, values in draws.items()}
    return {
        **{name: None if np.isnan(values[0]) else float(values[0]) for name, values in draws.items()},
        "intervals": {name: None if np.isnan(ends).any() else ends.tolist() for name, ends in intervals.items()},
    }


def interval(values: Any) -> dict[str, float] | None:
    """Return the mean over trials and its interval by Student's t, or None if any trial has no value."""
    values = np.asarray(values, float)
    if np.isnan(values).any():
        return None
    mean, half = float(values.mean()), float(stats.t.ppf(0.975, len(values) - 1) * stats.sem(values))
    return {"mean": mean, "low": mean - half, "high": mean + half}
