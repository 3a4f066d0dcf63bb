"""Results for parts of the test cases: those that the model does not decline, and the user's own subgroups."""

from typing import Any

import numpy as np

from coldbelief.data.dataset import BY
from coldbelief.status import OK
from coldbelief.tasks import Task
from coldbelief.tasks.predicted import Predicted

_MOST_REASONS = 5


def declined_among(task: Task, cases: Predicted, seed: int) -> dict[str, Any]:
    """Count the declined cases and their commonest reasons. If there are any, score the ``rest`` on their own."""
    is_ok = (cases.table["status"] == OK).to_numpy()
    reasons = cases.table["reason"][~is_ok].value_counts().head(_MOST_REASONS)
    rest = task.score_alone(cases.take(np.flatnonzero(is_ok)), seed) if 0 < is_ok.sum() < len(is_ok) else None
    return task.coverage(cases) | {"reasons": reasons.to_dict(), "rest": rest}


def by_subgroup(task: Task, cases: Predicted, seed: int) -> dict[str, dict[str, Any]]:
    """For each value of each column of subgroups, give the scores of all its cases, and count the declined."""
    results: dict[str, dict[str, Any]] = {}
    for column in cases.facts.filter(regex=f"^{BY}"):
        name, members = column.removeprefix(BY), cases.facts.groupby(column).indices
        parts = {value: cases.take(positions) for value, positions in members.items()}
        results[name] = {
            value: {"test": task.score_alone(part, seed), "declined": task.coverage(part)}
            for value, part in parts.items()
        }
    return results
