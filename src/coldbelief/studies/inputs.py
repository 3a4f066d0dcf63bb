"""A data set's inputs, checked and ready for the kind of model that suits them."""

import hashlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
import pandas as pd

from coldbelief.data.copies import fingerprint
from coldbelief.data.dataset import Dataset
from coldbelief.data.scales import Pictures
from coldbelief.data.slides import Slide
from coldbelief.errors import InputError, UnusableImageError
from coldbelief.estimators.conv import ConvDBNClassifier
from coldbelief.estimators.conv_stack import MAX_FILTERS
from coldbelief.estimators.dbn import DBNClassifier
from coldbelief.estimators.dense_stack import MAX_UNITS
from coldbelief.estimators.stack import check_sizes
from coldbelief.estimators.survival import DBNSurvival
from coldbelief.estimators.tiles import TileDBN
from coldbelief.learning.images import ImageFormat, ImageStore, as_fractions
from coldbelief.learning.slide_reading import open_tiles
from coldbelief.learning.threads import parallel_map, reproducible_threads
from coldbelief.parallel import spread
from coldbelief.progress import track
from coldbelief.studies.recipe import Recipe

_COMPARED_COLUMNS, _FINE_STEPS = 1000, 4


class Inputs:
    """``digests`` has a hash of each input, which proves a copy where it is ``recognisable``.

    ``empty`` marks slides without tissue.
    """

    unit: str
    digests: np.ndarray
    recognisable: np.ndarray | bool = True

    def take(self, rows: np.ndarray) -> Any:
        raise NotImplementedError

    def take_together(self, members: Sequence[np.ndarray]) -> Any:
        """Each array of rows as one case."""
        raise NotImplementedError

    @property
    def empty(self) -> np.ndarray:
        return np.zeros(len(self.digests), bool)

    @property
    def fingerprints(self) -> np.ndarray | None:
        """What tells a near-copy, for the inputs that can have one."""
        return None

    def picture(self, row: int, model: Any) -> np.ndarray | None:
        return None


class FeatureInputs(Inputs):
    unit = "row"

    def __init__(self, features: pd.DataFrame, covariates: pd.DataFrame | None) -> None:
        self._table = features if covariates is None else features.join(covariates)
        self.digests = _as_digests(hashlib.sha256(row.astype(np.float32)).digest() for row in features.to_numpy())
        # With a few coarse features, different patients have equal rows, and equal rows prove nothing.
        if len(np.unique(self.digests)) <= 0.99 * len(features):
            values = np.sort(features.to_numpy()[:, :_COMPARED_COLUMNS], axis=1)
            self.recognisable = ((np.diff(values) > 0).sum(axis=1) >= _FINE_STEPS) & (values % 1 > 0).any(axis=1)

    def take(self, rows: np.ndarray) -> pd.DataFrame:
        return self._table.iloc[rows]


class ImageInputs(Inputs):
    """Making one decodes every image, so a bad file is found before any training."""

    unit = "image"

    def __init__(self, images: Any, image_format: ImageFormat) -> None:
        self.store = ImageStore(images, image_format)
        self.digests = self.store.digests

    def take(self, rows: np.ndarray) -> ImageStore:
        return self.store.subset(rows)

    def take_together(self, members: Sequence[np.ndarray]) -> "_ImageSets":
        return _ImageSets(self.store, members)

    @cached_property
    def fingerprints(self) -> np.ndarray:
        with reproducible_threads():
            found = parallel_map(lambda row: fingerprint(self.store[row]), range(len(self.store)))
            return np.stack(list(track("Looking for copies", found, len(self.store))))

    def picture(self, row: int, model: Any) -> np.ndarray:
        """From 0 to 1."""
        low, high = model.scorer_.network.levels.tolist() if isinstance(model, ConvDBNClassifier) else (0, 1)
        return ((as_fractions(self.store[row]) - low) / (high - low)).clip(0, 1)


@dataclass(frozen=True)
class _ImageSets:
    images: ImageStore
    members: Sequence[np.ndarray]

    def __len__(self) -> int:
        return len(self.members)

    def __getitem__(self, index: int) -> list[np.ndarray]:
        return [self.images[row] for row in self.members[index]]


class SlideInputs(Inputs):
    """Making one finds the tissue of every slide, so a bad file or a missing scale is found before any training."""

    unit = "slide"

    def __init__(self, pictures: Pictures, image_format: ImageFormat) -> None:
        self._slides = [pictures.slide(index) for index in range(len(pictures.images))]
        surveys = list(spread("Finding tissue", partial(_survey, image_format), self._slides))
        self.digests, self.n_tiles = _as_digests(digest for digest, _ in surveys), np.array([n for _, n in surveys])

    def take(self, rows: np.ndarray) -> list[Slide]:
        return [self._slides[row] for row in rows]

    def take_together(self, members: Sequence[np.ndarray]) -> list[list[Slide]]:
        return [self.take(rows) for rows in members]

    @property
    def empty(self) -> np.ndarray:
        return self.n_tiles == 0


