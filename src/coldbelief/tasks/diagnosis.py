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
from coldbelief.labels import positive_class, spelling_key
from coldbelief.learning.pooling import PoolingRule
from coldbelief.metrics.classification import Scorer
from coldbelief.metrics.measures import ACCURACY, BALANCED_ACCURACY
from coldbelief.needs import ImageFormat
from coldbelief.sequences import Cases, SlideLike
from coldbelief.tasks.linear_baseline import MAX_ROWS, LinearBaseline, penalties_for
from coldbelief.tasks.predicted import Levels, Predicted
from coldbelief.tasks.recipe import Recipe
from coldbelief.tasks.task import Examples, Task, TileReading, with_status


@dataclass(frozen=True)
class Diagnosis(Task[Classifier, LinearBaseline]):
    """Its table has ``status,prediction,p_<class>...,reason``. Of two classes, sensitivity is the ``positive``'s."""

    positive: str | None = None

    name = "diagnosis"
    measure = ACCURACY
    headline = BALANCED_ACCURACY
    baseline_type = LinearBaseline
    pools_images = False
    target_options = "labels, not --time and --event"

    @classmethod
    def for_training(cls, data: Dataset, recipe: Recipe) -> Self:
        recipe.refuse(("horizons",), "classes")
        return cls(positive_class(np.unique(data.rows["label"].to_numpy(str)).tolist(), recipe.positive))

    @classmethod
    def for_evaluation(cls, model: Classifier, data: Dataset, recipe: Recipe) -> tuple[Self, Dataset]:
        classes = class_names(model)
        labels = data.rows["label"].map(spelling_key).map({spelling_key(name): name for name in classes})
        if labels.isna().any():
            unknown = data.rows["label"][labels.isna()].unique().tolist()
            raise InputError(
                f"{data.source} has labels that the model lacks: {listed(unknown)}. It knows {listed(classes)}."
            )
        return cls(positive_class(classes, recipe.positive)), replace(data, rows=data.rows.assign(label=labels))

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
        return ConvDBNClassifier(image_size=image_format.size, **recipe.settings(seed, **chosen, **recipe.fine_tuning))

    def dense_model(self, data: Dataset, settings: dict[str, Any]) -> DBNClassifier:
        return DBNClassifier(**settings)

    def targets(self, rows: pd.DataFrame) -> np.ndarray:
        return rows["label"].to_numpy(str)

    def fit(self, model: Classifier, split: Split, examples: Callable[[np.ndarray], Examples], **options: Any) -> None:
        training, validation = examples(split.rows("train")), examples(split.rows("validation"))
        model.fit(training.X, training.y, X_val=validation.X, y_val=validation.y, **options)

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
            values = 1 - measurements[f"p_{model.background_}"]
            return TileReading(values, names, measurements, f"probability that it is not {model.background_}")
        slide_probabilities, _ = model.examine(Cases.of([slide]))
        shown = classes[slide_probabilities[0].argmax()]
        return TileReading(measurements[f"p_{shown}"], names, measurements, f"probability of {shown}")

    def score(self, data: Dataset, levels: Levels, models: Sequence[Classifier], seed: int) -> dict[str, Any]:
        classes = class_names(models[0])

        def score_level(level: Predicted) -> dict[str, Any]:
            baselines = {name: probabilities_of(table) for name, table in level.baselines.items()}
            called = pd.Index(classes).get_indexer(level.table["prediction"])
            scorer = Scorer(level.facts, classes, self.positive, seed)
            return scorer.compare(probabilities_of(level.table), baselines, called)

        scores = {name: score_level(level.scored) for name, level in levels.items() if len(level.scored.facts)}
        thresholds = [model.threshold_ for model in models if model.threshold_ is not None]
        metrics = scores.pop("inputs") | scores
        metrics |= {"classes": classes, "positive": self.positive, "thresholds": thresholds}
        if len(models) > 1:
            metrics["folds"] = _accuracy_by_fold(levels["inputs"].scored)
        return metrics


def class_names(model: Classifier) -> list[str]:
    return [str(name) for name in model.classes_]


def probabilities_of(table: pd.DataFrame) -> np.ndarray:
    return table.filter(regex="^p_").to_numpy(float)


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
