"""Where in a slide a model finds what it is looking for."""

from typing import Any, NamedTuple

import numpy as np
from scipy.special import expit, softmax

from coldbelief.data.tiles import Tiles, overview
from coldbelief.learning.slide_reading import NO_TISSUE, OK, UNFAMILIAR, open_tiles
from coldbelief.learning.threads import parallel_map, reproducible_threads
from coldbelief.studies.predictions import head_of, is_survival

_OVERVIEW_SIDE = 1600


class Heat(NamedTuple):
    """For each tile: a ``value`` from 0 to 1, a ``name``, and ``measurements``; NaN where it is unfamiliar.

    ``picture`` shows the whole slide, with ``downsample`` of the slide's pixels to each of its own.
    """

    tiles: Tiles
    corners: np.ndarray
    values: np.ndarray
    names: np.ndarray
    measurements: dict[str, np.ndarray]
    meaning: str
    picture: np.ndarray
    downsample: float


def heat_of(model: Any, slide: Any, status: str) -> Heat:
    """Nothing is shown of a slide whose own ``status`` is not ok."""
    corners, tile_status, evidence = model.map_tiles(slide)
    corners, evidence, tile_status = (each[tile_status != NO_TISSUE] for each in (corners, evidence, tile_status))
    if is_survival(model):
        risk = evidence[:, 0]
        values, measurements = expit(2 * risk / head_of(model).feature_spread_), {"risk": risk}
        names, meaning = np.where(risk > 0, "higher risk", "lower risk"), "risk, against the training patients'"
    else:
        classes, probabilities = model.classes_.astype(str), softmax(evidence, axis=1)
        measurements = {f"p_{name}": column for name, column in zip(classes, probabilities.T, strict=True)}
        names, shown = classes[probabilities.argmax(axis=1)], classes[model.predict_proba([slide])[0].argmax()]
        if model.background_ is None:
            values, meaning = measurements[f"p_{shown}"], f"probability of {shown}"
        else:
            values, meaning = (
                1 - measurements[f"p_{model.background_}"],
                f"probability that it is not {model.background_}",
            )
    known = (tile_status == OK) & (status == OK)
    measurements = {name: np.where(known, column, np.nan) for name, column in measurements.items()}
    with reproducible_threads():
        tiles = open_tiles(slide, model.image_format_)
        picture = overview(tiles.slide, max(tiles.slide.size) / _OVERVIEW_SIDE, parallel_map)
    values, names = np.where(known, values, np.nan), np.where(known, names, UNFAMILIAR)
    return Heat(tiles, corners, values, names, measurements, meaning, *picture)
