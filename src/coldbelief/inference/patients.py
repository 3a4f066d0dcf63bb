"""Pooling the rows of several inputs into one row for their patient or nodule."""

from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from coldbelief.estimators.protocols import Predictor
from coldbelief.learning.pooling import PoolingRule
from coldbelief.status import NOTHING_TO_READ, UNREADABLE
from coldbelief.tasks import Task
from coldbelief.tasks.task import with_status


def pool_rows(
    table: pd.DataFrame,
    members: Sequence[np.ndarray],
    model: Predictor,
    task: Task,
    rule: PoolingRule,
    slides: Collection[int] = (),
) -> pd.DataFrame:
    """Pool each set of rows by the rule. One unreadable row spoils its set.

    ``slides`` are the positions of rows that have already passed the rule's margin. A table without a ``status``
    is a baseline's.
    """
    numbers = table.filter(task.blank_table(model).select_dtypes("number").columns.tolist())
    values = numbers.to_numpy(float)
    of_baseline = "status" not in table
    if of_baseline:
        reasons = np.where(np.isnan(values).all(axis=1), NOTHING_TO_READ, "")
    else:
        reasons = table["reason"].fillna("").to_numpy(object)
    rules = (replace(rule, margin=0.0) if any(row in slides for row in rows) else rule for rows in members)
    results = (own.pool(values[rows], reasons[rows]) for own, rows in zip(rules, members, strict=True))
    pooled_values, pooled_reasons = zip(*results, strict=True)
    pooled = task.with_verdicts(model, pd.DataFrame(np.array(pooled_values), columns=numbers.columns), of_baseline)
    if not of_baseline:
        pooled = with_status(pooled, np.array(pooled_reasons, object))
        is_unreadable = (table["status"] == UNREADABLE).to_numpy()
        is_spoiled = [is_unreadable[rows].any() for rows in members]
        pooled.loc[is_spoiled, ["status", "reason"]] = UNREADABLE, "One of its inputs could not be read."
    return pooled[table.columns]
