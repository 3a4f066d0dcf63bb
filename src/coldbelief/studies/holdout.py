"""Training on one split, and scoring a trained model on other data."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from coldbelief.data.columns import listed, spelling_key
from coldbelief.data.dataset import Dataset
from coldbelief.data.splits import train_split, with_few_labels
from coldbelief.errors import InputError
from coldbelief.labels import positive_class
from coldbelief.studies.fitting import Fitted, fit_split, hash_names
from coldbelief.studies.inputs import inputs_for_model, inputs_for_training
from coldbelief.studies.recipe import Recipe
from coldbelief.studies.results import Result, assemble


def train_and_test(
    data: Dataset, recipe: Recipe, test_fold: int | None = None, checkpoint: Path | None = None
) -> tuple[Result, Fitted]:
    split = train_split(data, test_fold, recipe.seed)
    if recipe.labelled_groups is not None:
        split = with_few_labels(data, split, recipe.labelled_groups, recipe.seed)
    inputs, everything = inputs_for_training(data, recipe), np.arange(len(data.rows))
    fitted = fit_split(data, inputs, split, recipe, recipe.seed, checkpoint)
    part = np.where((split.part == "test") & fitted.has_seen(inputs, everything), "seen", split.part)
    result = assemble(
        "Training", data, inputs, data.rows.assign(split=part), fitted.predict(inputs, everything),
        fitted.predict_baselines(inputs, everything), [fitted], split=split.description, seed=recipe.seed,
    )  # fmt: skip
    return result, fitted


def evaluate(data: Dataset, fitted: Fitted, positive: str | None, seed: int) -> Result:
    """Inputs that the model has seen, and the rest of their groups, are predicted but not scored."""
    classes = [str(name) for name in fitted.model.classes_]
    labels = data.rows["label"].map(spelling_key).map({spelling_key(name): name for name in classes})
    if labels.isna().any():
        unknown = data.rows["label"][labels.isna()].unique().tolist()
        raise InputError(
            f"{data.source} has labels that the model lacks: {listed(unknown)}. It knows {listed(classes)}."
        )
    fitted = replace(fitted, positive=positive_class(classes, positive or fitted.positive))
    inputs, everything, groups = inputs_for_model(data, fitted.model), np.arange(len(labels)), data.rows["group"]
    seen = groups.isin(groups[fitted.has_seen(inputs, everything)]).to_numpy()
    result = assemble(
        "Evaluation", data, inputs, data.rows.assign(label=labels, split=np.where(seen, "seen", "test")),
        fitted.predict(inputs, everything), fitted.predict_baselines(inputs, everything), [fitted],
        split=f"every {inputs.unit} that is new to the model for testing", seed=seed,
    )  # fmt: skip
    # Two cohorts may well both number their patients from 1, so a shared name alone proves nothing.
    if n_namesakes := np.isin(hash_names(groups[~seen].unique()), fitted.seen_groups).sum():
        result.metrics["cautions"].append(
            f"{n_namesakes} scored groups have the names of groups in training. If they are the same patients, "
            "these results are too good."
        )
    return result
