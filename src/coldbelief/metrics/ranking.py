"""The area under the ROC curve, under many weightings of the rows at once."""

import numpy as np
from scipy import sparse


class Ranking:
    """Rows sorted once by score, for the AUC under many weightings. Ties count half."""

    def __init__(self, scores: np.ndarray, positive: np.ndarray, negative: np.ndarray) -> None:
        levels, level_of = np.unique(scores, return_inverse=True)
        self._sides = [
            sparse.csr_array((side.astype(float), (level_of, np.arange(len(scores)))), shape=(len(levels), len(scores)))
            for side in (positive, negative)
        ]

    def auc(self, counts: np.ndarray) -> np.ndarray:
        positives, negatives = (side @ counts for side in self._sides)
        wins = np.einsum("lr,lr->r", positives, negatives.cumsum(axis=0) - negatives / 2)
        return wins / (positives.sum(axis=0) * negatives.sum(axis=0))