def _survey(image_format: ImageFormat, slide: Slide) -> tuple[bytes, int]:
    with reproducible_threads():
        return slide.digest, len(open_tiles(slide, image_format))


def _as_digests(hashes: Iterator[bytes]) -> np.ndarray:
    return np.frombuffer(b"".join(each[:8] for each in hashes), np.int64)


def inputs_for_training(data: Dataset, recipe: Recipe) -> Inputs:
    recipe.refuse(*((("positive", "labelled_groups"), "survival") if data.is_survival else (("horizons",), "classes")))
    if recipe.layers is not None:
        check_sizes("--layers", recipe.layers, MAX_FILTERS if data.holds_images and not recipe.encoder else MAX_UNITS)
    if not data.holds_images:
        recipe.refuse(
            ("image_size", "encoder", "tile_microns", "stain", "pooling", "sensitivity"), "a table of features"
        )
        return FeatureInputs(data.inputs, data.covariates)
    pictures = _pictures(data)
    is_slide = (header.is_slide if recipe.image_size else header.is_large for header in pictures.headers)
    are_slides = bool(recipe.tile_microns) or any(is_slide)
    if are_slides and not hasattr(data.inputs, "paths"):
        raise InputError(f"--tile-microns needs image files, which {data.source} does not hold.")
    if recipe.encoder:
        recipe.refuse(("image_size",), "an encoder, which has its own")
    with _naming_images(data):
        if not (are_slides or recipe.encoder or data.is_survival):
            return ImageInputs(pictures.plain, ImageFormat.survey(pictures.plain, recipe.image_size))
        recipe.refuse(("pooling", "sensitivity"), "slides, encoders or survival")
        model = _tile_model(data, recipe, 0)
        if are_slides:
            return SlideInputs(pictures, model.format_for([pictures.slide(0)]))
        return ImageInputs(pictures.plain, model.format_for(pictures.plain))


def inputs_for_model(data: Dataset, model: Any) -> Inputs:
    if data.holds_images != hasattr(model, "image_format_"):
        wanted = "features" if data.holds_images else "images"
        raise InputError(f"The model takes {wanted}, which {data.source} does not hold.")
    if not data.holds_images:
        return FeatureInputs(data.inputs, data.covariates)
    pictures, image_format = _pictures(data), model.image_format_
    if (are_slides := pictures.need_tiles(image_format)).any():
        if not are_slides.all():
            slide, plain = (data.inputs.describe(index) for index in (are_slides.argmax(), are_slides.argmin()))
            raise InputError(
                f"{slide} must be tiled and {plain} must not, so their scores do not compare. Evaluate them apart."
            )
        return SlideInputs(pictures, image_format)
    with _naming_images(data):
        return ImageInputs(pictures.plain, image_format)


def estimator_for(data: Dataset, inputs: Inputs, recipe: Recipe, seed: int) -> Any:
    if isinstance(inputs, FeatureInputs):
        return _dense_model(data, recipe, seed, recipe.layers)
    if not isinstance(inputs, ImageInputs) or recipe.encoder or data.is_survival:
        return _tile_model(data, recipe, seed)
    chosen = {name: getattr(recipe, name) for name in ("stain", "pooling", "positive", "sensitivity")}
    chosen |= {"n_filters": recipe.layers, "window": data.window, "spacing": data.spacing}
    return ConvDBNClassifier(
        image_size=inputs.store.format.size, **recipe.settings(seed, **chosen, **recipe.fine_tuning)
    )


def _dense_model(data: Dataset, recipe: Recipe, seed: int, layers: tuple[int, ...] | None) -> Any:
    settings = recipe.settings(seed, hidden_layer_sizes=layers, **recipe.fine_tuning)
    if data.is_survival:
        return DBNSurvival(covariates=None if data.covariates is None else list(data.covariates), **settings)
    return DBNClassifier(**settings)


def _tile_model(data: Dataset, recipe: Recipe, seed: int) -> TileDBN:
    """``layers`` are those of the first stack that is trained: the filters, or the head after an encoder."""
    head = _dense_model(data, recipe, seed, recipe.layers if recipe.encoder else None)
    chosen = {name: getattr(recipe, name) for name in ("encoder", "tile_microns", "image_size", "stain")}
    return TileDBN(head, **recipe.settings(seed, n_filters=None if recipe.encoder else recipe.layers, **chosen))


def _pictures(data: Dataset) -> Pictures:
    return Pictures(data.inputs, data.rows.get("mpp"), data.mpp)


@contextmanager
def _naming_images(data: Dataset) -> Iterator[None]:
    try:
        yield
    except UnusableImageError as error:
        raise InputError(error.naming(data.inputs.describe(error.index))) from error
