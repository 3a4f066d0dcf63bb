"""A data set and a recipe, with the inputs that every fit of a study shares."""

import uuid
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd

from coldbelief.data.copies import find_copies
from coldbelief.data.dataset import Dataset
from coldbelief.data.splits import Split, check_trainable
from coldbelief.estimators.tiles import TileDBN
from coldbelief.studies.inputs import Inputs, estimator_for, inputs_for_training
from coldbelief.studies.recipe import Recipe


@dataclass
class Study:
    """Another process is sent paths and not pixels, and reads the inputs for itself, once."""

    data: Dataset
    recipe: Recipe
    _inputs: Inputs | None
    _name: str

    @classmethod
    def of(cls, data: Dataset, recipe: Recipe) -> Self:
        """Reads the inputs. Where no groups were given, copies of an image become one."""
        check_trainable(data)
        recipe.chosen_sampler  # noqa: B018 (a wrong chip is refused before the images are read)
        inputs = inputs_for_training(data, recipe)
        return cls(with_copies_grouped(data, inputs), recipe, inputs, uuid.uuid4().hex)

    @property
    def inputs(self) -> Inputs:
        if self._inputs is None:
            kept = _kept_for(self._name)
            self._inputs = kept[0] if kept else inputs_for_training(self.data, self.recipe)
            kept[:] = [self._inputs]
        return self._inputs

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_inputs": None}

    def estimator(self, seed: int, **changes: Any) -> Any:
        """Unfitted. ``changes`` are to the recipe's fine-tuning."""
        model = estimator_for(self.data, self.inputs, self.recipe, seed)
        getattr(model, "head", model).set_params(**changes)
        return model

    def fit(self, model: Any, split: Split, checkpoint: Path | None) -> Any:
        """Test rows play no part."""
        (X, y, groups, covariates), more = self.cases(split.rows("train"), model), {}
        if not self.data.is_survival:
            more["X_val"], more["y_val"], *_ = self.cases(split.rows("validation"), model)
        if isinstance(model, TileDBN):
            more |= {"covariates": covariates, "positive": self.recipe.positive}
        if len(unlabelled := split.rows("unlabelled")):
            more["X_unlabelled"] = self.inputs.take(unlabelled)
        return model.fit(X, y, groups if self.data.is_survival else None, checkpoint=checkpoint, **more)

    def cases(self, rows: np.ndarray, model: Any) -> tuple[Any, Any, np.ndarray, pd.DataFrame | None]:
        """Inputs, targets, groups and covariates. Where tiles are pooled, a case is a patient's inputs of a label."""
        facts = self.data.rows.iloc[rows]
        if pools_tiles(model, self.data, self.inputs):
            members = [rows[each] for each in facts.groupby(["group", "label"], sort=False).indices.values()]
            X, facts = self.inputs.take_together(members), self.data.rows.iloc[[each[0] for each in members]]
        else:
            X = self.inputs.take(rows)
        y = facts[["time", "event"]] if self.data.is_survival else facts["label"].to_numpy(str)
        covariates = None if self.data.covariates is None else self.data.covariates.loc[facts.index]
        return X, y, facts["group"].to_numpy(str), covariates


@lru_cache(maxsize=1)
def _kept_for(study: str) -> list[Inputs]:
    return []


def pools_tiles(model: Any, data: Dataset, inputs: Inputs) -> bool:
    return inputs.unit == "slide" or (isinstance(model, TileDBN) and data.is_survival)


def with_copies_grouped(data: Dataset, inputs: Inputs) -> Dataset:
    """``rows`` gains ``copy``, which is equal for copies. They share a group, unless a given split parts them.

    Groups that were only guessed stay, unless most images have a copy in another.
    """
    is_settled = data.independent or (data.grouped_by and not data.groups_guessed)
    if is_settled or (data.is_survival and not data.holds_images):
        return data
    prints = inputs.fingerprints
    equal = np.where(inputs.recognisable, pd.factorize(inputs.digests)[0], -1 - np.arange(len(data.rows)))
    rows = data.rows.assign(copy=equal if prints is None else find_copies(prints))
    sizes = rows["copy"].value_counts()
    copies = {"inputs": int(sizes[sizes > 1].sum()), "sets": int((sizes > 1).sum()), "largest": int(sizes.max())}
    if data.grouped_by and (rows.groupby("copy")["group"].transform("nunique") > 1).mean() <= 0.5:
        return replace(data, rows=rows, copies=copies)
    sides = [name for name in ("fold", "split", "block") if name in rows]
    rows["group"] = rows.groupby(["copy", *sides])["path"].transform("first")
    return replace(data, rows=rows, grouped_by=None, copies=copies)
