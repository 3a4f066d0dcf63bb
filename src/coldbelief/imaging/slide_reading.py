"""What the image models share about slides: reading their tiles, and judging a slide by them."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from scipy.special import softmax

from coldbelief.errors import InputError
from coldbelief.imaging.formatting import format_image
from coldbelief.imaging.tile_cache import Arrays, cached, read_entry
from coldbelief.learning.threads import parallel_map
from coldbelief.needs import ImageFormat
from coldbelief.progress import track
from coldbelief.sequences import Cases, SlideLike, TileGrid
from coldbelief.status import NO_TISSUE, OK, UNFAMILIAR
from coldbelief.tissue import Content

_TILES_AT_ONCE = 4
# A model of single tiles judges a slide by this share of them, the most suspect ones, so that a small tumour counts.
_TELLING_SHARE = 0.03
# It clears no slide of which a larger share is unfamiliar, since a tumour could lie there.
_MOST_UNREAD = 0.1


class TileMap(NamedTuple):
    """Each tile's corner in the slide, its status, and its evidence: the logit of each class, or its risk."""

    corners: np.ndarray
    status: np.ndarray
    evidence: np.ndarray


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
    return {"corners": tiles.corners, **{name: np.concatenate([part[name] for part in parts]) for name in parts[0]}}


def statuses(distances: np.ndarray, contents: np.ndarray) -> np.ndarray:
    """Give each input a status, from its distance under `Familiarity` and its `Content`."""
    is_odd = (distances > 1) | (contents == Content.UNSTAINED)
    return np.where(contents == Content.BLANK, NO_TISSUE, np.where(is_odd, UNFAMILIAR, OK))


def tile_statuses(distances: np.ndarray, contents: np.ndarray) -> np.ndarray:
    """A tile at the tissue's edge may be strange for its glass alone, and then counts as glass."""
    return np.where((distances > 1) & (contents == Content.PARTLY_GLASS), NO_TISSUE, statuses(distances, contents))


def overall(status: np.ndarray) -> str:
    """A slide is unfamiliar if most of its tissue is."""
    n_familiar, n_unfamiliar = (status == OK).sum(), (status == UNFAMILIAR).sum()
    return NO_TISSUE if not n_familiar + n_unfamiliar else UNFAMILIAR if n_unfamiliar > n_familiar else OK


def judge_tiles(
    cases: Cases, map_tiles: Callable[[SlideLike], TileMap], classes: np.ndarray, background: Any
) -> tuple[np.ndarray, np.ndarray]:
    """Return each case's probabilities and status, for a model that was trained on single tiles."""
    probabilities, status = np.full((len(cases), len(classes)), np.nan), np.empty(len(cases), "U10")
    for row in range(len(cases)):
        maps = [map_tiles(slide) for slide in cases.slides_of(row)]
        tiles = np.concatenate([each.status for each in maps])
        logits = np.concatenate([each.evidence for each in maps])
        status[row] = overall(tiles)
        if status[row] != NO_TISSUE:
            each = softmax(logits[tiles == OK if status[row] == OK else tiles != NO_TISSUE], axis=1)
            if background is not None:
                order = np.argsort(each[:, list(classes).index(background)], kind="stable")
                each = each[order[: int(np.ceil(_TELLING_SHARE * len(order)))]]
            probabilities[row] = each.mean(axis=0)
            is_cleared = classes[probabilities[row].argmax()] == background
            if is_cleared and (tiles == UNFAMILIAR).sum() > _MOST_UNREAD * (tiles != NO_TISSUE).sum():
                status[row] = UNFAMILIAR
    return probabilities, status
