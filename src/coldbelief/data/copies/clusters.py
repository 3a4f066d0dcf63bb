"""Keeping copies together, whatever groups the data came with."""

from dataclasses import replace

import numpy as np
import pandas as pd

from coldbelief.data.copies.finding import joined
from coldbelief.data.dataset import Dataset


def with_copies(data: Dataset, copy_sets: np.ndarray) -> Dataset:
    """Add the columns ``copy``, which is equal for copies, and ``cluster``, which names what a split keeps whole.

    Without groups, each set of copies becomes a group, or one on each side of a given split. Groups that were only
    guessed give way in the same manner if most inputs have a copy in another. Other groups keep their names.
    """
    rows = data.rows.assign(copy=copy_sets)
    sizes = rows["copy"].value_counts()
    counts = {"inputs": int(sizes[sizes > 1].sum()), "sets": int((sizes > 1).sum()), "largest": int(sizes.max())}
    has_copy_elsewhere = rows.groupby("copy")["group"].transform("nunique") > 1
    if data.grouped_by and not (data.groups_guessed and has_copy_elsewhere.mean() > 0.5):
        rows["cluster"] = _linked_groups(rows, has_copy_elsewhere)
        return replace(data, rows=rows, copies=counts | {"across_groups": int(has_copy_elsewhere.sum())})
    sides = [name for name in ("fold", "split", "block") if name in rows]
    rows["group"] = rows.groupby(["copy", *sides])["path"].transform("first")
    rows["cluster"] = rows.groupby("copy")["path"].transform("first")
    return replace(data, rows=rows, grouped_by=None, groups_are_patients=False, copies=counts)


def _linked_groups(rows: pd.DataFrame, has_copy_elsewhere: pd.Series) -> pd.Series:
    """Give one name to groups that share copies and consist mostly of them.

    A blank patch that every patient has would otherwise join them all. A stray copy is left out of the scores instead.
    """
    group_numbers = pd.factorize(rows["group"])[0]
    is_mostly_copies = has_copy_elsewhere.groupby(group_numbers).transform("mean") >= 0.5
    linking = rows.assign(position=np.arange(len(rows)))[is_mostly_copies]
    first_of_set = linking.groupby("copy")["position"].transform("first")
    clusters = joined(group_numbers, np.c_[linking["position"], first_of_set].astype(int))
    return rows["group"].groupby(clusters).transform("first")
