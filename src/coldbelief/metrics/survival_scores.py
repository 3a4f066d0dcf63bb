"""Concordance, AUC and the Brier score of censored times, under many weightings of the patients at once.

Weights have shape (patients, resamples). Where an event and a censoring have the same time, the event came first.
"""

import numpy as np


class Concordance:
    """Harrell's C: of the pairs in which one patient is known to have had the event first, the share in which that
    patient has the higher risk. Equal risks count half.

    With patients in order of falling time, those who outlast an event are a prefix. Its lower risks fall into one
    set for each bit of the event's rank: those that agree above that bit and lack it. One cumulative sum for each
    bit therefore weighs them all, in O(n log n).
    """

    def __init__(self, time: np.ndarray, event: np.ndarray, risk: np.ndarray) -> None:
        turn = 2 * np.unique(-time, return_inverse=True)[1] + event
        rank = np.unique(risk, return_inverse=True)[1]
        events, n_turns = np.flatnonzero(event), turn.max() + 1

        def outlasting(sets: np.ndarray, rows: np.ndarray, wanted: np.ndarray) -> tuple[np.ndarray, ...]:
            """An order of the patients, and the stretch of it that outlasts each row within the set it wants."""
            keys = sets * n_turns + turn
            order = np.argsort(keys)
            return order, rows, *np.searchsorted(keys[order], [wanted * n_turns, wanted * n_turns + turn[rows]])

        self._comparable = outlasting(0 * rank, events, 0 * events)
        self._equal = outlasting(rank, events, rank[events])
        self._lower = []
        for bit in range(int(rank.max()).bit_length()):
            rows = events[(rank[events] >> bit) & 1 == 1]
            self._lower.append(outlasting(rank >> bit, rows, (rank[rows] >> bit) - 1))

    def __call__(self, weights: np.ndarray) -> np.ndarray:
        def pairs(order: np.ndarray, rows: np.ndarray, starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
            sums = np.zeros((len(order) + 1, weights.shape[1]))
            np.cumsum(weights[order], axis=0, out=sums[1:])
            return np.einsum("pr,pr->r", weights[rows], sums[stops] - sums[starts])

        return (sum(pairs(*lower) for lower in self._lower) + pairs(*self._equal) / 2) / pairs(*self._comparable)


def censoring_weights(time: np.ndarray, event: np.ndarray, weights: np.ndarray, horizon: float) -> np.ndarray:
    """Patients whose state at the horizon is known also stand for those who were lost before it.

    Each is divided by the Kaplan-Meier chance of being followed for that long, and the lost get no weight.
    A resample in which nobody is followed past the horizon is NaN.
    """
    order = np.lexsort([~event, time])
    within, beyond = order[time[order] <= horizon], time > horizon
    remaining = weights.sum(axis=0) - np.cumsum(weights[within], axis=0)
    kept = np.where(event[within, None], 1, remaining / (remaining + weights[within]))
    followed = np.cumprod(np.vstack([np.ones(weights.shape[1]), kept]), axis=0)
    result = np.empty_like(weights)
    result[within] = weights[within] * event[within, None] / followed[:-1]
    result[beyond] = weights[beyond] / followed[-1]
    return np.where(weights[beyond].sum(axis=0) > 0, result, np.nan)


def brier_score(survived: np.ndarray, predicted: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """The mean squared error of the predicted chances of survival, under `censoring_weights`."""
    return (survived - predicted) ** 2 @ weights / weights.sum(axis=0)
