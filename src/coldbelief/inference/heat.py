"""Where in a slide a model finds what it is looking for."""

from collections.abc import Callable
from typing import NamedTuple, cast

import numpy as np

from coldbelief.data.bags import read_layout
from coldbelief.data.slides import Slide
from coldbelief.data.tiles import overview
from coldbelief.estimators.protocols import ImageModel, Predictor
from coldbelief.estimators.tiles.bag_dbn import BagDBN
from coldbelief.imaging.slide_reading import TileMap, open_tiles
from coldbelief.learning.threads import parallel_map, reproducible_threads
from coldbelief.sequences import Cases
from coldbelief.status import NO_TISSUE, OK, UNFAMILIAR
from coldbelief.tasks import Task

_OVERVIEW_SIDE = 1600


class Ground(NamedTuple):
    """What a heat map is drawn on. ``picture`` shows the whole slide, with ``downsample`` of its pixels to each.

    ``side`` is a tile's, and ``read_tile`` gives the pixels at a corner. ``stretch`` is what the file's x and y were
    multiplied by to make its pixels square, and ``mpp`` is the microns of one of those. Tile features come without
    pixels, so their picture is blank.
    """

    picture: np.ndarray
    downsample: float
    side: float
    mpp: float | None
    stretch: tuple[float, float] = (1.0, 1.0)
    read_tile: Callable[[np.ndarray], np.ndarray] | None = None


class Heat(NamedTuple):
    """For each tile: a ``value`` from 0 to 1, a ``name``, and ``measurements``; NaN where it is unfamiliar."""

    ground: Ground
    corners: np.ndarray
    values: np.ndarray
    names: np.ndarray
    measurements: dict[str, np.ndarray]
    meaning: str


def heat_of(model: Predictor, task: Task, slide: Cases, status: str, mpp: float | None = None) -> Heat | None:
    """Gather what one slide's heat map shows. No tile has a value if the slide's own ``status`` is not ok.

    Tile features without coordinates have none. ``mpp`` is the microns a pixel of the slide that they came from.
    """
    if isinstance(model, BagDBN):
        mapped = _map_features(model, slide, mpp)
    else:
        mapped = _map_slide(cast(ImageModel, model), cast(Slide, slide.slides[0]))
    if mapped is None:
        return None
    ground, found = mapped
    has_tissue = found.status != NO_TISSUE
    reading = task.read_tiles(model, slide, found.evidence[has_tissue])
    known = (found.status[has_tissue] == OK) & (status == OK)
    values = np.where(known, reading.values, np.nan)
    names = np.where(known, reading.names, UNFAMILIAR)
    measurements = {name: np.where(known, column, np.nan) for name, column in reading.measurements.items()}
    return Heat(ground, found.corners[has_tissue], values, names, measurements, reading.meaning)


def _map_slide(model: ImageModel, slide: Slide) -> tuple[Ground, TileMap]:
    found = model.map_tiles(slide)
    with reproducible_threads():
        tiles = open_tiles(slide, model.image_format_)
        opened = slide.open()
        picture, downsample = overview(opened, max(opened.size) / _OVERVIEW_SIDE, parallel_map)
    return Ground(picture, downsample, tiles.side, opened.mpp, opened.stretch, tiles.at), found


def _map_features(model: BagDBN, slide: Cases, mpp: float | None) -> tuple[Ground, TileMap] | None:
    path, tiles = slide.images.keys[0], slide.images[0]
    layout = read_layout(path, len(tiles))
    if layout is None:
        return None
    corners, side = layout.corners, layout.side
    if layout.in_microns:
        mpp = mpp or 1.0
        corners, side = corners / mpp, side / mpp
    extent = corners.max(axis=0).clip(0) + side
    downsample = extent.max() / _OVERVIEW_SIDE
    width, height = np.ceil(extent / downsample).astype(int)
    ground = Ground(np.full((height, width, 3), 255, np.uint8), downsample, side, mpp)
    return ground, model.map_features(tiles, corners)
