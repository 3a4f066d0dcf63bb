"""Searching a model's settings on validation data. Test rows are never scored."""

import hashlib
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from sklearn.metrics import log_loss

from coldbelief.data.dataset import Dataset
from coldbelief.data.splits import Split, train_split, with_validation
from coldbelief.errors import DivergenceError
from coldbelief.samplers.names import opened
from coldbelief.studies.fitting import hash_names
from coldbelief.studies.holdout import usable
from coldbelief.studies.predictions import head_inputs, head_of
from coldbelief.studies.recipe import Recipe
from coldbelief.studies.search import N_TRIALS, Axis, Found, Settings, search
from coldbelief.studies.study import Study
from coldbelief.studies.trials import Outcome, TrialRunner

AXES = (Axis("learning_rate", 0.004), Axis("weight_decay", 0.03))


def tune(
    data: Dataset, recipe: Recipe, test_fold: int | None, checkpoint: Path | None = None
) -> tuple[Found, list[int]]:
    """What was found, and hashes of the groups that chose it. For survival, the C-index stands in for accuracy."""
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
        found = search(AXES, lambda settings, number: (settings, number), runner)
    return found, hash_names(study.data.rows["group"][split.used].unique()).tolist()


def _score(study: Study, split: Split, checkpoint: Path | None, trial: tuple[Settings, int]) -> Outcome:
    settings, number = trial
    model = study.estimator(study.recipe.seed + number, **settings)
    try:
        study.fit(model, split, checkpoint and checkpoint / f"fit-{number}")
    except DivergenceError:
        return {"accuracy": 0.0}
    X, y, _, covariates = study.cases(split.rows("validation"), model)
    if study.data.is_survival:
        return {"accuracy": float(np.nan_to_num(head_of(model).score(head_inputs(model, X, covariates)[0], y)))}
    probabilities = model.predict_proba(X)
    accuracy = np.mean(model.classes_[probabilities.argmax(axis=1)] == y)
    return {"accuracy": float(accuracy), "loss": log_loss(y, probabilities, labels=model.classes_)}
