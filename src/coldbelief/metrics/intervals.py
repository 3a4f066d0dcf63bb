"""95% intervals, from a bootstrap over groups or from repeated trials.

A plain bootstrap knows only the cases that it saw, so it is far too sure of few cases, or of no mistakes. Here the
groups get random weights (Rubin's Bayesian bootstrap), and one unseen group joins them. That group has the worst
possible score for the lower end, and the best for the upper. For a share of independent cases, the result is the
interval of Clopper and Pearson.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import stats

N_RESAMPLES = 1000
FEWEST_GROUPS = 3
_CELLS_AT_ONCE = 2_000_000


class Support(NamedTuple):
    """How much independent evidence a metric rests on.

    A metric may be a mean over strata, such as classes or folds. ``n_groups`` counts the groups of the smallest.
    ``n_effective`` is the number of equal groups that are as uncertain as the metric's own, and ``n_least`` is the
    least such number of one stratum. ``stretch`` restores the spread that resampling loses within small strata.
    """

    n_groups: int
    n_effective: float
    n_least: float
    n_strata: int = 1
    stretch: float = 1.0


NO_SUPPORT = Support(0, 1.0, 1.0)


def support_of(groups: np.ndarray, *strata: np.ndarray) -> Support:
    """Measure the support of a mean over strata, each of which weighs its rows. Groups are numbered from 0."""
    by_group = np.array([np.bincount(groups, weights) for weights in strata])
    by_group = by_group[by_group.sum(axis=1) > 0]
    if not len(by_group):
        return NO_SUPPORT
    shares = by_group / by_group.sum(axis=1, keepdims=True)
    n_effective = _effective_number(shares.mean(axis=0))
    n_least = min(map(_effective_number, shares))
    sizes = np.count_nonzero(by_group, axis=1)
    typical_size = max(1 / np.mean(1 / sizes), 1.5)
    # The unseen group makes up for the loss in one stratum, but not for that in the others.
    lost_variance = (1 - 1 / len(sizes)) * 2 / (typical_size - 1)
    return Support(int(sizes.min()), n_effective, n_least, len(sizes), float(np.sqrt(1 + lost_variance)))


def _effective_number(shares: np.ndarray) -> float:
    """Count groups at the size of those that cause the variance. Kish's number is too hopeful where a few are large."""
    return float(np.sum(shares**2) / np.sum(shares**3))


def weakest(supports: Sequence[Support]) -> Support:
    """Return the support of a metric that needs all of these, as an AUC needs both of its classes."""
    least = min(supports, key=lambda support: support.n_effective)
    return least._replace(n_groups=min(support.n_groups for support in supports))


def resample_groups(groups: pd.Series, seed: int) -> Iterator[np.ndarray]:
    """Yield the weight of each row, of shape (rows, resamples), a few resamples at a time.

    The first array is the data itself, in which every row weighs 1.
    """
    group_of, names = pd.factorize(groups)
    yield np.ones((len(group_of), 1))
    rng = np.random.default_rng(seed)
    step = max(_CELLS_AT_ONCE // len(group_of), 1)
    for start in range(0, N_RESAMPLES, step):
        weights = rng.standard_exponential((min(step, N_RESAMPLES - start), len(names)))
        yield weights.T[group_of]


def estimates(
    draws: Mapping[str, np.ndarray], supports: Mapping[str, Support], limits: tuple[float, float] = (0, 1)
) -> dict[str, Any]:
    """Return each metric's value, its interval within the ``limits``, and the reason for any that is ``withheld``.

    A metric's draws are its value on the data itself, and then on every resample. None stands for a value that the
    data does not determine.
    """
    values = {name: None if np.isnan(each[0]) else float(each[0]) for name, each in draws.items()}
    intervals: dict[str, list[float] | None] = dict.fromkeys(draws)
    withheld = {}
    for name, support in supports.items():
        if values[name] is None:
            continue
        if support.n_groups < FEWEST_GROUPS:
            withheld[name] = f"an interval needs {FEWEST_GROUPS} independent cases, and this has {support.n_groups}"
        else:
            intervals[name] = _ends(draws[name], support, limits)
    return {**values, "intervals": intervals, "withheld": withheld}


def differences(
    draws: Mapping[str, np.ndarray], others: Mapping[str, np.ndarray], supports: Mapping[str, Support], are_same: bool
) -> dict[str, Any]:
    """Return the `estimates` of paired differences. Models that ``are_same`` differ on no unseen group either."""
    gaps = {name: draws[name] - others[name] for name in supports}
    return estimates(gaps, supports, (0, 0) if are_same else (-1, 1))


def _ends(draws: np.ndarray, support: Support, limits: tuple[float, float]) -> list[float]:
    value = draws[0]
    resampled = value + support.stretch * (draws[1:] - value)
    # The unseen group's share has a beta distribution. Its quantiles serve as draws, and add no noise of their own.
    levels = (np.arange(len(resampled)) + 0.5) / len(resampled)
    unseen = 1 - levels ** (1 / support.n_effective)
    unseen_in_stratum = 1 - levels ** (1 / support.n_least)
    reach_of_stratum = (limits[1] - limits[0]) / support.n_strata

    def pull(distance: np.ndarray) -> np.ndarray:
        """The unseen group is like the others, or is of the weakest stratum alone, whichever moves the metric more."""
        return np.maximum(unseen * distance, unseen_in_stratum * np.minimum(distance, reach_of_stratum))

    low = np.nanquantile(resampled - pull(resampled - limits[0]), 0.025)
    high = np.nanquantile(resampled + pull(limits[1] - resampled), 0.975)
    return np.clip([min(low, value), max(high, value)], *limits).tolist()


def interval(values: Any) -> dict[str, float] | None:
    """Return the mean over trials and its interval by Student's t, or None if any trial has no value."""
    values = np.asarray(values, float)
    if np.isnan(values).any():
        return None
    mean, half = float(values.mean()), float(stats.t.ppf(0.975, len(values) - 1) * stats.sem(values))
    return {"mean": mean, "low": mean - half, "high": mean + half}
