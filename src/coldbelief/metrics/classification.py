"""Classification metrics, with intervals from a bootstrap over groups."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations
from typing import Any

import numpy as np
import pandas as pd

from coldbelief.grouping import clusters_of
from coldbelief.metrics.intervals import Support, differences, estimates, resample_groups, support_of, weakest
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
        self,
        model: np.ndarray,
        baselines: dict[str, np.ndarray],
        called: np.ndarray | None = None,
        baselines_called: dict[str, np.ndarray] | None = None,
    ) -> dict[str, Any]:
        """Compute the ``test``, ``baselines`` and ``differences`` of ``metrics.json`` from probabilities.

        ``called`` holds the model's classes by number, if they are not simply the likeliest, and
        ``baselines_called`` the baselines'.
        """
        called = model.argmax(axis=1) if called is None else called
        draws = self._draws(model, called)
        calls = baselines_called or {name: each.argmax(axis=1) for name, each in baselines.items()}
        others = {name: self._draws(each, calls[name]) for name, each in baselines.items()}
        gaps = {}
        for name, other in others.items():
            are_same = np.array_equal(model, baselines[name]) and np.array_equal(called, calls[name])
            gaps[name] = differences(_named(draws), _named(other), _named(self._supports), are_same)
        return {
            "test": self._summary(model, called, draws),
            "baselines": {name: self._summary(each, calls[name], others[name]) for name, each in baselines.items()},
            "differences": gaps,
        }

    @property
    def truth(self) -> np.ndarray:
        return pd.Index(self.classes).get_indexer(self.rows["label"])

    @property
    def _pairs(self) -> list[tuple[int, int]]:
        """The pairs of classes that get an AUC of their own."""
        n_classes = len(self.classes)
        return list(combinations(range(n_classes), 2)) if 2 < n_classes <= _MOST_CLASSES_FOR_PAIRS else []

    @cached_property
    def _supports(self) -> dict[tuple[str, ...], Support]:
        """The support of each metric, under the key that its draws have."""
        groups = pd.factorize(clusters_of(self.rows))[0]
        truth = self.truth
        members = {name: truth == index for index, name in enumerate(self.classes)}
        supports: dict[tuple[str, ...], Support] = {}
        for name, is_member in members.items():
            supports["sensitivity", name] = support_of(groups, is_member)
            supports["specificity", name] = support_of(groups, ~is_member)
            supports["auc", name] = weakest([supports["sensitivity", name], supports["specificity", name]])
        for pair in self._pairs:
            names = [self.classes[index] for index in pair]
            supports["auc", *names] = weakest([supports["sensitivity", name] for name in names])
        averaged = [self.positive] if self.positive else [name for name in members if members[name].any()]
        supports["accuracy",] = support_of(groups, np.ones(len(groups)))
        supports["balanced_accuracy",] = support_of(groups, *members.values())
        supports["sensitivity",] = support_of(groups, *(members[name] for name in averaged))
        supports["specificity",] = support_of(groups, *(~members[name] for name in averaged))
        supports["auc",] = weakest([supports["auc", name] for name in averaged])
        return supports

    def _estimates(self, draws: Draws, *classes: str) -> dict[str, Any]:
        """Estimate the metrics of one class, of a pair, or else of all."""
        return estimates(_named(draws, *classes), _named(self._supports, *classes))

    def _summary(self, probabilities: np.ndarray, called: np.ndarray, draws: Draws) -> dict[str, Any]:
        truth, n_classes = self.truth, len(self.classes)
        confusion = np.bincount(truth * n_classes + called, minlength=n_classes**2)
        summary = {
            **self._headline(draws),
            "log_loss": float(-np.log(probabilities[np.arange(len(truth)), truth].clip(1e-15)).mean()),
            "confusion": confusion.reshape(n_classes, n_classes).tolist(),
            "by_class": {
                name: {"n": int((truth == index).sum()), **self._estimates(draws, name)}
                for index, name in enumerate(self.classes)
            },
            "pairs": [{"classes": key[1:], **self._estimates(draws, *key[1:])} for key in draws if len(key) == 3],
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
        return {**self._estimates(draws), **counts}

    def _draws(self, probabilities: np.ndarray, calls: np.ndarray) -> Draws:
        truth, n_classes = self.truth, len(self.classes)
        actual, called = (np.eye(n_classes)[labels].T for labels in (truth, calls))
        curves: dict[tuple[str, ...], Ranking] = {
            ("auc", name): Ranking(probabilities[:, index], truth == index, truth != index)
            for index, name in enumerate(self.classes)
        }
        for first, second in self._pairs:
            logs = np.log(probabilities[:, [first, second]].clip(1e-300))
            key = "auc", self.classes[first], self.classes[second]
            curves[key] = Ranking(logs[:, 0] - logs[:, 1], truth == first, truth == second)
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


def _named(by_key: dict[tuple[str, ...], Any], *classes: str) -> dict[str, Any]:
    """Pick what belongs to these classes, by the metric's name."""
    return {metric: by_key[metric, *classes] for metric in HEADLINE if (metric, *classes) in by_key}
