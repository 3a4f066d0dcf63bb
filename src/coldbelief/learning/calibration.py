"""Turning scores into probabilities that hold on validation data."""

import numpy as np
from scipy.optimize import minimize
from scipy.special import log_softmax

# The weights may move about e-fold from their defaults before the data has to justify it.
_PRIOR_PRECISION = 2.0


def calibrated_loss(logits: np.ndarray, labels: np.ndarray) -> float:
    """Nats a row after temperature scaling. Early stopping should not mind what calibration will mend."""
    logits = logits.astype(float)
    logits *= calibrate(logits[:, None], labels, np.ones(1))
    return float(-log_softmax(logits, axis=1)[np.arange(len(labels)), labels].mean())


def calibrate(scores: np.ndarray, labels: np.ndarray, defaults: np.ndarray) -> np.ndarray:
    """Positive weights that blend sets of scores, of shape (rows, sets, classes), into logits.

    With one set this is temperature scaling. A prior keeps a small validation set with no mistakes from
    making the model certain of everything.
    """

    def objective(log_change: np.ndarray) -> float:
        logits = np.einsum("rsc,s->rc", scores, defaults * np.exp(log_change))
        likelihood = log_softmax(logits, axis=1)[np.arange(len(labels)), labels].sum()
        return float(_PRIOR_PRECISION * log_change @ log_change / 2 - likelihood)

    start = np.zeros(len(defaults))
    return defaults * np.exp(minimize(objective, start, bounds=[(-6, 4)] * len(defaults)).x)
