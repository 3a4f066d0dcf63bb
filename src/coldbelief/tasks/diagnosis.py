"""Diagnosis: assigning each case to one of several classes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self, cast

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
from coldbelief.estimators.tiles.bag_dbn import BagDBN
from coldbelief.grouping import clusters_of
from coldbelief.labels import UNLABELLED, background_class, backgrounds_among, positive_class, spelling_key
from coldbelief.learning.pooling import PoolingRule
from coldbelief.metrics.classification import Scorer
from coldbelief.metrics.clinical_use import calibration_slope, decision_curve
from coldbelief.metrics.measures import ACCURACY, BALANCED_ACCURACY
from coldbelief.needs import ImageFormat
from coldbelief.sequences import Cases
from coldbelief.status import OK
from coldbelief.tasks.attention_baseline import ATTENTION_POOLING, AttentionClassifier
from coldbelief.tasks.linear_baseline import MAX_ROWS, LinearBaseline, penalties_for
from coldbelief.tasks.merging import merge_table, scored_names
from coldbelief.tasks.predicted import Levels, Predicted
from coldbelief.tasks.recipe import Recipe
from coldbelief.tasks.task import Examples, Task, TileReading, with_status

_MOST_CURVES = 6
Baseline = LinearBaseline | AttentionClassifier


@dataclass(frozen=True)
class Diagnosis(Task[Classifier, Baseline]):
    """Its table has ``status,prediction,p_<class>...,reason``.

    Of two classes, sensitivity is about the ``positive`` one. ``merged`` is as `scored_names` gives it, if any
    classes are scored as one.
    """

    positive: str | None = None
    merged: dict[str, str] | None = None

    name = "diagnosis"
    measure = ACCURACY
    headline = BALANCED_ACCURACY
    loss_title = "log loss"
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

    @classmethod
    def for_comparison(cls, first: dict[str, Any], second: dict[str, Any], recipe: Recipe) -> Self:
        classes = list(dict.fromkeys([*second["classes"], *first["classes"]]))
        names = scored_names(classes, [], recipe.merge or ())
        scored, others = (sorted({names[spelling_key(name)] for name in own["classes"]}) for own in (first, second))
        if scored != others:
            raise InputError(
                f"One run has the classes {listed(scored)} and the other {listed(others)}. "
                "--merge NAME=CLASS,CLASS scores several classes as one."
            )
        inherited = first["positive"] if first["positive"] in scored else None
        return cls(positive_class(scored, recipe.positive or inherited, "auto"), names)

    @staticmethod
    def baseline_type(name: str) -> type:
        return AttentionClassifier if name == ATTENTION_POOLING else LinearBaseline

    def stored_options(self) -> dict[str, Any]:
        return {"positive": self.positive}

    def estimator(self, data: Dataset, recipe: Recipe, seed: int, image_format: ImageFormat | None) -> Predictor:
        if image_format is None or recipe.encoder:
            return super().estimator(data, recipe, seed, image_format)
        chosen = {name: getattr(recipe, name) for name in ("stain", "pooling", "positive", "sensitivity")}
        chosen |= {"n_filters": recipe.layers, "window": data.window, "spacing": data.spacing}
        settings = recipe.settings(seed, **chosen, **recipe.fine_tuning)
        return ConvDBNClassifier(image_size=image_format.size, background=recipe.asked_background, **settings)

    def bag_settings(self, data: Dataset, recipe: Recipe) -> dict[str, Any]:
        """One layer did best on validation slides. Against a background, a few tiles must be able to decide."""
        classes = np.unique(self.targets(data.rows)).tolist()
        has_background = background_class(classes, recipe.positive, recipe.asked_background) is not None
        attention = "evidence" if has_background else "learned"
        return {"hidden_layer_sizes": (96,), "pretrain_updates": 100, "max_epochs": 20, "attention": attention}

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
    ) -> dict[str, Baseline]:
        def describe(rows: np.ndarray) -> tuple[str, np.ndarray, np.ndarray]:
            X, y, _ = examples(rows)
            plain = model.plain_features(X)
            assert plain
            return plain.name, np.concatenate(list(plain.chunks)), np.searchsorted(model.classes_, y)

        rng = np.random.default_rng(seed)
        sample = sample_with_every_class(split.rows("train"), self.targets(data.rows), MAX_ROWS, rng)
        name, features, labels = describe(sample)
        _, held, held_labels = describe(split.rows("validation"))
        baselines: dict[str, Baseline] = {
            name: LinearBaseline.fit(features, labels, held, held_labels, penalties_for(name))
        }
        if isinstance(model, BagDBN):
            bags, held_bags = (model.bags(examples(rows).X) for rows in (sample, split.rows("validation")))
            baselines[ATTENTION_POOLING] = AttentionClassifier.of_labels(bags, labels, held_bags, held_labels, seed)
        return baselines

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

    def tabulate_baseline(self, baseline: Baseline, model: Classifier, X: ModelInputs) -> pd.DataFrame | None:
        if isinstance(baseline, AttentionClassifier):
            return _class_table(model, baseline.predict_proba(cast(BagDBN, model).bags(X)), of_baseline=True)
        plain = model.plain_features(X)
        if plain is None:
            return None
        probabilities = np.concatenate([baseline.predict_proba(chunk) for chunk in plain.chunks])
        return _class_table(model, probabilities, of_baseline=True)

    def with_verdicts(self, model: Classifier, numbers: pd.DataFrame, of_baseline: bool) -> pd.DataFrame:
        return _class_table(model, probabilities_of(numbers), of_baseline)

    def pooling_rule(self, model: Classifier) -> PoolingRule:
        return model.pooling_rule_

    def read_tiles(self, model: Classifier, slide: Cases, evidence: np.ndarray) -> TileReading:
        classes = np.array(class_names(model))
        probabilities = softmax(evidence, axis=1)
        measurements = _probability_columns(model, probabilities)
        names = classes[probabilities.argmax(axis=1)]
        if model.background_ is not None:
            is_background = backgrounds_among(model.classes_.tolist(), model.background_)
            meaning = f"probability that it is not {' or '.join(classes[is_background])}"
            return TileReading(1 - probabilities[:, is_background].sum(axis=1), names, measurements, meaning)
        slide_probabilities, _ = model.examine(slide)
        shown = classes[slide_probabilities[0].argmax()]
        return TileReading(measurements[f"p_{shown}"], names, measurements, f"probability of {shown}")

    def score(self, data: Dataset, levels: Levels, models: Sequence[Classifier], seed: int) -> dict[str, Any]:
        scores = {name: self._compare(level.scored, seed) for name, level in levels.items() if len(level.scored.facts)}
        thresholds = [model.threshold_ for model in models if model.threshold_ is not None]
        metrics = scores.pop("inputs") | scores
        metrics |= {"classes": _classes_in(levels["inputs"].table), "positive": self.positive, "thresholds": thresholds}
        metrics |= self._usefulness(levels["inputs"].scored)
        if len(models) > 1:
            metrics["folds"] = _accuracy_by_fold(levels["inputs"].scored)
        return metrics

    def score_alone(self, predicted: Predicted, seed: int) -> dict[str, Any]:
        return self._compare(predicted._replace(baselines={}), seed)["test"]

    def score_pair(self, predicted: Predicted, seed: int) -> dict[str, Any]:
        return self._compare(predicted, seed) | {"classes": _classes_in(predicted.table), "positive": self.positive}

    def loss(self, facts: pd.DataFrame, table: pd.DataFrame) -> float:
        table = merge_table(table, self.merged) if self.merged else table
        truth = pd.Index(_classes_in(table)).get_indexer(facts["label"])
        return float(-np.log(probabilities_of(table)[np.arange(len(truth)), truth].clip(1e-15)).mean())

    def read_targets(self, rows: pd.DataFrame) -> pd.DataFrame:
        return rows[["label"]].map(lambda label: (self.merged or {}).get(spelling_key(label), label))

    def read_results(self, rows: pd.DataFrame) -> pd.DataFrame:
        return rows[["status", "prediction"]].join(rows.filter(regex="^p_").astype(float))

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
        calls = {name: pd.Index(classes).get_indexer(table["prediction"]) for name, table in level.baselines.items()}
        scorer = Scorer(level.facts, classes, self.positive, seed)
        return scorer.compare(probabilities_of(level.table), baselines, called, calls)

    def _usefulness(self, scored: Predicted) -> dict[str, Any]:
        """Give the positive class, or else each class against the rest, a calibration slope and a decision curve."""
        facts, table, baselines = scored
        classes = [self.positive] if self.positive else _classes_in(table)
        tables = {"model": table, **baselines}
        slopes, curves = {}, {}
        for name in classes:
            is_member = (facts["label"] == name).to_numpy()
            predicted = {key: own[f"p_{name}"].to_numpy(float) for key, own in tables.items()}
            slopes[name] = calibration_slope(predicted["model"], is_member, clusters_of(facts))
            if len(classes) <= _MOST_CURVES and 0 < is_member.sum() < len(is_member):
                curves[name] = decision_curve(predicted, partial(_share_among, is_member))
        return {"calibration_slopes": slopes, "decision_curves": curves}


def _share_among(is_member: np.ndarray, chosen: np.ndarray) -> float:
    return float(is_member[chosen].mean())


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
