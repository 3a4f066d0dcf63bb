"""One model and its baselines, fitted on one split, and what they predict."""

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd

from coldbelief.data.dataset import Dataset
from coldbelief.data.splits import Split, sample_with_every_class
from coldbelief.errors import UnusableImageError
from coldbelief.estimators.conv import ConvDBNClassifier
from coldbelief.labels import positive_class
from coldbelief.learning.images import ImageStore
from coldbelief.studies.baseline import MAX_ROWS, LinearBaseline, plain_features
from coldbelief.studies.cox_baselines import CoxBaseline, fit_cox_baselines
from coldbelief.studies.inputs import Inputs
from coldbelief.studies.predictions import Timeline, at_times, class_table, combine, head_inputs, head_of, tabulate
from coldbelief.studies.study import Study, pools_tiles
from coldbelief.studies.trials import Outcome, TrialRunner

SCORED = "test"
_IMAGES_A_PART = 256


class Predicted(NamedTuple):
    """Frames with the same rows: what is known of each, the model's table, and each baseline's."""

    facts: pd.DataFrame
    table: pd.DataFrame
    baselines: dict[str, pd.DataFrame]

    def take(self, positions: Any) -> "Predicted":
        tables = {name: each.iloc[positions] for name, each in self.baselines.items()}
        return Predicted(self.facts.iloc[positions], self.table.iloc[positions], tables)

    @property
    def scored(self) -> "Predicted":
        return self.take(np.flatnonzero(self.facts["split"] == SCORED))

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Self:
        baselines = {name: pd.concat([part.baselines[name] for part in parts]) for name in parts[0].baselines}
        return cls(pd.concat([part.facts for part in parts]), pd.concat([part.table for part in parts]), baselines)


Levels = dict[str, Predicted]
"""Predictions for ``"inputs"``, and for ``"patients"`` and ``"nodules"`` where the data has them."""


@dataclass(frozen=True)
class Fitted:
    """``seen`` and ``seen_groups`` hold hashes of the inputs, and of the groups' names, that had a part in it.

    A model that is kept also has the ``fingerprints`` of those inputs, if they are images.
    """

    model: Any
    baselines: dict[str, LinearBaseline | CoxBaseline]
    seen: np.ndarray
    seen_groups: np.ndarray
    positive: str | None
    fingerprints: np.ndarray | None = None

    def predict(
        self, data: Dataset, inputs: Inputs, facts: pd.DataFrame, timeline: Timeline, checkpoint: Path | None = None
    ) -> Levels:
        """``facts`` are some of the data's rows, each with its ``split``."""
        rows = facts.index.to_numpy()
        levels = {"inputs": self._predicted(data, inputs.take(rows), facts, timeline, checkpoint)}
        for name, keys in _levels(data).items():
            members = list(facts.reset_index(drop=True).groupby(keys, sort=False).indices.values())
            if not members:
                continue
            # One input that the model has seen spoils the whole patient, and one without tissue does not.
            ranks = facts["split"].map({"seen": 0, "no_tissue": 2}).fillna(1).to_numpy()
            firsts = facts.iloc[[each[ranks[each].argmin()] for each in members]]
            if pools_tiles(self.model, data, inputs):
                together = inputs.take_together([rows[each] for each in members])
                levels[name] = self._predicted(data, together, firsts, timeline)
            else:
                _, table, baselines = levels["inputs"]
                others = {each: combine(own, members, self.model, False) for each, own in baselines.items()}
                levels[name] = Predicted(firsts, combine(table, members, self.model), others)
        return levels

    def _predicted(
        self, data: Dataset, X: Any, facts: pd.DataFrame, timeline: Timeline, checkpoint: Path | None = None
    ) -> Predicted:
        covariates = None if data.covariates is None else data.covariates.loc[facts.index]
        baselines = {}
        for name, baseline in self.baselines.items():
            if isinstance(baseline, CoxBaseline):
                (inputs, tissue, _), head = head_inputs(self.model, X, covariates), head_of(self.model)
                survival = at_times("survival_", timeline.horizons, baseline.survival(head, inputs, timeline.horizons))
                table = pd.DataFrame({"risk": baseline.risk(head, inputs), **survival}, np.flatnonzero(tissue))
                baselines[name] = table.reindex(range(len(X)))
            elif (plain := plain_features(self.model, X)) is not None:
                probabilities = np.concatenate([baseline.predict_proba(chunk) for chunk in plain.chunks])
                baselines[name] = class_table(self.model, probabilities, own_threshold=False)
        if isinstance(self.model, ConvDBNClassifier) and isinstance(X, ImageStore):
            return Predicted(facts, _tabulate_in_parts(self.model, X, checkpoint), baselines)
        return Predicted(facts, tabulate(self.model, X, covariates, timeline), baselines)


