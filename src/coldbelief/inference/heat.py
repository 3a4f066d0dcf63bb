"""Where in a slide a model finds what it is looking for."""

from typing import NamedTuple

import numpy as np

from coldbelief.data.slides import Slide
from coldbelief.data.tiles import overview
from coldbelief.estimators.protocols import ImageModel
from coldbelief.imaging.slide_reading import open_tiles
from coldbelief.learning.threads import parallel_map, reproducible_threads
from coldbelief.sequences import TileGrid
from coldbelief.status import NO_TISSUE, OK, UNFAMILIAR
from coldbelief.tasks import Task

_OVERVIEW_SIDE = 1600


class Heat(NamedTuple):
    """For each tile: a ``value`` from 0 to 1, a ``name``, and ``measurements``; NaN where it is unfamiliar.

    ``picture`` shows the whole slide, with ``downsample`` of the slide's pixels to each of its own. ``stretch`` is
    what the file's x and y were multiplied by to make its pixels square, and ``mpp`` is the microns of one of those.
    """

    tiles: TileGrid
    corners: np.ndarray
    values: np.ndarray
    names: np.ndarray
    measurements: dict[str, np.ndarray]
    meaning: str
    picture: np.ndarray
    downsample: float
    stretch: tuple[float, float]
    mpp: float


def heat_of(model: ImageModel, task: Task, slide: Slide, status: str) -> Heat:
    """Gather what a slide's heat map shows. No tile has a value if the slide's own ``status`` is not ok."""
    found = model.map_tiles(slide)
    has_tissue = found.status != NO_TISSUE
    reading = task.read_tiles(model, slide, found.evidence[has_tissue])
    known = (found.status[has_tissue] == OK) & (status == OK)
    values = np.where(known, reading.values, np.nan)
    names = np.where(known, reading.names, UNFAMILIAR)
    measurements = {name: np.where(known, column, np.nan) for name, column in reading.measurements.items()}
    with reproducible_threads():
        tiles = open_tiles(slide, model.image_format_)
        opened = slide.open()
        picture, downsample = overview(opened, max(opened.size) / _OVERVIEW_SIDE, parallel_map)
    of_tiles = found.corners[has_tissue], values, names, measurements
    return Heat(tiles, *of_tiles, reading.meaning, picture, downsample, opened.stretch, opened.mpp)
