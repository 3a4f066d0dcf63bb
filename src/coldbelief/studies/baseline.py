"""The plain model that stands beside every result: logistic regression on simple features."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
from scipy.special import log_softmax, softmax

from coldbelief.estimators.conv import ConvDBNClassifier
from coldbelief.estimators.tiles import TileDBN
from coldbelief.learning.calibration import calibrate
from coldbelief.learning.images import ImageStore, as_fractions
from coldbelief.learning.linear import regress
from coldbelief.learning.readout import colour_histogram
from coldbelief.learning.threads import parallel_map, reproducible_threads
from coldbelief.learning.views import centre

MAX_ROWS = 20_000
_ROWS_AT_ONCE = 2048
_ANY_PENALTY = (0.001, 0.01, 0.1, 1.0)
# Histograms are always the same kind of feature, and a choice on few validation groups only weakens them.
_HISTOGRAM_PENALTY = (0.1,)
_CENTRAL_SIDE = 32


@dataclass(frozen=True)
class LinearBaseline:
    """``weights`` has shape (classes, features), and acts on features as they come."""

    weights: np.ndarray
    bias: np.ndarray

    @classmethod
    def fit(
        cls,
        features: np.ndarray,
        labels: np.ndarray,
        held: np.ndarray,
        held_labels: np.ndarray,
        inverse_penalties: Sequence[float],
    ) -> Self:
        """Standardised, with the penalty chosen and the probabilities calibrated on the validation rows."""
        candidates = []
        for inverse_penalty in inverse_penalties:
            fitted = regress(features, labels, inverse_penalty).numpy()
            raw = cls(fitted[:, :-1], fitted[:, -1])
            (sharpness,) = calibrate(raw.logits(held)[:, None], held_labels, np.ones(1))
            candidates.append(cls(raw.weights * sharpness, raw.bias * sharpness))
        rows = np.arange(len(held_labels))
        return max(candidates, key=lambda each: log_softmax(each.logits(held), axis=1)[rows, held_labels].sum())

    def logits(self, features: np.ndarray) -> np.ndarray:
        return np.einsum("rf,cf->rc", features, self.weights) + self.bias

    def predict_proba(self, features: np.ndarray) -> np.ndarray:
        return softmax(self.logits(features), axis=1)


class PlainFeatures(NamedTuple):
    name: str
    chunks: Iterator[np.ndarray]
    inverse_penalties: Sequence[float] = _ANY_PENALTY


def plain_features(model: Any, X: Any) -> PlainFeatures | None:
    """What the baseline beside this model sees of its inputs. A model of single tiles has none for slides."""
    starts = range(0, len(X), _ROWS_AT_ONCE)
    if not hasattr(model, "image_format_"):
        chunks = (X.iloc[start : start + _ROWS_AT_ONCE].to_numpy() for start in starts)
        return PlainFeatures(
            "logistic_regression", (((each - model.mean_) / model.scale_).astype(np.float32) for each in chunks)
        )
    if not isinstance(X, ImageStore) and not getattr(model, "takes_bags_", False):
        return None
    if isinstance(model, TileDBN):
        inputs, tissue, _ = model.prepare(X)
        features = np.full((len(X), model.n_embedding_), np.nan, np.float32)
        if tissue.any():
            features[tissue] = (inputs.means() if model.takes_bags_ else inputs)[:, : model.n_embedding_]
        return PlainFeatures("mean_tile" if model.takes_bags_ else "linear_probe", iter([features]))
    assert isinstance(model, ConvDBNClassifier)
    network = model.scorer_.network

    def describe(row: int) -> np.ndarray:
        fractions = as_fractions(X[row])
        histogram = colour_histogram(fractions, *network.levels.tolist())
        if not network.keeps_position:
            return histogram
        return np.r_[histogram, centre(fractions, min(_CENTRAL_SIDE, network.crop))[::2, ::2].ravel()]

    def chunk(start: int) -> np.ndarray:
        with reproducible_threads():
            return np.stack(list(parallel_map(describe, range(len(X))[start : start + _ROWS_AT_ONCE])))

    if network.keeps_position:
        return PlainFeatures("central_pixels", map(chunk, starts))
    name = "colour_histogram" if model.image_format_.channels == 3 else "grey_histogram"
    return PlainFeatures(name, map(chunk, starts), _HISTOGRAM_PENALTY)
