"""Training on one split, and scoring a trained model on other data."""

from pathlib import Path

import numpy as np

from coldbelief.data.columns import listed, spelling_key
from coldbelief.data.dataset import Dataset
from coldbelief.data.splits import train_split, with_few_labels
from coldbelief.errors import InputError
from coldbelief.studies.fitting import Fitted, fit_split
from coldbelief.studies.inputs import inputs_for_model, inputs_for_training
from coldbelief.studies.metrics import positive_class
from coldbelief.studies.recipe import Recipe
from coldbelief.studies.results import Result, assemble


def train_and_test(
    data: Dataset, recipe: Recipe, test_fold: int | None = None, checkpoint: Path | None = None
) -> tuple[Result, Fitted]:
    split = train_split(data, test_fold, recipe.seed)
    if recipe.labelled_groups is not None:
        split = with_few_labels(data, split, recipe.labelled_groups, recipe.seed)
    labels = data.rows["label"].to_numpy(str)
    positive = positive_class(np.unique(labels).tolist(), recipe.positive)
    inputs = inputs_for_training(data, recipe)
    fitted = fit_split(inputs, labels, split, recipe, recipe.seed, checkpoint)
    result = assemble(
        "Training", data, inputs, data.rows.assign(split=split.part),
        fitted.predict(inputs, np.arange(len(labels))), fitted.predict_baselines(inputs, split.rows("test")),
        [fitted.model], split=split.description, positive=positive, seed=recipe.seed,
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
    positive = positive_class(classes, positive)
    inputs = inputs_for_model(data, fitted.model)
    seen = data.rows["group"].isin(data.rows["group"][np.isin(inputs.digests, fitted.seen)]).to_numpy()
    if seen.all():
        raise InputError(f"The model was trained on everything in {data.source}, so a score would mean nothing.")
    left_out = (
        f", except {seen.sum()} that the model was trained on or that share a group with one" if seen.any() else ""
    )
    return assemble(
        "Evaluation", data, inputs, data.rows.assign(label=labels, split=np.where(seen, "seen", "test")),
        fitted.predict(inputs, np.arange(len(labels))), fitted.predict_baselines(inputs, np.flatnonzero(~seen)),
        [fitted.model], split=f"every {inputs.unit} for testing{left_out}", positive=positive, seed=seed,
    )  # fmt: skip
