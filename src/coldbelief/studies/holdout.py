"""Training on one split, and scoring a trained model on other data."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from coldbelief.data.columns import listed
from coldbelief.data.copies import copies_of
from coldbelief.data.dataset import Dataset
from coldbelief.data.splits import Split, train_split, with_copies_together, with_few_labels, without_empty
from coldbelief.errors import InputError
from coldbelief.labels import positive_class, spelling_key
from coldbelief.samplers.names import opened
from coldbelief.studies.fitting import Fitted, fit_split, hash_names, sides_of
from coldbelief.studies.inputs import inputs_for_model
from coldbelief.studies.needs import covariate_cautions, time_cautions
from coldbelief.studies.predictions import is_survival
from coldbelief.studies.recipe import Recipe
from coldbelief.studies.results import Result, assemble, timeline_of
from coldbelief.studies.study import Study, with_copies_grouped

_CHANCE_COPIES = 0.1


def train_and_test(
    data: Dataset,
    recipe: Recipe,
    test_fold: int | None = None,
    checkpoint: Path | None = None,
    tuned_on: Sequence[int] = (),
) -> tuple[Result, Fitted]:
    """``tuned_on`` has hashes of the groups that chose the recipe's settings."""
    train_split(data, test_fold, recipe.seed)  # refuses what it can before the images are read
    study = Study.of(data, recipe)
    data, inputs, timeline = study.data, study.inputs, timeline_of(data, recipe.horizons)
    split = usable(study, train_split(data, test_fold, recipe.seed), recipe.seed)
    if np.isin(hash_names(data.rows["group"].iloc[split.rows("test")].unique()), tuned_on).any():
        raise InputError("These settings were tuned on groups that would now be test data. Split as tune did.")
    with opened(recipe.chosen_sampler):
        fitted = fit_split(study, split, recipe.seed, checkpoint)
    levels = fitted.predict(data, inputs, data.rows.assign(split=sides_of(study, split)), timeline, checkpoint)
    result = assemble("Training", data, inputs, levels, [fitted], timeline, split=split.description, seed=recipe.seed)
    return result, for_keeping(study, fitted, split)


def usable(study: Study, split: Split, seed: int) -> Split:
    """Without slides that have no tissue, labels that the recipe hides, or training copies in validation."""
    if study.recipe.labelled_groups is not None:
        split = with_few_labels(study.data, split, study.recipe.labelled_groups, seed)
    return without_empty(study.data, with_copies_together(study.data, split, seed), study.inputs.empty)


def for_keeping(study: Study, fitted: Fitted, split: Split) -> Fitted:
    prints = study.inputs.fingerprints
    return fitted if prints is None else replace(fitted, fingerprints=prints[split.used])


def evaluate(data: Dataset, fitted: Fitted, recipe: Recipe, checkpoint: Path | None = None) -> Result:
    """Inputs that the model has seen, their near-copies, and the rest of their groups are predicted but not scored."""
    if data.is_survival != is_survival(fitted.model):
        needs = "labels, not --time and --event" if data.is_survival else "--time and --event"
        raise InputError(f"To be scored, this model needs {needs}.")
    if not data.is_survival:
        classes = [str(name) for name in fitted.model.classes_]
        data = replace(data, rows=data.rows.assign(label=_known_labels(data, classes)))
        fitted = replace(fitted, positive=positive_class(classes, recipe.positive or fitted.positive))
    inputs, timeline = inputs_for_model(data, fitted.model), timeline_of(data, recipe.horizons)
    data = with_copies_grouped(replace(data, rows=data.rows.drop(columns=["fold", "split"], errors="ignore")), inputs)
    seen, groups = np.isin(inputs.digests, fitted.seen), data.rows["group"]
    # Patches of air or of flat tissue are alike in every patient, so a few of those say nothing about the rest.
    are_patches = hasattr(fitted.model, "scorer_") and fitted.model.scorer_.network.keeps_position
    if fitted.fingerprints is not None and not (are_patches and data.grouped_by) and inputs.fingerprints is not None:
        seen |= copies_of(inputs.fingerprints, fitted.fingerprints)
    seen |= (pd.Series(seen).groupby(groups).transform("mean") > _CHANCE_COPIES * are_patches).to_numpy()
    facts = data.rows.assign(split=np.where(inputs.empty, "no_tissue", np.where(seen, "seen", "test")))
    result = assemble(
        "Evaluation", data, inputs, fitted.predict(data, inputs, facts, timeline, checkpoint), [fitted], timeline,
        split=f"every {inputs.unit} that is new to the model for testing", seed=recipe.seed,
    )  # fmt: skip
    result.metrics["cautions"] += covariate_cautions(fitted.model, data.covariates)
    if data.is_survival:
        result.metrics["cautions"] += time_cautions(fitted.model, timeline.horizons, data.rows["time"].max())
    if not len(fitted.seen):
        result.metrics["cautions"].append(
            "The model has no record of its training inputs that could tell them from these. If any are here, "
            "these results are too good."
        )
    # Two cohorts may well both number their patients from 1, so a shared name alone proves nothing.
    if n_namesakes := np.isin(hash_names(groups[~seen].unique()), fitted.seen_groups).sum():
        result.metrics["cautions"].append(
            f"{n_namesakes} scored groups have the names of groups in training. If they are the same patients, "
            "these results are too good."
        )
    return result


def _known_labels(data: Dataset, classes: list[str]) -> np.ndarray:
    labels = data.rows["label"].map(spelling_key).map({spelling_key(name): name for name in classes})
    if labels.isna().any():
        unknown = data.rows["label"][labels.isna()].unique().tolist()
        raise InputError(
            f"{data.source} has labels that the model lacks: {listed(unknown)}. It knows {listed(classes)}."
        )
    return labels.to_numpy()
