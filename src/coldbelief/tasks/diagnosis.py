"""Diagnosis: assigning each case to one of several classes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd
from scipy.special import softmax

from coldbelief.data.dataset import Dataset
from coldbelief.data.splits import Split, sample_with_every_class
from coldbelief.data.tables.columns import listed
from coldbelief.errors import InputError
from coldbelief.estimators.conv import ConvDBNClassifier
from coldbelief.estimators.dbn import DBNClassifier
from coldbelief.estimators.protocols import Classifier, ModelInputs, Predictor
from coldbelief.labels import UNLABELLED, background_class, backgrounds_among, positive_class, spelling_key
from coldbelief.learning.pooling import PoolingRule
from coldbelief.metrics.classification import Scorer
from coldbelief.metrics.measures import ACCURACY, BALANCED_ACCURACY
from coldbelief.needs import ImageFormat
from coldbelief.sequences import Cases, SlideLike
from coldbelief.status import OK
from coldbelief.tasks.linear_baseline import MAX_ROWS, LinearBaseline, penalties_for
from coldbelief.tasks.merging import merge_table, scored_names
from coldbelief.tasks.predicted import Levels, Predicted
from coldbelief.tasks.recipe import Recipe
from coldbelief.tasks.task import Examples, Task, TileReading, with_status


@dataclass(frozen=True)
class Diagnosis(Task[Classifier, LinearBaseline]):
    """Its table has ``status,prediction,p_<class>...,reason``.

    Of two classes, sensitivity is about the ``positive`` one. ``merged`` is as `scored_names` gives it, if any
    classes are scored as one.
    """

    positive: str | None = None
    merged: dict[str, str] | None = None

    name = "diagnosis"
    measure = ACCURACY
    headline = BALANCED_ACCURACY
    baseline_type = LinearBaseline
    pools_images = False
    target_options = "labels, not --time and --event"

    @classmethod
    def for_training(cls, data: Dataset, recipe: Recipe) -> Self:
        recipe.refuse(("horizons",), "classes")
        recipe.refuse(("merge",), "training")
        classes = np.unique(data.rows["label"].to_numpy(str)).tolist()
        background_class(classes, recipe.positive, recipe.asked_background)  # refuses an unknown name at once
        return cls(positive_class(classes, recipe.positive, recipe.asked_background))

    @classmethod
    def for_evaluation(cls, model: Classifier, data: Dataset, recipe: Recipe) -> tuple[Self, Dataset]:
        classes, given = class_names(model), data.rows["label"]
        names = scored_names(classes, given.unique().tolist(), recipe.merge or ())
        labels = given.map(spelling_key).map(dict.fromkeys(UNLABELLED if data.partly_labelled else (), "") | names)
        if labels.isna().any():
            unknown = given[labels.isna()].unique().tolist()
            raise InputError(
                f"{data.source} has labels that the model lacks: {listed(unknown)}. It knows {listed(classes)}. "
                "In evaluate, --merge NAME=CLASS,CLASS scores several classes as one label."
            )
        scored = sorted({names[spelling_key(name)] for name in classes}) if recipe.merge else classes
        background = "auto" if model.background_ is None else names[spelling_key(str(model.background_))]
        positive = recipe.positive and names.get(spelling_key(recipe.positive), recipe.positive)
        task = cls(positive_class(scored, positive, background), names if recipe.merge else None)
        return task, replace(data, rows=data.rows.assign(label=labels))

    @classmethod
    def for_prediction(cls, model: Classifier, horizons: Sequence[float] | None) -> Self:
        return cls()

    def stored_options(self) -> dict[str, Any]:
        return {"positive": self.positive}

    def estimator(self, data: Dataset, recipe: Recipe, seed: int, image_format: ImageFormat | None) -> Predictor:
        if image_format is None or recipe.encoder:
            return super().estimator(data, recipe, seed, image_format)
        chosen = {name: getattr(recipe, name) for name in ("stain", "pooling", "positive", "sensitivity")}
        chosen |= {"n_filters": recipe.layers, "window": data.window, "spacing": data.spacing}
        settings = recipe.settings(seed, **chosen, **recipe.fine_tuning)
        return ConvDBNClassifier(image_size=image_format.size, background=recipe.asked_background, **settings)

    def dense_model(self, data: Dataset, settings: dict[str, Any]) -> DBNClassifier:
        return DBNClassifier(**settings)

    def targets(self, rows: pd.DataFrame) -> np.ndarray:
        return rows["label"].to_numpy(str)

    def fit(self, model: Classifier, split: Split, examples: Callable[[np.ndarray], Examples], **options: Any) -> None:
        training, validation = examples(split.rows("train")), examples(split.rows("validation"))
        model.fit(training.X, training.y, X_val=validation.X, y_val=validation.y, **options)

    def adapt(self, model: Classifier, examples: Examples, unlabelled: ModelInputs | None) -> Classifier:
        labels = model.classes_[pd.Index(class_names(model)).get_indexer(examples.y)]
        return super().adapt(model, examples._replace(y=labels), unlabelled)

    def fit_baselines(
        self, model: Classifier, data: Dataset, split: Split, examples: Callable[[np.ndarray], Examples], seed: int
    ) -> dict[str, LinearBaseline]:
        def describe(rows: np.ndarray) -> tuple[str, np.ndarray, np.ndarray]:
            X, y, _ = examples(rows)
            plain = model.plain_features(X)
            assert plain
            return plain.name, np.concatenate(list(plain.chunks)), np.searchsorted(model.classes_, y)

        rng = np.random.default_rng(seed)
        sample = sample_with_every_class(split.rows("train"), self.targets(data.rows), MAX_ROWS, rng)
        name, features, labels = describe(sample)
        _, held, held_labels = describe(split.rows("validation"))
        return {name: LinearBaseline.fit(features, labels, held, held_labels, penalties_for(name))}

    def validate(self, model: Classifier, examples: Examples) -> dict[str, float]:
        from sklearn.metrics import log_loss

        probabilities, _ = model.examine(examples.X)
        accuracy = np.mean(model.classes_[probabilities.argmax(axis=1)] == examples.y)
        return {"accuracy": float(accuracy), "loss": log_loss(examples.y, probabilities, labels=model.classes_)}

    def tabulate(self, model: Classifier, X: ModelInputs) -> pd.DataFrame:
        probabilities, reason = model.examine(X)
        return with_status(_class_table(model, probabilities, of_baseline=False), reason)

    def blank_table(self, model: Classifier) -> pd.DataFrame:
        table = _class_table(model, np.empty((0, len(model.classes_))), of_baseline=False)
        return with_status(table, np.empty(0, object))

    def tabulate_baseline(self, baseline: LinearBaseline, model: Classifier, X: ModelInputs) -> pd.DataFrame | None:
        plain = model.plain_features(X)
        if plain is None:
            return None
        probabilities = np.concatenate([baseline.predict_proba(chunk) for chunk in plain.chunks])
        return _class_table(model, probabilities, of_baseline=True)

    def with_verdicts(self, model: Classifier, numbers: pd.DataFrame, of_baseline: bool) -> pd.DataFrame:
        return _class_table(model, probabilities_of(numbers), of_baseline)

    def pooling_rule(self, model: Classifier) -> PoolingRule:
        return model.pooling_rule_

    def read_tiles(self, model: Classifier, slide: SlideLike, evidence: np.ndarray) -> TileReading:
        classes = np.array(class_names(model))
        probabilities = softmax(evidence, axis=1)
        measurements = _probability_columns(model, probabilities)
        names = classes[probabilities.argmax(axis=1)]
        if model.background_ is not None:
            is_background = backgrounds_among(model.classes_.tolist(), model.background_)
            meaning = f"probability that it is not {' or '.join(classes[is_background])}"
            return TileReading(1 - probabilities[:, is_background].sum(axis=1), names, measurements, meaning)
        slide_probabilities, _ = model.examine(Cases.of([slide]))
        shown = classes[slide_probabilities[0].argmax()]
        return TileReading(measurements[f"p_{shown}"], names, measurements, f"probability of {shown}")

    def score(self, data: Dataset, levels: Levels, models: Sequence[Classifier], seed: int) -> dict[str, Any]:
        scores = {name: self._compare(level.scored, seed) for name, level in levels.items() if len(level.scored.facts)}
        thresholds = [model.threshold_ for model in models if model.threshold_ is not None]
        metrics = scores.pop("inputs") | scores
        metrics |= {"classes": _classes_in(levels["inputs"].table), "positive": self.positive, "thresholds": thresholds}
        if len(models) > 1:
            metrics["folds"] = _accuracy_by_fold(levels["inputs"].scored)
        return metrics

    def score_alone(self, predicted: Predicted, seed: int) -> dict[str, Any]:
        return self._compare(predicted._replace(baselines={}), seed)["test"]

    def coverage(self, predicted: Predicted) -> dict[str, Any]:
        """Also give the shares of all cases that have the status ok and are ``right``, or are ``wrong``."""
        facts, table, _ = predicted
        is_ok = (table["status"] == OK).to_numpy()
        is_right = table["prediction"].to_numpy() == facts["label"].to_numpy()
        by_class = pd.Series(is_ok & is_right).groupby(facts["label"].to_numpy()).mean()
        return super().coverage(predicted) | {
            "right": float(np.mean(is_ok & is_right)),
            "wrong": float(np.mean(is_ok & ~is_right)),
            "right_by_class": by_class.to_dict(),
            "balanced_right": float(by_class.mean()),
        }

    def as_scored(self, levels: Levels) -> Levels:
        if (names := self.merged) is None:
            return levels
        merged = {}
        for level, (facts, table, baselines) in levels.items():
            others = {name: merge_table(each, names) for name, each in baselines.items()}
            merged[level] = Predicted(facts, merge_table(table, names), others)
        return merged

    def _compare(self, level: Predicted, seed: int) -> dict[str, Any]:
        classes = _classes_in(level.table)
        baselines = {name: probabilities_of(table) for name, table in level.baselines.items()}
        called = pd.Index(classes).get_indexer(level.table["prediction"])
        scorer = Scorer(level.facts, classes, self.positive, seed)
        return scorer.compare(probabilities_of(level.table), baselines, called)


def class_names(model: Classifier) -> list[str]:
    return [str(name) for name in model.classes_]


def probabilities_of(table: pd.DataFrame) -> np.ndarray:
    return table.filter(regex="^p_").to_numpy(float)


def _classes_in(table: pd.DataFrame) -> list[str]:
    return [column.removeprefix("p_") for column in table.filter(regex="^p_")]


def _probability_columns(model: Classifier, probabilities: np.ndarray) -> dict[str, np.ndarray]:
    return {f"p_{name}": column for name, column in zip(model.classes_, probabilities.T, strict=True)}


def _class_table(model: Classifier, probabilities: np.ndarray, of_baseline: bool) -> pd.DataFrame:
    """The model's threshold was chosen for its own probabilities, so a baseline calls its likeliest class."""
    called = model.classes_[probabilities.argmax(axis=1)] if of_baseline else model.call(probabilities)
    prediction = np.where(np.isnan(probabilities[:, 0]), "", called.astype(str))
    return pd.DataFrame({"prediction": prediction, **_probability_columns(model, probabilities)})


def _accuracy_by_fold(scored: Predicted) -> list[dict[str, Any]]:
    is_right = scored.table["prediction"].to_numpy() == scored.facts["label"]
    rows = scored.facts.assign(repeat=scored.facts.get("repeat", 0), right=is_right)
    accuracies = rows.groupby(["repeat", "fold"])["right"].mean().to_dict()
    return [{"repeat": repeat, "fold": fold, "accuracy": value} for (repeat, fold), value in accuracies.items()]