def _tabulate_in_parts(model: ConvDBNClassifier, images: ImageStore, checkpoint: Path | None) -> pd.DataFrame:
    """So that an interrupted command keeps them. Other models are quick, or have the cache of tiles."""

    def part(rows: range) -> Outcome:
        try:
            return tabulate(model, images.subset(np.array(rows)), None, Timeline()).to_dict("list")
        except UnusableImageError as error:
            raise UnusableImageError(rows[error.index], error.problem) from None

    depends_on = model.scorer_.digest, model.threshold_, model.classes_.tolist(), images.digests.tobytes().hex()
    runner = TrialRunner(part, hashlib.sha256(repr(depends_on).encode()).hexdigest(), checkpoint, spreads=False)
    parts = [range(len(images))[start : start + _IMAGES_A_PART] for start in range(0, len(images), _IMAGES_A_PART)]
    return pd.concat(map(pd.DataFrame, runner.run("Predicting", parts)), ignore_index=True)


def _levels(data: Dataset) -> dict[str, list[str]]:
    """The columns that gather rows into patients, if each has one outcome and some have several rows, and nodules."""
    by_group, levels = data.rows.groupby("group")["label"], {}
    if data.grouped_by and by_group.size().max() > 1 and by_group.nunique().max() == 1:
        levels["patients"] = ["group"]
    if "nodule" in data.rows and data.rows["nodule"].notna().all():
        levels["nodules"] = ["nodule", "label", *(["group"] if data.grouped_by else [])]
    return levels


def hash_names(names: Iterable[str]) -> np.ndarray:
    digests = (hashlib.sha256(name.encode(errors="replace")).digest()[:8] for name in names)
    return np.frombuffer(b"".join(digests), np.int64)


def fit_split(study: Study, split: Split, seed: int, checkpoint: Path | None) -> Fitted:
    data, inputs, used = study.data, study.inputs, split.used
    classes = np.unique(data.rows["label"].to_numpy(str)).tolist()
    positive = None if data.is_survival else positive_class(classes, study.recipe.positive)
    model = study.fit(study.estimator(seed), split, checkpoint)
    groups = hash_names(data.rows["group"][used].unique() if data.grouped_by else [])
    baselines = _fit_baselines(study, model, split, seed)
    return Fitted(model, baselines, inputs.digests[used & inputs.recognisable], groups, positive)


def _fit_baselines(study: Study, model: Any, split: Split, seed: int) -> dict[str, Any]:
    if study.data.is_survival:
        X, y, _, covariates = study.cases(split.rows("train"), model)
        return fit_cox_baselines(head_of(model), head_inputs(model, X, covariates)[0], y)
    labels = study.data.rows["label"].to_numpy(str)
    sample = sample_with_every_class(split.rows("train"), labels, MAX_ROWS, np.random.default_rng(seed))
    arrays = []
    for rows in (sample, split.rows("validation")):
        X, y, *_ = study.cases(rows, model)
        plain = plain_features(model, X)
        assert plain
        arrays += [np.concatenate(list(plain.chunks)), np.searchsorted(model.classes_, y)]
    assert plain
    return {plain.name: LinearBaseline.fit(arrays[0], arrays[1], arrays[2], arrays[3], plain.inverse_penalties)}


def sides_of(study: Study, split: Split) -> np.ndarray:
    """Each row's part of the split, but ``seen`` for a test row that is a copy of one in training."""
    digests, rows = study.inputs.digests, study.data.rows
    seen = np.isin(digests, digests[split.used & study.inputs.recognisable])
    if "copy" in rows:
        seen |= rows["copy"].isin(rows["copy"][split.used]).to_numpy()
    return np.where((split.part == SCORED) & seen, "seen", split.part)
