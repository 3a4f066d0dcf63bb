"""What the models of tiles share: a dense head, whose kind decides whether they diagnose or forecast."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy.special import softmax
from sklearn.base import clone, is_classifier
from sklearn.metrics import accuracy_score
from sklearn.utils import get_tags
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_is_fitted

from coldbelief.errors import InputError
from coldbelief.estimators.dbn import DBNClassifier
from coldbelief.estimators.dbn_survival import DBNSurvival, c_index
from coldbelief.estimators.protocols import Forecast, Regressors
from coldbelief.estimators.stack import Stack, known_labels
from coldbelief.imaging.tile_features import Verdicts
from coldbelief.learning.bags import Bags, means_of
from coldbelief.learning.familiarity.correction import Correction
from coldbelief.learning.familiarity.laboratories import Laboratories
from coldbelief.sequences import Cases
from coldbelief.status import Assessment, status_for


class Prepared(NamedTuple):
    """``inputs`` is what the head takes, for the cases that have any ``tissue``."""

    inputs: np.ndarray | Bags
    tissue: np.ndarray
    status: np.ndarray


def classifies(model: "TileModel") -> bool:
    return is_classifier(model.head)


def forecasts(model: "TileModel") -> bool:
    return not classifies(model)


class TileModel(Stack):
    """A subclass turns cases into the head's inputs, and judges whether they are familiar."""

    _LATER_SETTINGS = ("head",)
    head: Any
    head_: Any
    background_: Any

    @abstractmethod
    def _read(self, cases: Cases) -> tuple[np.ndarray | Bags, np.ndarray, Verdicts]:
        """Return the head's inputs for the cases that have tissue, a mask of those, and the verdicts on all."""

    @property
    @abstractmethod
    def _laboratories(self) -> Laboratories: ...

    def prepare(self, X: Any, covariates: Any = None) -> Prepared:
        """Return the head's inputs, for its other methods, and each case's status as in `ConvDBNClassifier.assess`."""
        check_is_fitted(self)
        inputs, tissue, verdicts = self._read(Cases.of(X, covariates))
        return Prepared(inputs, tissue, status_for(verdicts.reason))

    def transform(self, X: Any) -> np.ndarray:
        """Return the mean activity of the head's last hidden layer over each case's tiles, or NaN without tissue."""
        inputs, tissue, _ = self.prepare(X)
        features = np.full((len(tissue), self.head_.n_features_out_), np.nan)
        if tissue.any():
            features[tissue] = self.head_.transform(inputs)
        return features

    def predict(self, X: Any, covariates: Any = None) -> np.ndarray:
        """Return classes or risks. A case without tissue is refused; `assess` and `prepare` report it instead."""
        if classifies(self):
            probabilities = self.predict_proba(X)
            require_tissue(~np.isnan(probabilities[:, 0]))
            return self.call(probabilities)
        risk = self.forecast(X, [], covariates).risk
        require_tissue(~np.isnan(risk))
        return risk

    def score(self, X: Any, y: Any, covariates: Any = None) -> float:
        """Return the accuracy of a classifier, or the C-index of a survival model."""
        if classifies(self):
            return float(accuracy_score(y, self.predict(X)))
        return c_index(self.predict(X, covariates), y)

    @available_if(classifies)
    def examine(self, X: Any) -> Assessment:
        """Return the ``probabilities``, each case's ``status``, and the ``reason`` for any that is not ``"ok"``."""
        check_is_fitted(self)
        return self._examine(Cases.of(X))

    @available_if(classifies)
    def assess(self, X: Any) -> tuple[np.ndarray, np.ndarray]:
        """Return the probabilities and each case's status, as `ConvDBNClassifier.assess` does."""
        found = self.examine(X)
        return found.probabilities, found.status

    @available_if(classifies)
    def predict_proba(self, X: Any) -> np.ndarray:
        return self.examine(X).probabilities

    @available_if(classifies)
    def call(self, probabilities: np.ndarray) -> np.ndarray:
        """Choose the class that `predict` gives for each row of probabilities."""
        return self.head_.call(probabilities)

    @available_if(forecasts)
    def forecast(self, X: Any, times: Sequence[float], covariates: Any = None) -> Forecast:
        """Return each case's risks and chances of survival, with NaN for a case without tissue."""
        check_is_fitted(self)
        inputs, tissue, verdicts = self._read(Cases.of(X, covariates))
        risk, feature_risk = np.full((2, len(tissue)), np.nan)
        survival = np.full((len(tissue), len(times)), np.nan)
        if tissue.any():
            found = self.head_.forecast(inputs, times)
            corrected = self._corrected(found.risk[:, None], inputs, verdicts.laboratory[tissue])
            _, risk[tissue], feature_risk[tissue], survival[tissue] = found.with_risk(corrected[:, 0])
        return Forecast(verdicts.reason, risk, feature_risk, survival)

    @available_if(forecasts)
    def regressors(self, X: Any) -> Regressors:
        """Return the mean features and the covariates as the head's linear parts see them."""
        inputs, tissue, _ = self.prepare(X)
        return self.head_.regressors(inputs)._replace(usable=tissue)

    @available_if(forecasts)
    def unknown_levels(self, covariates: pd.DataFrame) -> dict[str, list[str]]:
        return self.head_.unknown_levels(covariates)

    @property
    def task(self) -> str:
        return self.head.task

    @property
    def classes_(self) -> np.ndarray:
        return self.head_.classes_

    @property
    def threshold_(self) -> float | None:
        return self.head_.threshold_

    @property
    def times_(self) -> np.ndarray:
        return self.head_.times_

    @property
    def risk_cut_(self) -> float:
        return self.head_.risk_cut_

    @property
    def feature_spread_(self) -> float:
        return self.head_.feature_spread_

    @property
    def uses_networks_(self) -> bool:
        return self.head_.uses_networks_

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "head_")

    def __sklearn_tags__(self) -> Any:
        tags, head_tags = super().__sklearn_tags__(), get_tags(self.head)
        tags.estimator_type, tags.classifier_tags = head_tags.estimator_type, head_tags.classifier_tags
        tags.target_tags.required = True
        tags.input_tags.two_d_array, tags.input_tags.three_d_array = False, True
        return tags

    def _seeded_head(self, seed: int) -> DBNClassifier | DBNSurvival:
        head = clone(self.head)
        return head.set_params(random_state=seed if head.random_state is None else head.random_state)

    def _examine(self, cases: Cases) -> Assessment:
        inputs, tissue, verdicts = self._read(cases)
        probabilities = np.full((len(cases), len(self.classes_)), np.nan)
        if tissue.any():
            logits = self._corrected(self._logits(inputs), inputs, verdicts.laboratory[tissue])
            probabilities[tissue] = softmax(logits, axis=1)
        is_cleared = self.call(probabilities) == self.background_
        return Assessment(probabilities, np.where(is_cleared, verdicts.reason_if_cleared, verdicts.reason))

    def _logits(self, inputs: np.ndarray | Bags) -> np.ndarray:
        return log_probabilities(self.head_, inputs)

    def _correction(self, inputs: np.ndarray | Bags, y: Any, groups: np.ndarray) -> Correction:
        """Fit the change that the model's outputs need in the laboratory of these labelled cases."""
        if forecasts(self):
            return self.head_.recalibration(inputs, y)
        labels = known_labels(self.classes_, y, len(inputs))
        return Correction.of_logits(self._logits(inputs), means_of(inputs), labels, groups)

    def _corrected(self, outputs: np.ndarray, inputs: np.ndarray | Bags, laboratory: np.ndarray) -> np.ndarray:
        return self._laboratories.corrected(outputs, lambda: means_of(inputs), laboratory)

    def _settings(self) -> dict[str, Any]:
        head = {"estimator": type(self.head).__name__, "settings": self.head._settings()}
        return super()._settings() | {"head": head}


def log_probabilities(head: DBNClassifier, inputs: np.ndarray | Bags) -> np.ndarray:
    return np.log(head.predict_proba(inputs).clip(1e-300))


def require_tissue(has_any: np.ndarray) -> None:
    if not has_any.all():
        raise InputError(f"No tissue was found in case {has_any.argmin()}.")
