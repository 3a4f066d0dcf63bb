"""Searching a classifier's settings on validation data. Test rows are never scored."""

import hashlib
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.metrics import log_loss

from coldbelief.data.dataset import Dataset
from coldbelief.data.splits import Split, train_split
from coldbelief.errors import DivergenceError
from coldbelief.samplers.names import opened
from coldbelief.studies.inputs import Inputs, inputs_for_training
from coldbelief.studies.recipe import Recipe
from coldbelief.studies.search import Axis, Found, Settings, search
from coldbelief.studies.trials import Outcome, TrialRunner

AXES = (Axis("learning_rate", 0.004), Axis("weight_decay", 0.03))


@dataclass
class _Scorer:
    data: Dataset
    split: Split
    recipe: Recipe

    @cached_property
    def inputs(self) -> Inputs:
        return inputs_for_training(self.data, self.recipe)

    def __getstate__(self) -> dict[str, Any]:
        """Another process is sent paths and not pixels."""
        return {name: value for name, value in vars(self).items() if name != "inputs"}

    def __call__(self, trial: tuple[Settings, int]) -> Outcome:
        settings, number = trial
        labels, train, held = (
            self.data.rows["label"].to_numpy(str),
            self.split.rows("train"),
            self.split.rows("validation"),
        )
        model = self.inputs.estimator(self.recipe, self.recipe.seed + number).set_params(**settings)
        try:
            model.fit(self.inputs.take(train), labels[train], X_val=self.inputs.take(held), y_val=labels[held])
        except DivergenceError:
            return {"accuracy": 0.0}
        probabilities = model.predict_proba(self.inputs.take(held))
        accuracy = np.mean(model.classes_[probabilities.argmax(axis=1)] == labels[held])
        return {"accuracy": float(accuracy), "loss": log_loss(labels[held], probabilities, labels=model.classes_)}


def tune(data: Dataset, recipe: Recipe, test_fold: int | None, n_jobs: int, checkpoint: Path | None = None) -> Found:
    recipe.check_jobs(n_jobs)
    scorer = _Scorer(data, train_split(data, test_fold, recipe.seed), recipe)
    description = repr((replace(recipe, chip_seconds=None), scorer.split.part.tolist(), list(data.rows["label"])))
    fingerprint = hashlib.sha256(description.encode() + scorer.inputs.digests.tobytes()).hexdigest()
    with opened(recipe.chosen_sampler):
        return search(
            AXES, lambda settings, number: (settings, number), TrialRunner(scorer, fingerprint, checkpoint, n_jobs)
        )
