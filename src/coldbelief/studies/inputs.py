"""A data set's inputs, ready for a model and for its baseline."""

from typing import Any

import numpy as np

from coldbelief.estimators.conv import ConvDBNClassifier
from coldbelief.learning.images import ImageFormat, ImageStore, as_fractions
from coldbelief.learning.readout import colour_histogram
from coldbelief.learning.threads import parallel_map, reproducible_threads
from coldbelief.studies.recipe import Recipe


class ImageInputs:
    """Making one decodes every image, so a bad file is found before any training."""

    unit = "image"

    def __init__(self, images: Any, image_format: ImageFormat) -> None:
        self._store = ImageStore(images, image_format)
        self.digests = self._store.digests
        self.baseline_name = "colour_histogram" if image_format.channels == 3 else "grey_histogram"

    def take(self, rows: np.ndarray) -> Any:
        return self._store.subset(rows)

    def estimator(self, recipe: Recipe, seed: int) -> Any:
        return ConvDBNClassifier(image_size=self._store.format.size, **recipe.settings("n_filters", seed))

    def baseline_features(self, rows: np.ndarray, model: Any) -> np.ndarray:
        levels = model.readout_.pixel_range.tolist()
        with reproducible_threads():
            return np.stack(list(parallel_map(lambda row: colour_histogram(as_fractions(self._store[row]), *levels), rows)))

    def picture(self, row: int, model: Any) -> np.ndarray | None:
        """As the model saw it, from 0 to 1."""
        low, high = model.readout_.pixel_range.tolist()
        return ((as_fractions(self._store[row]) - low) / (high - low)).clip(0, 1)


Inputs = ImageInputs


def inputs_for_training(inputs: Any, recipe: Recipe) -> Inputs:
    return ImageInputs(inputs, ImageFormat.survey(inputs, recipe.image_size))


def inputs_for_model(inputs: Any, model: Any) -> Inputs:
    return ImageInputs(inputs, model.image_format_)
