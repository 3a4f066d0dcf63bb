"""Cross-validation: every row is predicted by a model that never saw its group."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from coldbelief.data.dataset import Dataset
from coldbelief.data.splits import Split, around_test, deal_folds, given_folds, most_folds
from coldbelief.errors import InputError
from coldbelief.parallel import spread
from coldbelief.samplers.names import opened
from coldbelief.studies.fitting import Fitted, fit_split, sides_of
from coldbelief.studies.holdout import for_keeping, usable
from coldbelief.studies.results import Result, assemble
from coldbelief.studies.study import Study
from coldbelief.tasks.predicted import Levels, Predicted
from coldbelief.tasks.recipe import Recipe

DEFAULT_FOLDS = 5


class _Job(NamedTuple):
    repeat: int
    fold: int
    test: np.ndarray
    split: Split


def cross_validate(
    data: Dataset,
    recipe: Recipe,
    *,
    n_folds: int | None = None,
    n_repeats: int = 1,
    refit: bool = False,
    checkpoint: Path | None = None,
) -> tuple[Result, Fitted | None]:
    """Cross-validate, by the data's own folds if it has them. With ``refit``, also return a model of all the data."""
    own = given_folds(data)
    if own is not None and n_folds not in (None, len(np.unique(own))):
        if not data.grouped_by:
            raise InputError(
                f"{data.source} has folds of its own and no groups, so new folds could leak. Leave out --folds."
            )
        own = None
    study = Study.of(replace(data, rows=data.rows.drop(columns="split", errors="ignore")), recipe)
    jobs = list(_jobs(study, own, n_folds, n_repeats))
    extra = [_job(study, 0, -1, np.zeros(len(data.rows), bool))] if refit else []
    with opened(recipe.chosen_sampler):
        outcomes = list(spread("Folds", partial(_run, study, checkpoint), jobs + extra))
    final = for_keeping(study, outcomes.pop()[0], extra[0].split) if refit else None

    levels = {}
    for name in dict.fromkeys(name for _, found in outcomes for name in found):
        joined = Predicted.join([found[name] for _, found in outcomes if name in found])
        joined = joined.take(np.lexsort([joined.facts.index, joined.facts["repeat"]]))
        levels[name] = joined if n_repeats > 1 else joined._replace(facts=joined.facts.drop(columns="repeat"))
    origin = " from the data" if own is not None else f" of whole {data.split_by} values" if data.split_by else ""
    description = (
        f"{len(jobs) // n_repeats} folds{origin}{f', repeated {n_repeats} times' if n_repeats > 1 else ''}, "
        f"with {jobs[0].split.description}"
    )
    fits = [fitted for fitted, _ in outcomes]
    result = assemble(
        "Cross-validation", study.task, study.data, study.inputs, levels, fits, split=description, seed=recipe.seed
    )
    return result, final


def _jobs(study: Study, own: np.ndarray | None, n_folds: int | None, n_repeats: int) -> Iterator[_Job]:
    count = n_folds or min(DEFAULT_FOLDS, most_folds(study.data))
    for repeat in range(n_repeats):
        folds = deal_folds(study.data, count, study.recipe.seed + repeat) if own is None else own
        yield from (_job(study, repeat, fold, folds == fold) for fold in np.unique(folds).tolist())


def _job(study: Study, repeat: int, fold: int, test: np.ndarray) -> _Job:
    seed = study.recipe.seed
    split = around_test(study.data, test, seed + repeat, "each in turn for testing")
    return _Job(repeat, fold, np.flatnonzero(test), usable(study, split, seed + 1000 * repeat + fold + 1))


def _run(study: Study, checkpoint: Path | None, job: _Job) -> tuple[Fitted, Levels]:
    folder = checkpoint and checkpoint / f"repeat{job.repeat}-fold{job.fold}"
    fitted = fit_split(study, job.split, study.recipe.seed + job.repeat, folder)
    if not len(job.test):
        return fitted, {}
    facts = study.data.rows.assign(split=sides_of(study, job.split), fold=job.fold, repeat=job.repeat)
    return fitted, fitted.predict(study.task, study.data, study.inputs, facts.iloc[job.test], folder)
