"""Classification metrics, with intervals from a bootstrap over groups."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import Any

import numpy as np
import pandas as pd

from coldbelief.grouping import clusters_of
from coldbelief.metrics.intervals import estimates, resample_groups
from coldbelief.metrics.ranking import Ranking

HEADLINE = ("accuracy", "balanced_accuracy", "sensitivity", "specificity", "auc")
_MOST_CLASSES_FOR_PAIRS = 5

Draws = dict[tuple[str, ...], np.ndarray]
"""Each metric on the data itself, followed by its value on every resample."""


@dataclass(frozen=True)
class Scorer:
    """Scores predictions for some rows. All are scored on the same resamples, so differences are paired.

    With a ``positive`` class, sensitivity, specificity and AUC are its own. Otherwise they are means over
    the classes, each against the rest.
    """

    rows: pd.DataFrame
    classes: Sequence[str]
    positive: str | None
    seed: int

    def compare(
        self, model: np.ndarray, baselines: dict[str, np.ndarray], called: np.ndarray | None = None
    ) -> dict[str, Any]:
        """Compute the ``test``, ``baselines`` and ``differences`` of ``metrics.json`` from probabilities.

        ``called`` holds the model's classes by number, if they are not simply the likeliest.
        """
        called = model.argmax(axis=1) if called is None else called
        draws = self._draws(model, called)
        others = {name: self._draws(each, each.argmax(axis=1)) for name, each in baselines.items()}
        return {
            "test": self._summary(model, called, draws),
            "baselines": {
                name: self._summary(each, each.argmax(axis=1), others[name]) for name, each in baselines.items()
            },
            "differences": {
                name: estimates({metric: draws[metric,] - other[metric,] for metric in HEADLINE})
                for name, other in others.items()
            },
        }

    @property
    def truth(self) -> np.ndarray:
        return pd.Index(self.classes).get_indexer(self.rows["label"])

    def _summary(self, probabilities: np.ndarray, called: np.ndarray, draws: Draws) -> dict[str, Any]:
        truth, n_classes = self.truth, len(self.classes)
        confusion = np.bincount(truth * n_classes + called, minlength=n_classes**2)
        summary = {
            **self._headline(draws),
            "log_loss": float(-np.log(probabilities[np.arange(len(truth)), truth].clip(1e-15)).mean()),
            "confusion": confusion.reshape(n_classes, n_classes).tolist(),
            "by_class": {
                name: {
                    "n": int((truth == index).sum()),
                    **estimates({metric: draws[metric, name] for metric in HEADLINE[2:]}),
                }
                for index, name in enumerate(self.classes)
            },
            "pairs": [{"classes": key[1:], **estimates({"auc": draws[key]})} for key in draws if len(key) == 3],
        }
        if "magnification" in self.rows:
            summary["by_magnification"] = {}
            for level in sorted(set(self.rows["magnification"]), key=lambda text: (len(text), text)):
                chosen = (self.rows["magnification"] == level).to_numpy()
                part = Scorer(self.rows[chosen], self.classes, self.positive, self.seed)
                summary["by_magnification"][level] = part._headline(part._draws(probabilities[chosen], called[chosen]))
        return summary

    def _headline(self, draws: Draws) -> dict[str, Any]:
        counts = {"n": len(self.rows), "n_groups": self.rows["group"].nunique()}
        return {**estimates({metric: draws[metric,] for metric in HEADLINE}), **counts}

    def _draws(self, probabilities: np.ndarray, calls: np.ndarray) -> Draws:
        truth, n_classes = self.truth, len(self.classes)
        actual, called = (np.eye(n_classes)[labels].T for labels in (truth, calls))
        curves: dict[tuple[str, ...], Ranking] = {
            ("auc", name): Ranking(probabilities[:, index], truth == index, truth != index)
            for index, name in enumerate(self.classes)
        }
        if 2 < n_classes <= _MOST_CLASSES_FOR_PAIRS:
            logs = np.log(probabilities.clip(1e-300))
            for first, second in combinations(range(n_classes), 2):
                key = "auc", self.classes[first], self.classes[second]
                curves[key] = Ranking(logs[:, first] - logs[:, second], truth == first, truth == second)
        present = [name for index, name in enumerate(self.classes) if (truth == index).any()]

        chunks = []
        for counts in resample_groups(clusters_of(self.rows), self.seed):
            total, members, hits = counts.sum(axis=0), actual @ counts, (actual * called) @ counts
            with np.errstate(invalid="ignore"):
                chunk = {key: ranking.auc(counts) for key, ranking in curves.items()}
                false_alarms = (called @ counts - hits) / (total - members)
                for index, name in enumerate(self.classes):
                    chunk["sensitivity", name] = hits[index] / members[index]
                    chunk["specificity", name] = 1 - false_alarms[index]
            chunk["accuracy",] = hits.sum(axis=0) / total
            chunk["balanced_accuracy",] = np.mean([chunk["sensitivity", name] for name in present], axis=0)
            for metric in HEADLINE[2:]:
                chunk[metric,] = np.mean(
                    [chunk[metric, name] for name in ([self.positive] if self.positive else present)], axis=0
                )
            chunks.append(chunk)
        return {key: np.concatenate([chunk[key] for chunk in chunks]) for key in chunks[0]}
