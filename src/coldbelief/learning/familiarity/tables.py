"""Judging rows of features by the ranges that a model's laboratories had."""

from collections.abc import Sequence

import numpy as np

from coldbelief.learning.familiarity.laboratories import Laboratories, Placement
from coldbelief.learning.familiarity.regions import Ranges
from coldbelief.status import unlike_training

_MOST_NAMED = 3
_ROWS_AT_ONCE = 2048


def judge_rows(
    laboratories: Laboratories, rows: np.ndarray, names: Sequence[str] | None
) -> tuple[Placement, np.ndarray]:
    """Return each row's place among the laboratories, and the reason why it is declined, or "" if it is not."""
    chunks = (rows[start : start + _ROWS_AT_ONCE] for start in range(0, len(rows), _ROWS_AT_ONCE))
    placements = [laboratories.place({"ranges": chunk}) for chunk in chunks]
    placement = Placement(*map(np.concatenate, zip(*placements, strict=True)))
    reasons = np.full(len(rows), "", object)
    for row in np.flatnonzero(~placement.is_familiar):
        ranges = laboratories.known[placement.laboratory[row]].regions["ranges"]
        assert isinstance(ranges, Ranges)
        reasons[row] = unlike_training(_furthest_out(ranges.excess(rows[row]), names))
    return placement, reasons


def _furthest_out(excess: np.ndarray, names: Sequence[str] | None) -> str:
    n_outside = np.count_nonzero(excess)
    furthest = np.argsort(-excess, kind="stable")[: min(n_outside, _MOST_NAMED)]
    named = ", ".join(f"feature {column}" if names is None else names[column] for column in furthest)
    return f"the range of {named}" + (f" and {n_outside - _MOST_NAMED} more" if n_outside > _MOST_NAMED else "")
