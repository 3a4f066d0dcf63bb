"""Cross-validation: every row is predicted by a model that never saw its group."""

from pathlib import Path
from typing import NamedTuple

import joblib
import numpy as np
import pandas as pd

from coldbelief.data.dataset import Dataset
from coldbelief.data.splits import Split, around_test, check_trainable, deal_folds, given_folds, with_few_labels
from coldbelief.errors import InputError
from coldbelief.progress import track
from coldbelief.samplers.names import opened
from coldbelief.studies.fitting import Fitted, fit_split
from coldbelief.studies.inputs import Inputs, inputs_for_training
from coldbelief.studies.recipe import Recipe
from coldbelief.studies.results import Result, assemble

DEFAULT_FOLDS = 5


class _Job(NamedTuple):
    repeat: int
    fold: int
    split: Split
    checkpoint: Path | None


class _Outcome(NamedTuple):
    fitted: Fitted
    probabilities: np.ndarray
    baselines: dict[str, np.ndarray]


def cross_validate(
    data: Dataset,
    recipe: Recipe,
    *,
    n_folds: int | None = None,
    n_repeats: int = 1,
    refit: bool = False,
    n_jobs: int = 1,
    checkpoint: Path | None = None,
) -> tuple[Result, Fitted | None]:
    """Uses the data's own folds if it has them. With ``refit``, also returns a model of all the data."""
    recipe.check_jobs(n_jobs)
    check_trainable(data)
    own = given_folds(data)
    if own is not None and n_folds not in (None, len(np.unique(own))):
        if not data.grouped_by:
            raise InputError(
                f"{data.source} has folds of its own and no groups, so new folds could leak. Leave out --folds."
            )
        own = None
    jobs = []
    for repeat in range(n_repeats):
        folds = deal_folds(data, n_folds or DEFAULT_FOLDS, recipe.seed + repeat) if own is None else own
        jobs += [_job(data, recipe, repeat, fold, folds == fold, checkpoint) for fold in np.unique(folds).tolist()]
    extra = [_job(data, recipe, 0, -1, np.zeros(len(data.rows), bool), checkpoint)] if refit else []

    inputs = inputs_for_training(data, recipe)
    shared = inputs if n_jobs == 1 else None
    calls = (joblib.delayed(_run)(data, shared, recipe, job) for job in jobs + extra)
    with opened(recipe.chosen_sampler):
        outcomes = list(track("Folds", joblib.Parallel(n_jobs, return_as="generator")(calls), len(jobs + extra)))
    final = outcomes.pop().fitted if refit else None

    parts = []
    for job, outcome in zip(jobs, outcomes, strict=True):
        test = job.split.rows("test")
        part = np.where(outcome.fitted.has_seen(inputs, test), "seen", "test")
        parts.append(data.rows.iloc[test].assign(split=part, fold=job.fold, repeat=job.repeat))
    rows = pd.concat(parts)
    order = np.lexsort([rows.index, rows["repeat"]])
    rows = rows.iloc[order] if n_repeats > 1 else rows.iloc[order].drop(columns="repeat")
    probabilities = np.concatenate([outcome.probabilities for outcome in outcomes])[order]
    baselines = {
        name: np.concatenate([each.baselines[name] for each in outcomes])[order] for name in outcomes[0].baselines
    }
    description = (
        f"{len(jobs) // n_repeats} folds{' from the data' if own is not None else ''}"
        f"{f', repeated {n_repeats} times' if n_repeats > 1 else ''}, with {jobs[0].split.description}"
    )
    fits = [outcome.fitted for outcome in outcomes]
    result = assemble(
        "Cross-validation", data, inputs, rows, probabilities, baselines, fits, split=description, seed=recipe.seed
    )
    scored = rows.assign(repeat=rows.get("repeat", 0))[rows["split"] == "test"]
    right = scored.assign(right=result.probabilities.argmax(axis=1) == result.truth)
    result.metrics["folds"] = [
        {"repeat": repeat, "fold": fold, "accuracy": accuracy}
        for (repeat, fold), accuracy in right.groupby(["repeat", "fold"])["right"].mean().to_dict().items()
    ]
    return result, final


def _job(data: Dataset, recipe: Recipe, repeat: int, fold: int, test: np.ndarray, checkpoint: Path | None) -> _Job:
    split = around_test(data, test, recipe.seed + repeat, "each in turn for testing")
    if recipe.labelled_groups is not None:
        split = with_few_labels(data, split, recipe.labelled_groups, recipe.seed + 1000 * repeat + fold + 1)
    return _Job(repeat, fold, split, checkpoint and checkpoint / f"repeat{repeat}-fold{fold}")


def _run(data: Dataset, inputs: Inputs | None, recipe: Recipe, job: _Job) -> _Outcome:
    """Another process is sent paths and not pixels, and reads the inputs for itself."""
    inputs = inputs or inputs_for_training(data, recipe)
    test = job.split.rows("test")
    fitted = fit_split(data, inputs, job.split, recipe, recipe.seed + job.repeat, job.checkpoint)
    if not len(test):
        return _Outcome(fitted, np.empty(0), {})
    return _Outcome(fitted, fitted.predict(inputs, test), fitted.predict_baselines(inputs, test))
