"""What the commands need of a trained model, and what it returns to them.

``X`` is a data frame for a model of features, and `Cases` for a model of images or slides. Either form carries any
covariates with it.
"""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol, Self, TypeAlias

import numpy as np
import pandas as pd

from coldbelief.imaging.slide_reading import TileMap
from coldbelief.learning.pooling import PoolingRule
from coldbelief.needs import ImageFormat, Needs
from coldbelief.sequences import Cases, SlideLike
from coldbelief.status import Assessment

ModelInputs: TypeAlias = pd.DataFrame | Cases
ROWS_AT_ONCE = 2048


class PlainFeatures(NamedTuple):
    """The simple features that a classifier's baseline learns from, a few rows at a time, and its ``name``."""

    name: str
    chunks: Iterator[np.ndarray]


class Forecast(NamedTuple):
    """A prognosis for each case, with NaN where it has no tissue. ``survival`` has shape (cases, times).

    ``reason`` says why a case is declined, and is "" if it is not.
    """

    reason: np.ndarray
    risk: np.ndarray
    feature_risk: np.ndarray
    survival: np.ndarray

    def with_risk(self, risk: np.ndarray) -> "Forecast":
        """Change each case's risk, and its survival with it."""
        return self._replace(risk=risk, survival=self.survival ** np.exp(risk - self.risk)[:, None])


class Regressors(NamedTuple):
    """What a linear Cox model sees of the cases that are ``usable``.

    Those are the ``ranks`` of their features, and the ``design`` of their covariates with a ``penalty`` a column.
    """

    usable: np.ndarray
    ranks: np.ndarray
    design: np.ndarray
    penalty: np.ndarray


class Predictor(Protocol):
    """Any model that the commands can train and use."""

    @property
    def task(self) -> str:
        """The name of the module in `coldbelief.tasks` that it serves."""

    @property
    def needs_(self) -> Needs: ...

    @property
    def pretraining_(self) -> list[dict[str, Any]]: ...

    def fit(self, X: Any, y: Any, groups: Any = None, **options: Any) -> Self: ...

    def adapt(self, X: Any, y: Any, groups: Any = None, *, X_unlabelled: Any = None) -> Self:
        """Return a copy of the model that also knows the laboratory which these cases come from."""

    def transform(self, X: ModelInputs) -> np.ndarray:
        """Return the network's features of each case."""

    def set_params(self, **settings: Any) -> Self: ...

    def save(self, path: str | Path) -> None: ...

    def digest(self) -> str:
        """Hash everything that the model's answers depend on."""


class Classifier(Predictor, Protocol):
    @property
    def classes_(self) -> np.ndarray: ...

    background_: Any
    """The class that means that nothing was found, or None."""

    @property
    def pooling_rule_(self) -> PoolingRule:
        """The rule that turns the results of a patient's inputs into one."""

    @property
    def threshold_(self) -> float | None:
        """The probability from which the positive class is called. With None, the likeliest class is."""

    def examine(self, X: ModelInputs) -> Assessment:
        """Return each case's probabilities, and any reason why it is declined."""

    def call(self, probabilities: np.ndarray) -> np.ndarray:
        """Choose a class for each row of probabilities."""

    def plain_features(self, X: ModelInputs) -> PlainFeatures | None:
        """Describe the cases for the baseline. A model of single images has no such features for slides."""


class SurvivalModel(Predictor, Protocol):
    @property
    def times_(self) -> np.ndarray:
        """The times of the events in the training data."""

    @property
    def risk_cut_(self) -> float: ...

    @property
    def feature_spread_(self) -> float: ...

    @property
    def uses_networks_(self) -> bool:
        """Whether the networks earned a part in the risk, beside the ridge regression."""

    def forecast(self, X: ModelInputs, times: Sequence[float]) -> Forecast: ...

    def regressors(self, X: ModelInputs) -> Regressors: ...

    def unknown_levels(self, covariates: pd.DataFrame) -> dict[str, list[str]]:
        """List, by column, the categories that count as gaps because training saw few or none of them."""

    def score(self, X: ModelInputs, y: Any) -> float: ...


class ImageModel(Predictor, Protocol):
    """A predictor whose ``needs_`` have an image format."""

    image_format_: ImageFormat

    def map_tiles(self, slide: SlideLike) -> TileMap: ...

    def tile_features(self, slide: SlideLike) -> tuple[np.ndarray, np.ndarray]:
        """Return the corner of each tile of tissue, and its features."""
