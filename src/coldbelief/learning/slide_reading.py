"""What the image models share about slides, which they know only as objects with ``tiles`` and a ``key``."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy.special import softmax

from coldbelief.errors import InputError
from coldbelief.learning.images import ImageFormat
from coldbelief.learning.threads import parallel_map
from coldbelief.learning.tile_cache import Arrays, cached, read_entry
from coldbelief.progress import track
from coldbelief.tissue import Glance, glance

OK, UNFAMILIAR, NO_TISSUE, UNREADABLE = "ok", "unfamiliar", "no_tissue", "unreadable"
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


def is_slide(item: Any) -> bool:
    return hasattr(item, "tiles")


def parts_of(case: Any) -> Sequence[Any]:
    """A case is one slide or image, or a list of them that count together."""
    return case if isinstance(case, list) else [case]


def holds_slides(cases: Any) -> bool:
    """Cases are all of one kind, so the first decides."""
    return len(cases) > 0 and is_slide(parts_of(cases[0])[0])


def require_scale(image_format: ImageFormat, name: str) -> None:
    if image_format.microns is None:
        raise InputError(
            f"{name} must be tiled at the model's scale, but the training images recorded none. Give their "
            "microns a pixel with --trained-mpp, or train again with --mpp."
        )


def open_tiles(slide: Any, image_format: ImageFormat) -> Any:
    require_scale(image_format, slide.path)
    tiles = slide.tiles(image_format.microns, image_format.size, parallel_map)
    entry = cached(slide.key, f"tissue at {image_format.microns}", lambda: {"corners": tiles.corners})
    tiles.corners = np.array(read_entry(entry)["corners"])
    return tiles


def describe_tiles(tiles: Any, image_format: ImageFormat, describe: Callable[[list[np.ndarray]], Arrays]) -> Arrays:
    """The arrays that ``describe`` gives for a few formatted tiles at a time, joined, and the tiles' ``corners``."""

    def describe_from(start: int) -> Arrays:
        chosen = range(start, min(start + _TILES_AT_ONCE, len(tiles)))
        return describe([image_format.apply(tiles[index], index) for index in chosen])

    starts = range(0, len(tiles), _TILES_AT_ONCE)
    parts = list(track("Reading tiles", parallel_map(describe_from, starts), len(starts)))
    if not parts:
        blank = np.full((image_format.size, image_format.size, image_format.channels), 255, np.uint8)
        parts = [{name: array[:0] for name, array in describe([blank]).items()}]
    return {"corners": tiles.corners, **{name: np.concatenate([part[name] for part in parts]) for name in parts[0]}}


def glances(images: Iterable[np.ndarray], stained: bool) -> np.ndarray:
    """What the colours of some fractions say, to a model of stained tissue."""
    return np.array([glance(image) if stained else Glance.TISSUE for image in images], np.uint8)


def statuses(strangeness: np.ndarray, seen: np.ndarray) -> np.ndarray:
    """From each input's `Familiarity` and its `glances`."""
    is_odd = (strangeness > 1) | (seen == Glance.UNSTAINED)
    return np.where(seen == Glance.BLANK, NO_TISSUE, np.where(is_odd, UNFAMILIAR, OK))


def tile_statuses(strangeness: np.ndarray, seen: np.ndarray) -> np.ndarray:
    """A tile at the tissue's edge may be strange for its glass alone, and then counts as glass."""
    return np.where((strangeness > 1) & (seen == Glance.PARTLY_GLASS), NO_TISSUE, statuses(strangeness, seen))


def overall(status: np.ndarray) -> str:
    """A slide is unfamiliar if most of its tissue is."""
    n_familiar, n_unfamiliar = (status == OK).sum(), (status == UNFAMILIAR).sum()
    return NO_TISSUE if not n_familiar + n_unfamiliar else UNFAMILIAR if n_unfamiliar > n_familiar else OK


def judge_tiles(
    cases: Sequence[Any], map_tiles: Callable[[Any], TileMap], classes: np.ndarray, background: Any
) -> tuple[np.ndarray, np.ndarray]:
    """Each case's probabilities and status, from a model that was trained on single tiles."""
    probabilities, status = np.full((len(cases), len(classes)), np.nan), np.empty(len(cases), "U10")
    for row, case in enumerate(cases):
        _, tiles, logits = map(np.concatenate, zip(*map(map_tiles, parts_of(case)), strict=True))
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
