"""Rows of measurements that are the same but for rounding.

Two rows are copies if each value of one rounds to the other's, and those values are too precise to agree by chance.
"""

import numpy as np

from coldbelief.data.copies.finding import joined

_MOST_COLUMNS = 24
_MOST_DECIMALS = 12
# Fingerprints are float32, which is a little coarser than this.
_RELATIVE_ERROR = 3e-7
_MOST_CHANCE_MATCHES = 1e-3
_ENOUGH_LEVELS = 1000


def row_fingerprints(features: np.ndarray) -> np.ndarray:
    """Keep a few evenly spaced columns of each row. The choice depends only on the number of columns."""
    n_columns = features.shape[1]
    chosen = np.linspace(0, n_columns - 1, min(n_columns, _MOST_COLUMNS)).round().astype(int)
    with np.errstate(over="ignore"):
        return features[:, chosen].astype(np.float32)


def join_rounded_rows(fingerprints: np.ndarray, copy_sets: np.ndarray) -> np.ndarray:
    """Join those of the numbered sets of copies in which a row of one is a rounded row of another."""
    return joined(copy_sets, _rounded_pairs(fingerprints, fingerprints))


def rounded_copies_of(fingerprints: np.ndarray, known: np.ndarray) -> np.ndarray:
    """Mark the rows that are known rows, whichever of the two tables was rounded."""
    is_copy = np.zeros(len(fingerprints), bool)
    is_copy[_rounded_pairs(fingerprints, known)[:, 0]] = True
    is_copy[_rounded_pairs(known, fingerprints)[:, 1]] = True
    return is_copy


def _rounded_pairs(rounded: np.ndarray, precise: np.ndarray) -> np.ndarray:
    """List pairs of positions, of shape (pairs, 2), whose first row is a rounding of the second."""
    # Counts, codes and pixels agree by chance, and in step with each other, so they prove nothing.
    n_levels = np.array([len(np.unique(column[np.isfinite(column)])) for column in precise.T])
    is_fine = n_levels >= np.clip(len(precise) / 4, 2, _ENOUGH_LEVELS)
    if not is_fine.any():
        return np.empty((0, 2), int)
    rounded = rounded[:, is_fine].astype(float)
    precise = precise[:, is_fine].astype(float)
    tolerances = _rounding_errors(rounded)

    order = np.argsort(precise, axis=0)
    starts, stops = np.empty((2, *rounded.shape), int)
    for column, values in enumerate(np.take_along_axis(precise, order, axis=0).T):
        starts[:, column] = np.searchsorted(values, rounded[:, column] - tolerances[:, column], "left")
        stops[:, column] = np.searchsorted(values, rounded[:, column] + tolerances[:, column], "right")
    n_agreeing = np.where(np.isfinite(rounded), stops - starts, len(precise))

    # A cell's chance of agreeing comes from the column's spread, or from the other rows where values crowd together.
    low, high = np.nanpercentile(precise, [25, 75], axis=0)
    with np.errstate(divide="ignore", invalid="ignore"):
        chances = np.fmax(2 * tolerances / (high - low), (n_agreeing - 1) / len(precise))
    chances = np.where(np.isfinite(rounded), chances.clip(max=1), 1)
    is_telling = len(precise) * chances.prod(axis=1) < _MOST_CHANCE_MATCHES

    pairs = []
    for row in np.flatnonzero(is_telling & n_agreeing.all(axis=1)):
        column = n_agreeing[row].argmin()
        candidates = order[starts[row, column] : stops[row, column], column]
        differs = np.abs(precise[candidates] - rounded[row]) > tolerances[row]
        has_other_gaps = np.isnan(precise[candidates]) != np.isnan(rounded[row])
        pairs += [(row, match) for match in candidates[~(differs | has_other_gaps).any(axis=1)]]
    return np.array(pairs, int).reshape(-1, 2)


def _rounding_errors(values: np.ndarray) -> np.ndarray:
    """Return how far each value may be from its source: half a unit in its last digit that is not a trailing zero."""
    noise = _RELATIVE_ERROR * np.abs(values)
    units = np.zeros(values.shape)
    for decimals in range(_MOST_DECIMALS, -_MOST_DECIMALS, -1):
        with np.errstate(invalid="ignore"):
            is_round = np.abs(values.round(decimals) - values) <= noise / 4
        units[is_round] = 10.0**-decimals
    # Zero is round at every digit, so it takes its unit from the rest of its row or of its column.
    has_digits = (values != 0) & np.isfinite(values)
    of_column, of_row = (np.min(units, axis, where=has_digits, initial=1.0, keepdims=True) for axis in (0, 1))
    return np.where(values == 0, np.maximum(of_column, of_row), units) / 2 + noise
