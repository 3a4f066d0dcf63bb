"""The lung experiment that the paper set up and never ran."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

from coldbelief.data.dataset import Dataset
from coldbelief.data.splits import train_split
from coldbelief.errors import InputError
from coldbelief.estimators.dbn import DBNClassifier
from coldbelief.imaging.formatting import as_floats
from coldbelief.labels import background_class
from coldbelief.metrics.classification import Scorer
from coldbelief.sequences import Images
from coldbelief.studies.fitting import fit_split, sides_of
from coldbelief.studies.study import Study
from coldbelief.tasks.diagnosis import probabilities_of
from coldbelief.tasks.recipe import Recipe

PER_CLASS = 72


def choose_images(data: Dataset) -> Dataset:
    """One image from each of 72 benign and 72 cancer groups, with the cancers spread over their kinds."""
    rows = data.rows.sample(frac=1, random_state=0).drop_duplicates("group")
    rows = rows.iloc[np.argsort(rows.groupby("label").cumcount().to_numpy(), kind="stable")]
    rows = (
        rows.assign(
            label=np.where(rows["label"] == background_class(rows["label"].unique().tolist()), "benign", "cancer")
        )
        .groupby("label")
        .head(PER_CLASS)
    )
    if not data.holds_images or len(rows) < 2 * PER_CLASS:
        raise InputError(
            f"The lung experiment needs images of {PER_CLASS} benign and {PER_CLASS} other groups in {data.source}."
        )
    images = Images.of([data.images[index] for index in rows.index])
    return replace(
        data, inputs=images, rows=rows.drop(columns=["fold", "split"], errors="ignore").reset_index(drop=True)
    )


def lung_experiment(data: Dataset, recipe: Recipe, checkpoint: Path | None) -> dict[str, Any]:
    """The convolutional DBN, beside the colour baseline and the paper's network on 6x6 grey pixels."""
    study = Study.of(data, recipe)
    data, inputs = study.data, study.inputs
    split = train_split(data, None, recipe.seed)
    split = replace(split, part=sides_of(study, split))
    train, held, test = (split.rows(part) for part in ("train", "validation", "test"))
    fitted, labels = fit_split(study, split, recipe.seed, checkpoint), data.rows["label"].to_numpy(str)

    images = Images.of(inputs.images)
    greys = (torch.tensor(as_floats(images[row])).mean(2)[None] for row in range(len(images)))
    coarse = torch.cat([torch.nn.functional.adaptive_avg_pool2d(grey, 6) for grey in greys]).numpy()
    turned = [np.rot90(side, turns, (1, 2)) for side in (coarse[train], coarse[train, ::-1]) for turns in range(4)]
    small = DBNClassifier((36, 36), random_state=recipe.seed).fit(
        np.reshape(turned, (-1, 36)), np.tile(labels[train], 8), X_val=coarse[held].reshape(-1, 36), y_val=labels[held]
    )
    predicted = fitted.predict(study.task, data, inputs, data.rows.iloc[test].assign(split="test"))["inputs"]
    baselines = {
        **{name: probabilities_of(table) for name, table in predicted.baselines.items()},
        "dbn_on_6x6_grey": small.predict_proba(coarse[test].reshape(-1, 36)),
    }
    scores = Scorer(data.rows.iloc[test], ["benign", "cancer"], "cancer", recipe.seed).compare(
        probabilities_of(predicted.table), baselines
    )
    return {**scores, "data": data.source.resolve().name, "sizes": pd.Series(split.part).value_counts().to_dict()}
