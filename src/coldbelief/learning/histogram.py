"""Rows that count more than once, as the reads of a chip do."""

from typing import Any, Self

import numpy as np
from scipy import sparse
from sklearn.utils import check_array

from coldbelief.errors import InputError
from coldbelief.learning.update import USUAL_BATCH

# However large the counts are, they make an epoch no longer than this, or than the table itself.
_LONGEST_EPOCH = 32_768
_SAMPLE_SIZE = 8192


class Histogram:
    """The ``n_draws`` draws of an epoch, and the row that each one gives.

    The rows lie end to end, each as long as its weight, and the draws divide that length evenly. So a weight of
    three means the same as three copies of the row. Without weights, each row is one draw.
    """

    def __init__(self, n_draws: int, weights: np.ndarray | None = None) -> None:
        self.n_draws = n_draws
        self.weights = weights
        self._ends = None if weights is None else np.cumsum(weights) * (n_draws / weights.sum())

    @classmethod
    def of_weights(cls, weights: np.ndarray) -> Self:
        total = float(weights.sum())
        are_counts = bool((weights == weights.round()).all())
        shortest = len(weights) if are_counts else max(len(weights), USUAL_BATCH)
        return cls(max(round(min(total, _LONGEST_EPOCH)), shortest), weights)

    def rows_at(self, draws: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Return the row of each draw. A draw that straddles several rows gives each by its part of the draw."""
        if self._ends is None:
            return draws
        # A generator of its own leaves the rest of an update's chance as it would be without weights.
        places = draws + rng.spawn(1)[0].random(len(draws))
        return np.searchsorted(self._ends[:-1], places, side="right")

    def random_rows(self, n_rows: int, rng: np.random.Generator) -> np.ndarray:
        return self.rows_at(rng.integers(self.n_draws, size=n_rows), rng)

    def sample_of(self, X: Any) -> Any:
        """Return a table whose plain statistics are the weighted ones of ``X``."""
        if self._ends is None:
            return X
        size = min(self.n_draws, _SAMPLE_SIZE)
        places = (np.arange(size) + 0.5) * (self.n_draws / size)
        return X[np.searchsorted(self._ends[:-1], places, side="right")]


def weighted(X: Any, sample_weight: Any) -> tuple[Any, Histogram]:
    """Check the weights, and return the rows that count with their histogram.

    A table that fits in one batch is sorted, so that it gives one model in whatever order its rows are listed.
    """
    histogram = Histogram(X.shape[0])
    if sample_weight is not None:
        weights = _checked(sample_weight, X.shape[0])
        if not weights.all():
            X, weights = X[np.flatnonzero(weights)], weights[weights > 0]
        histogram = Histogram.of_weights(weights)
    if histogram.n_draws > USUAL_BATCH:
        return X, histogram
    order = np.lexsort((X.toarray() if sparse.issparse(X) else X).T)
    return X[order], Histogram(histogram.n_draws, None if histogram.weights is None else histogram.weights[order])


def _checked(sample_weight: Any, n_rows: int) -> np.ndarray:
    weights = check_array(sample_weight, ensure_2d=False, dtype=np.float64, input_name="sample_weight")
    if weights.shape != (n_rows,):
        raise InputError(f"sample_weight has shape {weights.shape}, but it needs one weight for each of {n_rows} rows.")
    if weights.min() < 0 or not weights.any():
        raise InputError("sample_weight must have no negative weight, and at least one weight above zero.")
    return weights
