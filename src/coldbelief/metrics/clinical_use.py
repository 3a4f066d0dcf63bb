"""Whether predicted probabilities can be acted on: their calibration slope, and the net benefit of deciding by them."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
from scipy import stats
from scipy.special import expit, logit

from coldbelief.metrics.intervals import FEWEST_GROUPS

THRESHOLDS = np.arange(1, 50) / 50
_MOST_STEPS, _STEEPEST = 50, 50.0


def calibration_slope(predicted: np.ndarray, happened: np.ndarray, groups: pd.Series) -> dict[str, Any] | None:
    """Regress outcomes on their predicted log odds. A slope below 1 means that the model is too sure.

    The interval rests on a sandwich estimate over groups. There is no slope if either outcome has fewer than three
    groups, or if the predictions part the outcomes perfectly.
    """
    codes = pd.factorize(groups)[0]
    log_odds = logit(predicted.clip(1e-12, 1 - 1e-12))
    if min(len(np.unique(codes[side])) for side in (happened, ~happened)) < FEWEST_GROUPS:
        return None
    if log_odds[happened].min() >= log_odds[~happened].max() or log_odds[happened].max() <= log_odds[~happened].min():
        return None
    design, weights = np.c_[np.ones(len(log_odds)), log_odds], np.zeros(2)
    for _ in range(_MOST_STEPS):
        fitted = expit(design @ weights)
        covariance = np.linalg.pinv(design.T * (fitted * (1 - fitted)) @ design)
        scores = design * (happened - fitted)[:, None]
        weights += covariance @ scores.sum(axis=0)
    if not abs(weights[1]) < _STEEPEST:
        return None
    by_group = pd.DataFrame(scores).groupby(codes).sum().to_numpy()
    # With few mistakes the sandwich is too narrow, so the model's own variance is its floor.
    variance = max((covariance @ by_group.T @ by_group @ covariance)[1, 1], covariance[1, 1])
    half = stats.t.ppf(0.975, max(len(by_group) - 2, 1)) * np.sqrt(variance)
    intercept, slope = weights.tolist()
    return {"slope": slope, "interval": [float(slope - half), float(slope + half)], "intercept": intercept}


def decision_curve(
    predicted: dict[str, np.ndarray], share_with_outcome: Callable[[np.ndarray], float]
) -> dict[str, Any]:
    """Compute Vickers and Elkin's net benefit of acting on each model's probabilities, and of acting on ``all`` cases.

    ``share_with_outcome`` estimates the share of the cases in a mask that have the outcome.
    """

    def net_benefit(probabilities: np.ndarray, threshold: float) -> float:
        chosen = probabilities >= threshold
        share = share_with_outcome(chosen) if chosen.any() else 0.0
        return float(chosen.mean() * (share - (1 - share) * threshold / (1 - threshold)))

    everyone = np.ones(len(next(iter(predicted.values()))))
    curves = {**predicted, "all": everyone}
    benefits = {name: [net_benefit(own, threshold) for threshold in THRESHOLDS] for name, own in curves.items()}
    return {"thresholds": THRESHOLDS.tolist(), "net_benefit": benefits}
