"""The plain model that stands beside every diagnosis: logistic regression on simple features."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.special import log_softmax, softmax

from coldbelief.learning.calibration import calibrate
from coldbelief.learning.linear import regress

MAX_ROWS = 20_000
_ANY_PENALTY = (0.001, 0.01, 0.1, 1.0)
# Histograms are always the same kind of feature, and a choice on few validation groups only weakens them.
_HISTOGRAM_PENALTY = (0.1,)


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
        """Fit on standardised features. The ``held`` rows choose the penalty and calibrate the probabilities."""
        candidates = []
        for inverse_penalty in inverse_penalties:
            fitted = regress(features, labels, inverse_penalty).numpy()
            raw = cls(fitted[:, :-1], fitted[:, -1])
            (sharpness,) = calibrate(raw.logits(held)[:, None], held_labels, np.ones(1))
            candidates.append(cls(raw.weights * sharpness, raw.bias * sharpness))
        rows = np.arange(len(held_labels))
        return max(candidates, key=lambda each: log_softmax(each.logits(held), axis=1)[rows, held_labels].sum())

    def logits(self, features: np.ndarray) -> np.ndarray:
        return np.einsum("rf,cf->rc", features, self.weights) + self.bias

    def predict_proba(self, features: np.ndarray) -> np.ndarray:
        return softmax(self.logits(features), axis=1)


def penalties_for(name: str) -> Sequence[float]:
    """List the inverse penalties that the baseline of this name chooses among."""
    return _HISTOGRAM_PENALTY if name.endswith("histogram") else _ANY_PENALTY
