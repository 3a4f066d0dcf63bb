"""Free-response ROC: the share of nodules that are found, against false hits a scan, by LUNA16's rules.

A hit finds a nodule if it lies within the nodule's radius of its centre, and a nodule scores as its best hit.
Further hits on a nodule, and hits on excluded findings, count neither way (Setio et al., 2017).
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from coldbelief.metrics.intervals import estimates, resample_groups, support_of

RATES = (0.125, 0.25, 0.5, 1, 2, 4, 8)
"""The false hits a scan at which LUNA16 averages the sensitivity."""

TRUE, FALSE, IGNORED = "true", "false", "ignored"
_UNKNOWN_DIAMETER_MM = 10


class Matched(NamedTuple):
    """One scan's hits against its annotations.

    ``outcomes`` says whether each hit is true, false or ignored. A nodule that no hit found scores minus infinity.
    """

    outcomes: np.ndarray
    nodule_scores: np.ndarray
    false_scores: np.ndarray


class Curve(NamedTuple):
    """The false hits a scan and the sensitivity at each threshold, from infinity downwards."""

    thresholds: np.ndarray
    false_hits: np.ndarray
    sensitivity: np.ndarray


def match(points: np.ndarray, scores: np.ndarray, nodules: np.ndarray, excluded: np.ndarray) -> Matched:
    """Match hits ``(n, 3)`` with ``nodules`` and ``excluded`` findings, which are rows of x, y, z and diameter."""
    on_nodule = within(points, nodules)
    scores_by_nodule = np.where(on_nodule, scores[:, None], -np.inf)
    outcomes = np.full(len(points), FALSE, object)
    outcomes[on_nodule.any(axis=1) | within(points, excluded).any(axis=1)] = IGNORED
    if on_nodule.any():
        outcomes[scores_by_nodule.argmax(axis=0)[on_nodule.any(axis=0)]] = TRUE
    return Matched(outcomes, scores_by_nodule.max(axis=0, initial=-np.inf), scores[outcomes == FALSE])


def within(points: np.ndarray, findings: np.ndarray, margin: float = 0) -> np.ndarray:
    """Tell whether each point lies within each finding. A negative diameter stands for one that is not known."""
    diameters = np.where(findings[:, 3] < 0, _UNKNOWN_DIAMETER_MM, findings[:, 3])
    return np.linalg.norm(points[:, None] - findings[:, :3], axis=2) < diameters / 2 + margin


class Froc:
    """The matched hits of several scans."""

    def __init__(self, scans: Sequence[Matched]) -> None:
        self._n_nodules = np.array([len(scan.nodule_scores) for scan in scans])
        found = [scan.nodule_scores[np.isfinite(scan.nodule_scores)] for scan in scans]
        parts = [*found, *(scan.false_scores for scan in scans)]
        part_of = np.repeat(np.arange(len(parts)), list(map(len, parts)))
        scores = np.concatenate(parts)
        order = np.argsort(-scores, kind="stable")
        self._scan_of = part_of[order] % len(scans)
        self._is_true = part_of[order] < len(scans)
        # Equal scores pass a threshold together, so they make one point of the curve.
        self._ends = np.flatnonzero(np.diff(scores[order], append=-np.inf))
        self._thresholds = np.r_[np.inf, scores[order][self._ends]]

    def curve(self, weights: np.ndarray | None = None) -> Curve:
        """Trace the curve, in which each scan counts once or by its weight. Without nodules, sensitivity is NaN."""
        weights = np.ones(len(self._n_nodules)) if weights is None else weights
        of_hits = weights[self._scan_of]
        n_true = np.r_[0, np.cumsum(of_hits * self._is_true)[self._ends]]
        n_false = np.r_[0, np.cumsum(of_hits * ~self._is_true)[self._ends]]
        return Curve(self._thresholds, n_false / weights.sum(), n_true / (weights @ self._n_nodules or np.nan))

    def sensitivities(self, weights: np.ndarray | None = None) -> np.ndarray:
        """Interpolate the curve at the `RATES`. Beyond its last false hit, it stays level."""
        curve = self.curve(weights)
        return np.interp(RATES, curve.false_hits, curve.sensitivity)

    def summary(self, groups: pd.Series, seed: int) -> dict[str, Any]:
        """Return the sensitivity at each rate and their mean, with intervals over the scans' ``groups``."""
        draws = np.array([self.sensitivities(each) for weights in resample_groups(groups, seed) for each in weights.T])
        named = {"mean_sensitivity": draws.mean(axis=1)}
        named |= {f"sensitivity_at_{rate:g}": column for rate, column in zip(RATES, draws.T, strict=True)}
        support = support_of(pd.factorize(groups)[0], self._n_nodules)
        return estimates(named, dict.fromkeys(named, support))

    def threshold_for(self, rate: float) -> float | None:
        """Choose a threshold with at most ``rate`` false hits a scan, or return None if no nodule is found then.

        Of those that find the most nodules, it is the one half way from the last nodule to the next false hit.
        """
        curve = self.curve()
        best = np.nan_to_num(curve.sensitivity[curve.false_hits <= rate]).argmax()
        if best == 0:
            return None
        return float(curve.thresholds[best : best + 2].mean())
