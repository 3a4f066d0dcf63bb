"""One model and its baseline, fitted on one split."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from coldbelief.data.dataset import Dataset
from coldbelief.data.splits import Split, sample_with_every_class
from coldbelief.labels import positive_class
from coldbelief.studies.baseline import MAX_ROWS, LinearBaseline
from coldbelief.studies.inputs import Inputs
from coldbelief.studies.recipe import Recipe

_ROWS_AT_ONCE = 2048


@dataclass(frozen=True)
class Fitted:
    """``seen`` and ``seen_groups`` hold hashes of the inputs, and of the groups' names, that had a part in it."""

    model: Any
    baseline: LinearBaseline | None
    seen: np.ndarray
    seen_groups: np.ndarray
    positive: str | None

    def has_seen(self, inputs: Inputs, rows: np.ndarray) -> np.ndarray:
        return np.isin(inputs.digests[rows], self.seen)

    def predict(self, inputs: Inputs, rows: np.ndarray) -> np.ndarray:
        return self.model.predict_proba(inputs.take(rows))

    def predict_baselines(self, inputs: Inputs, rows: np.ndarray) -> dict[str, np.ndarray]:
        if self.baseline is None:
            return {}
        chunks = np.array_split(rows, -(-len(rows) // _ROWS_AT_ONCE))
        probabilities = [self.baseline.predict_proba(inputs.baseline_features(chunk, self.model)) for chunk in chunks]
        return {inputs.baseline_name: np.concatenate(probabilities)}


def hash_names(names: Iterable[str]) -> np.ndarray:
    digests = (hashlib.sha256(name.encode(errors="replace")).digest()[:8] for name in names)
    return np.frombuffer(b"".join(digests), np.int64)


def fit_split(
    data: Dataset, inputs: Inputs, split: Split, recipe: Recipe, seed: int, checkpoint: Path | None
) -> Fitted:
    """Test rows play no part."""
    labels, used = data.rows["label"].to_numpy(str), split.part != "test"
    positive = positive_class(np.unique(labels).tolist(), recipe.positive)
    train, held, unlabelled = (split.rows(part) for part in ("train", "validation", "unlabelled"))
    model = inputs.estimator(recipe, seed).fit(
        inputs.take(train),
        labels[train],
        X_val=inputs.take(held),
        y_val=labels[held],
        X_unlabelled=inputs.take(unlabelled) if len(unlabelled) else None,
        checkpoint=checkpoint,
    )
    codes = np.searchsorted(model.classes_, labels)
    sample = sample_with_every_class(train, codes, MAX_ROWS, np.random.default_rng(seed))
    features, held_features = (inputs.baseline_features(rows, model) for rows in (sample, held))
    baseline = LinearBaseline.fit(features, codes[sample], held_features, codes[held], inputs.baseline_penalties)
    groups = hash_names(data.rows["group"][used].unique() if data.grouped_by else [])
    return Fitted(model, baseline, inputs.digests[used & inputs.recognisable], groups, positive)
