"""Which of a table's columns a model relies on, found by shuffling them among its test cases."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from scipy.cluster.hierarchy import fcluster, linkage
from scipy.spatial.distance import squareform

from coldbelief.data.dataset import Dataset
from coldbelief.estimators.protocols import Predictor
from coldbelief.inference.inputs import Inputs
from coldbelief.learning.batches import evenly_spaced, stream
from coldbelief.tasks import Task

CORRELATION = 0.7
_MOST_ROWS, _MOST_CLUSTERED, _MOST_SHUFFLES, _FEWEST_SETS = 1000, 1000, 10, 20
# The cells that one model may be asked to predict, and that it is given at once.
_CELLS, _CELLS_AT_ONCE = 10_000_000, 2_000_000


def importance_of(
    task: Task, data: Dataset, inputs: Inputs, facts: pd.DataFrame, models: Sequence[Predictor], seed: int
) -> dict[str, Any] | None:
    """Measure how much each model's loss on its own test rows rises when a set of correlated columns is shuffled.

    ``facts`` are those of the scored rows. After cross-validation, the first repeat's folds are used.
    """
    if data.holds_images:
        return None
    if len(models) == 1:
        folds = [facts]
    else:
        first = facts[facts["repeat"] == 0] if "repeat" in facts else facts
        by_fold = dict(list(first.groupby("fold")))
        if len(models) % len(by_fold):
            return None  # a fold has no scored rows, so models cannot be matched to folds
        folds = list(by_fold.values())
    folds = [fold.iloc[evenly_spaced(len(fold), _MOST_ROWS)] for fold in folds]
    n_cells = max(map(len, folds)) * max(data.features.shape[1], 1)
    sets = correlated_sets(data.features, max(_CELLS // n_cells, _FEWEST_SETS))
    sets += [[name] for name in ([] if data.covariates is None else data.covariates)]
    n_shuffles = int(np.clip(_CELLS // (n_cells * len(sets)), 1, _MOST_SHUFFLES))
    rises = np.array(
        [
            _rises(
                task, model, inputs.take(fold.index.to_numpy()), fold, sets, n_shuffles, stream(seed, "shuffle", number)
            )
            for number, (model, fold) in enumerate(zip(models, folds, strict=False))
        ]
    )
    rises = rises[np.isfinite(rises).all(axis=(1, 2))]
    if not len(rises):
        return None
    trials = rises.mean(axis=2).T if len(rises) > 1 else rises[0]
    described = [
        {"columns": columns, "rise": float(own.mean()), "range": [float(own.min()), float(own.max())]}
        for columns, own in zip(sets, trials, strict=True)
    ]
    return {
        "loss": task.loss_title,
        "over": "folds" if len(rises) > 1 else "shuffles",
        "n_shuffles": n_shuffles,
        "sets": sorted(described, key=lambda each: -each["rise"]),
    }


def correlated_sets(features: pd.DataFrame, most: int) -> list[list[str]]:
    """Cluster columns by the mean size of their rank correlations, more loosely if there would be over ``most`` sets.

    Each set begins with its most typical column. No outcome has a part in this.
    """
    if features.shape[1] < 2:
        return [[name] for name in features]
    ranks = features.iloc[evenly_spaced(len(features), _MOST_ROWS)].rank()
    centred = (ranks - ranks.mean()).fillna(0).to_numpy()
    unit = centred / (np.linalg.norm(centred, axis=0) + 1e-12)
    # In a very wide table, a sample of the columns is clustered, and each other one joins the one most like it.
    clustered = evenly_spaced(unit.shape[1], _MOST_CLUSTERED)
    likeness = np.abs(unit[:, clustered].T @ unit)
    tree = linkage(squareform((1 - likeness[:, clustered]).clip(0), checks=False), "average")
    numbers = fcluster(tree, 1 - CORRELATION, "distance")
    if numbers.max() > most:
        numbers = fcluster(tree, most, "maxclust")
    set_of = numbers[likeness.argmax(axis=0)]
    set_of[clustered] = numbers
    sets = []
    for number in np.unique(numbers):
        members = np.flatnonzero(set_of == number)
        typicality = likeness[np.ix_(numbers == number, members)].sum(axis=0).round(9)
        sets.append(features.columns[members[np.argsort(-typicality, kind="stable")]].tolist())
    return sets


def _rises(
    task: Task, model: Predictor, X: Any, facts: pd.DataFrame, sets: list[list[str]], n_shuffles: int, rng: Any
) -> np.ndarray:
    """Return the rise in the loss, of shape (sets, shuffles). A set's columns are shuffled as one."""
    n_rows = len(X)
    trials = [(columns, rng.permutation(n_rows)) for columns in sets for _ in range(n_shuffles)]
    losses = []
    step = max(_CELLS_AT_ONCE // X.size, 1)
    for start in range(0, len(trials), step):
        chosen = trials[start : start + step]
        sources = {name: np.tile(np.arange(n_rows), (len(chosen), 1)) for name in X}
        for number, (columns, order) in enumerate(chosen):
            for name in columns:
                sources[name][number] = order
        shuffled = pd.DataFrame({name: X[name].to_numpy()[rows.ravel()] for name, rows in sources.items()})
        table = task.tabulate(model, shuffled)
        losses += [task.loss(facts, table.iloc[first : first + n_rows]) for first in range(0, len(table), n_rows)]
    return np.reshape(losses, (len(sets), n_shuffles)) - task.loss(facts, task.tabulate(model, X))
