"""Features as ranks, which tames the long tails of counts, areas and ratios."""

from dataclasses import dataclass
from typing import Self

import numpy as np

_MOST_QUANTILES = 128


@dataclass(frozen=True)
class Ranks:
    """Each value's place among its column's training values, with a mean near 0 and a spread near 1.

    ``quantiles`` has a row for each feature. A gap counts as the median.
    """

    quantiles: np.ndarray

    @classmethod
    def fit(cls, X: np.ndarray) -> Self:
        levels = np.linspace(0, 1, min(len(X), _MOST_QUANTILES))
        ordered, n_known = np.sort(X, axis=0), np.count_nonzero(~np.isnan(X), axis=0)
        places = np.rint(np.outer(levels, np.maximum(n_known - 1, 0))).astype(int)
        return cls(np.nan_to_num(np.take_along_axis(ordered, places, axis=0).T).astype(float))

    def __call__(self, X: np.ndarray) -> np.ndarray:
        ranks, n_levels = np.empty(X.shape, order="F"), self.quantiles.shape[1]
        for index, (column, quantiles) in enumerate(zip(X.T, self.quantiles, strict=True)):
            values, first, counts = np.unique(quantiles, return_index=True, return_counts=True)
            filled = np.where(np.isnan(column), quantiles[n_levels // 2], column)
            ranks[:, index] = np.interp(filled, values, (first + counts / 2) / n_levels)
        return np.ascontiguousarray((ranks - 0.5) * 12**0.5)
