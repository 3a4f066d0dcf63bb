"""The one rule that pools tiles into slides, and fields or slides into patients."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from scipy.special import bdtr, expit, logit, logsumexp

from coldbelief.labels import backgrounds_among
from coldbelief.status import NOTHING_TO_READ

# Benign tissue may have this share of parts that look like tumour, and as many more as chance adds 19 times in 20.
_FALSE_ALARM_RATE, _CONFIDENCE = 0.005, 0.95
# A part raises an alarm from this many standard deviations above the benign validation inputs, in log odds.
_ALARM_DEVIATIONS = 3.5
# No case is cleared if more than this share of its tissue got no diagnosis, since a tumour could lie there.
_MOST_UNREAD = 0.1


def alarm_levels(logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """For each class as the background, find the log odds against it from which a part raises an alarm.

    The level lies above the class's own validation inputs, but never above the median of the others.
    """
    levels = np.zeros(logits.shape[1])
    for background in range(len(levels)):
        is_own = labels == background
        if is_own.any() and not is_own.all():
            log_odds = logsumexp(np.delete(logits, background, axis=1), axis=1) - logits[:, background]
            above_own = log_odds[is_own].mean() + _ALARM_DEVIATIONS * log_odds[is_own].std()
            levels[background] = min(above_own, np.median(log_odds[~is_own]))
    return levels


def allowed_alarms(n_parts: int) -> int:
    """Return how many of a benign case's parts may look like tumour."""
    counts = np.arange(min(n_parts, int(4 * _FALSE_ALARM_RATE * n_parts) + 4))
    return int((bdtr(counts, n_parts, _FALSE_ALARM_RATE) < _CONFIDENCE).sum())


def overall_reason(reasons: np.ndarray, areas: np.ndarray, is_cleared: bool = False) -> str:
    """Decide from its parts whether a case is declined, and return the commonest of their reasons if it is.

    It is declined if most of its tissue is, or if it ``is_cleared`` of disease and over a tenth is.
    """
    has_tissue = reasons != NOTHING_TO_READ
    if not has_tissue.any():
        return NOTHING_TO_READ
    is_unread = has_tissue & (reasons != "")
    if areas[is_unread].sum() > (_MOST_UNREAD if is_cleared else 0.5) * areas[has_tissue].sum():
        return _commonest(reasons[is_unread])
    return ""


@dataclass(frozen=True)
class PoolingRule:
    """Without a ``background``, a case is the mean of its parts. With one, a few suspect parts are enough.

    ``background`` marks the classes that mean that nothing was found, and ``clears`` tells whether a row of
    probabilities is called one of those. The model calls a case positive from a suspicion of ``cut``, and a few parts
    must pass that by the ``margin``, in log odds.
    """

    background: np.ndarray | None = None
    margin: float = 0.0
    cut: float = 0.5
    clears: Callable[[np.ndarray], bool] = lambda probabilities: False

    @classmethod
    def of(
        cls,
        classes: np.ndarray,
        background: Any,
        levels: np.ndarray | None,
        call: Callable[[np.ndarray], np.ndarray],
        threshold: float | None = None,
    ) -> Self:
        """Make a classifier's rule from its `alarm_levels`. Without those, parts raise alarms from its usual cut."""
        if background is None:
            return cls()
        is_background, cut = backgrounds_among(classes.tolist(), background), threshold or 0.5
        margin = 0.0 if levels is None else max(np.asarray(levels)[is_background].min() - logit(cut), 0.0)
        return cls(is_background, margin, cut, lambda row: call(row[None])[0] in classes[is_background])

    def pool(self, values: np.ndarray, reasons: np.ndarray, areas: np.ndarray | None = None) -> tuple[np.ndarray, str]:
        """Return a case's values and its reason, from a row of each for every part, whose tissue has the ``areas``."""
        has_tissue, is_read = reasons != NOTHING_TO_READ, reasons == ""
        if not has_tissue.any():
            return np.full(values.shape[1], np.nan), NOTHING_TO_READ
        pooled = self._pooled(values[is_read if is_read.any() else has_tissue])
        is_cleared = self.clears(pooled)
        reason = overall_reason(reasons, np.ones(len(reasons)) if areas is None else areas, is_cleared)
        if (is_read == has_tissue).all():
            return pooled, reason
        with_unread = self._pooled(values[has_tissue])
        # However little of the tissue is unread, it keeps a case from being cleared if it looks like tumour.
        if is_cleared and not self.clears(with_unread):
            reason = _commonest(reasons[has_tissue & ~is_read])
        return (with_unread if reason else pooled), reason

    def _pooled(self, values: np.ndarray) -> np.ndarray:
        mean = values.mean(axis=0)
        if self.background is None or len(values) == 1:
            return mean
        alarms = expit(-logit(values[:, self.background].sum(axis=1).clip(0, 1)) - self.margin)
        n_allowed = allowed_alarms(len(alarms))
        highest = np.sort(alarms)[::-1][: 2 * n_allowed + 1]
        # The first part beyond the allowance decides. Any allowed alarms still lower the certainty of a clearance.
        focal = max(highest[n_allowed], highest.mean() * min(2 * self.cut, 1))
        diffuse = mean[~self.background].sum()
        findings = np.where(self.background, 0, (alarms[:, None] * values).sum(axis=0) if focal > diffuse else mean)
        findings /= max(findings.sum(), 1e-300)
        suspicion = max(focal, diffuse)
        if suspicion > 0.5:
            # Doubt between two diseases must not leave the background as the likeliest class.
            suspicion = max(suspicion, 1 / (1 + 0.99 * findings.max()))
        clearances = np.where(self.background, mean + 1e-300, 0)
        return suspicion * findings + (1 - suspicion) * clearances / clearances.sum()


def _commonest(reasons: np.ndarray) -> str:
    return Counter(reasons.tolist()).most_common(1)[0][0]
