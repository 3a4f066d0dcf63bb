"""Where to draw the line between two classes."""

import numpy as np
from scipy.special import expit

# In log odds. Counting each row as a soft step keeps a few rows from deciding the choice.
_SMOOTHING = 0.5
_TAIL, _PASSING = 0.1, 0.015


def choose_threshold(log_odds: np.ndarray, is_positive: np.ndarray, sensitivity: float | None) -> float:
    """The probability that gives the best balanced accuracy, or else the highest that reaches ``sensitivity``."""
    positives, negatives = log_odds[is_positive], log_odds[~is_positive]
    if not len(positives) or not len(negatives):
        return 0.5
    if sensitivity is not None:
        return float(expit(np.quantile(positives, 1 - sensitivity, method="lower") - 1e-9))
    cuts = np.linspace(log_odds.min(), log_odds.max(), 201)
    gains = [
        expit((positives - cut) / _SMOOTHING).mean() - expit((negatives - cut) / _SMOOTHING).mean() for cut in cuts
    ]
    return float(expit(cuts[np.argmax(gains)]))


def rare_alarm_threshold(log_odds_of_negatives: np.ndarray) -> float:
    """Return the probability that 1.5% of the negatives would reach.

    An exponential tail is fitted to the highest tenth, which is steadier than the few highest values are.
    """
    start = np.quantile(log_odds_of_negatives, 1 - _TAIL)
    excess = log_odds_of_negatives[log_odds_of_negatives >= start] - start
    return float(expit(start + excess.mean() * np.log(_TAIL / _PASSING)))
