"""Searching a model's settings on validation data. Test rows are never scored."""

import hashlib
from dataclasses import replace
from functools import partial
from pathlib import Path

from coldbelief.data.dataset import Dataset
from coldbelief.data.splits import Split, train_split, with_validation
from coldbelief.errors import DivergenceError
from coldbelief.inference.trials import Outcome, TrialRunner
from coldbelief.samplers.names import opened
from coldbelief.studies.fitting import hash_names
from coldbelief.studies.holdout import usable
from coldbelief.studies.search import N_TRIALS, Axis, Found, Settings, search
from coldbelief.studies.study import Study
from coldbelief.tasks.recipe import Recipe

AXES = (Axis("learning_rate", 0.004), Axis("weight_decay", 0.03))


def tune(
    data: Dataset, recipe: Recipe, test_fold: int | None, checkpoint: Path | None = None
) -> tuple[Found, list[int]]:
    """Search the settings. Return what was found, and hashes of the groups that chose it."""
    study = Study.of(data, recipe)
    split = usable(study, train_split(study.data, test_fold, recipe.seed), recipe.seed)
    split = with_validation(study.data, split, recipe.seed)
    facts = study.data.rows.to_csv(), None if data.covariates is None else data.covariates.to_csv()
    description = repr((replace(recipe, chip_seconds=None), split.part.tolist(), facts))
    fingerprint = hashlib.sha256(description.encode(errors="replace") + study.inputs.digests.tobytes()).hexdigest()
    runner = TrialRunner(partial(_score, study, split, checkpoint), fingerprint, checkpoint)
    with opened(recipe.chosen_sampler):
        # These come first, since every other trial goes on from the pre-training of one of them.
        runner.run("Starting", [({axis.name: axis.value(0) for axis in AXES}, number) for number in range(N_TRIALS)])
        found = search(AXES, lambda settings, number: (settings, number), runner, measure=study.task.measure)
    return found, hash_names(study.data.rows["group"][split.used].unique()).tolist()


def _score(study: Study, split: Split, checkpoint: Path | None, trial: tuple[Settings, int]) -> Outcome:
    settings, number = trial
    model = study.estimator(study.recipe.seed + number, **settings)
    try:
        study.fit(model, split, checkpoint and checkpoint / f"fit-{number}")
    except DivergenceError:
        return {study.task.measure.key: 0.0}
    return study.task.validate(model, study.examples(split.rows("validation")))
