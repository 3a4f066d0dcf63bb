"""Pooling the rows of several inputs into one row for their patient or nodule."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from coldbelief.estimators.protocols import Predictor
from coldbelief.status import OK, UNREADABLE
from coldbelief.tasks import Task


def pool_rows(table: pd.DataFrame, members: Sequence[np.ndarray], model: Predictor, task: Task) -> pd.DataFrame:
    """Average each set of rows: those that are ok, or all of them if none is. One unreadable row spoils its set.

    A table without a ``status`` is a baseline's.
    """
    rows = table.iloc[np.concatenate(members)].reset_index(drop=True)
    owner = np.repeat(np.arange(len(members)), [len(each) for each in members])
    of_baseline = "status" not in rows
    is_ok = pd.Series(True, rows.index) if of_baseline else rows["status"] == OK
    counts = (is_ok | ~is_ok.groupby(owner).transform("any")).to_numpy()
    grouped = rows[counts].groupby(owner[counts])
    means = grouped[list(rows.select_dtypes("number"))].mean()
    pooled = task.with_verdicts(model, means, of_baseline)
    if not of_baseline:
        is_partial = (rows["status"] == UNREADABLE).groupby(owner).any()
        pooled["status"] = grouped["status"].first().mask(is_partial, UNREADABLE)
    return pooled[table.columns]
