"""What the image models share about slides: reading their tiles, and judging a slide by them."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.special import softmax

from coldbelief.errors import InputError
from coldbelief.imaging.familiarity import joined
from coldbelief.imaging.formatting import format_image
from coldbelief.imaging.tile_cache import Arrays, cached, read_entry
from coldbelief.learning.pooling import PoolingRule
from coldbelief.learning.threads import parallel_map
from coldbelief.needs import ImageFormat
from coldbelief.progress import track
from coldbelief.sequences import Cases, SlideLike, TileGrid
from coldbelief.status import Assessment, status_for

_TILES_AT_ONCE = 4


class TileMap(NamedTuple):
    """Each tile's corner in the slide, its status, and its evidence: the logit of each class, or its risk."""

    corners: np.ndarray
    status: np.ndarray
    evidence: np.ndarray


class Tiles(NamedTuple):
    """A slide's tiles as in a `TileMap`, each with the reason why it is declined or "", and its share of tissue."""

    corners: np.ndarray
    reason: np.ndarray
    evidence: np.ndarray
    tissue: np.ndarray

    @property
    def map(self) -> TileMap:
        return TileMap(self.corners, status_for(self.reason), self.evidence)


def require_scale(image_format: ImageFormat, name: str) -> float:
    """Return the width of the model's tiles in microns, or refuse the slide of this name if that is unknown."""
    if image_format.microns is None:
        raise InputError(
            f"{name} must be tiled at the model's scale, but the training images recorded none. Give their "
            "microns a pixel with --trained-mpp, or train again with --mpp."
        )
    return image_format.microns


def open_tiles(slide: SlideLike, image_format: ImageFormat) -> TileGrid:
    """Find a slide's tissue at a model's scale, or take it from the cache."""
    tiles = slide.tiles(require_scale(image_format, str(slide.path)), image_format.size, parallel_map)
    entry = cached(slide.cache_key(), f"tissue at {image_format.microns}", lambda: {"corners": tiles.corners})
    tiles.corners = np.array(read_entry(entry)["corners"])
    return tiles


def describe_tiles(
    tiles: TileGrid, image_format: ImageFormat, describe: Callable[[list[np.ndarray]], Arrays]
) -> Arrays:
    """Pass a few formatted tiles at a time to ``describe``, and join its arrays with the tiles' ``corners``."""

    def describe_from(start: int) -> Arrays:
        chosen = range(start, min(start + _TILES_AT_ONCE, len(tiles)))
        return describe([format_image(tiles[index], image_format, index) for index in chosen])

    starts = range(0, len(tiles), _TILES_AT_ONCE)
    parts = list(track("Reading tiles", parallel_map(describe_from, starts), len(starts)))
    if not parts:
        blank = np.full((image_format.size, image_format.size, image_format.channels), 255, np.uint8)
        parts = [{name: array[:0] for name, array in describe([blank]).items()}]
    return {"corners": tiles.corners, **joined(parts)}


def judge_cases(cases: Cases, read_tiles: Callable[[SlideLike], Tiles], rule: PoolingRule) -> Assessment:
    """Pool each slide's tiles, and then each case's slides, for a model that was trained on single tiles."""

    def judge_slide(slide: SlideLike) -> tuple[np.ndarray, str]:
        tiles = read_tiles(slide)
        probabilities = softmax(tiles.evidence, axis=1) if len(tiles.evidence) else tiles.evidence
        return rule.pool(probabilities, tiles.reason, tiles.tissue)

    # A slide's result has already passed the margin.
    of_slides = replace(rule, margin=0.0)
    pooled = [of_slides.pool(*_stacked(map(judge_slide, cases.slides_of(case)))) for case in range(len(cases))]
    return Assessment(*_stacked(pooled))


def _stacked(results: Iterable[tuple[np.ndarray, str]]) -> tuple[np.ndarray, np.ndarray]:
    probabilities, reasons = zip(*results, strict=True)
    return np.array(probabilities), np.array(reasons, object)
