"""A data set's inputs, ready for a model and for its baseline."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import pandas as pd

from coldbelief.data.dataset import Dataset
from coldbelief.errors import InputError, UnusableImageError
from coldbelief.estimators.conv import ConvDBNClassifier
from coldbelief.estimators.dbn import DBNClassifier
from coldbelief.learning.images import ImageFormat, ImageStore, as_fractions
from coldbelief.learning.readout import colour_histogram
from coldbelief.learning.threads import parallel_map, reproducible_threads
from coldbelief.studies.recipe import Recipe


class ImageInputs:
    """Making one decodes every image, so a bad file is found before any training."""

    unit = "image"
    recognisable = True
    # Histograms are always the same kind of feature, and a choice on few validation groups only weakens them.
    baseline_penalties = (0.1,)

    def __init__(self, images: Any, image_format: ImageFormat) -> None:
        self._store = ImageStore(images, image_format)
        self.digests = self._store.digests
        self.baseline_name = "colour_histogram" if image_format.channels == 3 else "grey_histogram"

    def take(self, rows: np.ndarray) -> Any:
        return self._store.subset(rows)

    def estimator(self, recipe: Recipe, seed: int) -> Any:
        return ConvDBNClassifier(image_size=self._store.format.size, **recipe.settings("n_filters", seed))

    def baseline_features(self, rows: np.ndarray, model: Any) -> np.ndarray:
        levels = model.scorer_.network.levels.tolist()
        with reproducible_threads():
            return np.stack(
                list(parallel_map(lambda row: colour_histogram(as_fractions(self._store[row]), *levels), rows))
            )

    def picture(self, row: int, model: Any) -> np.ndarray | None:
        """As the model saw it, from 0 to 1."""
        low, high = model.scorer_.network.levels.tolist()
        return ((as_fractions(self._store[row]) - low) / (high - low)).clip(0, 1)


class FeatureInputs:
    unit = "row"
    baseline_penalties = (0.001, 0.01, 0.1, 1.0)
    baseline_name = "logistic_regression"

    def __init__(self, features: pd.DataFrame) -> None:
        self._features = features
        hashes = (hashlib.sha256(row.astype(np.float32)).digest()[:8] for row in features.to_numpy())
        self.digests = np.frombuffer(b"".join(hashes), np.int64)
        # With a few coarse features, different patients have equal rows, and equal rows prove nothing.
        self.recognisable = len(np.unique(self.digests)) > 0.99 * len(features)

    def take(self, rows: np.ndarray) -> Any:
        return self._features.iloc[rows]

    def estimator(self, recipe: Recipe, seed: int) -> Any:
        return DBNClassifier(**recipe.settings("hidden_layer_sizes", seed))

    def baseline_features(self, rows: np.ndarray, model: Any) -> np.ndarray:
        return ((self._features.to_numpy()[rows] - model.mean_) / model.scale_).astype(np.float32)

    def picture(self, row: int, model: Any) -> np.ndarray | None:
        return None


Inputs = ImageInputs | FeatureInputs


def inputs_for_training(data: Dataset, recipe: Recipe) -> Inputs:
    if not data.holds_images:
        return FeatureInputs(data.inputs)
    with _naming_images(data):
        return ImageInputs(data.inputs, ImageFormat.survey(data.inputs, recipe.image_size))


def inputs_for_model(data: Dataset, model: Any) -> Inputs:
    if data.holds_images != isinstance(model, ConvDBNClassifier):
        wanted = "features" if data.holds_images else "images"
        raise InputError(f"The model takes {wanted}, which {data.source} does not hold.")
    with _naming_images(data):
        return ImageInputs(data.inputs, model.image_format_) if data.holds_images else FeatureInputs(data.inputs)


@contextmanager
def _naming_images(data: Dataset) -> Iterator[None]:
    try:
        yield
    except UnusableImageError as error:
        raise InputError(error.naming(data.inputs.describe(error.index))) from error
