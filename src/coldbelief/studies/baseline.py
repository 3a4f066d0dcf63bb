"""The plain model that stands beside every result: logistic regression on simple features."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.special import log_softmax, softmax
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression
from threadpoolctl import threadpool_limits

from coldbelief.learning.calibration import calibrate

MAX_ROWS = 20_000


@dataclass(frozen=True)
class LinearBaseline:
    """``weights`` has shape (classes, features), and acts on features as they come."""

    weights: np.ndarray
    bias: np.ndarray

    @classmethod
    def fit(
        cls,
        features: np.ndarray,
        labels: np.ndarray,
        held: np.ndarray,
        held_labels: np.ndarray,
        inverse_penalties: Sequence[float],
    ) -> Self:
        """Standardised, with the penalty chosen and the probabilities calibrated on the validation rows."""
        mean, spread = features.mean(axis=0), features.std(axis=0)
        spread += 0.1 * spread.mean() + 1e-12  # so that a nearly empty bin is not blown up
        standardised, candidates = (features - mean) / spread, []
        regression = LogisticRegression(max_iter=200, warm_start=True)
        with threadpool_limits(1), warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            for inverse_penalty in inverse_penalties:
                regression.set_params(C=inverse_penalty).fit(standardised, labels)
                weights, bias = regression.coef_.astype(float) / spread, regression.intercept_.astype(float)
                if len(weights) == 1:
                    weights, bias = np.r_[-weights, weights] / 2, np.r_[-bias, bias] / 2
                raw = cls(weights, bias - weights @ mean)
                (sharpness,) = calibrate(raw.logits(held)[:, None], held_labels, np.ones(1))
                candidates.append(cls(raw.weights * sharpness, raw.bias * sharpness))
        rows = np.arange(len(held_labels))
        return max(candidates, key=lambda each: log_softmax(each.logits(held), axis=1)[rows, held_labels].sum())

    def logits(self, features: np.ndarray) -> np.ndarray:
        return np.einsum("rf,cf->rc", features, self.weights) + self.bias

    def predict_proba(self, features: np.ndarray) -> np.ndarray:
        return softmax(self.logits(features), axis=1)
