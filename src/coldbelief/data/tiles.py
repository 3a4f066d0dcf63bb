"""The tissue of a slide, as a sequence of square images that are read one at a time."""

import math
from itertools import product

import numpy as np
from PIL import Image

from coldbelief.data.pyramids import OpenedSlide
from coldbelief.errors import InputError
from coldbelief.sequences import Mapper
from coldbelief.tissue import tissue_mask

MAX_TILES = 2_000_000
# A tile is kept if tissue covers this share of it, or this many square microns.
_LEAST_SHARE, _LEAST_AREA = 0.1, 5000.0
_CELLS_A_TILE = 8
_BLOCK = 2048
_MOST_ENLARGEMENT = 4
# Tiles go down short columns, so that the file's own tiles are still in OpenSlide's cache for the next column.
_BAND = 16


class Tiles:
    """``corners`` holds each tile's left and top, and ``side`` its width, in pixels of the finest level."""

    def __init__(self, slide: OpenedSlide, microns: float, pixels: int, overlap: float, mapper: Mapper) -> None:
        self.slide, self._mapper = slide, mapper
        self.side = round(microns / slide.mpp)
        self._corners: np.ndarray | None = None
        if self.side * _MOST_ENLARGEMENT < pixels:
            raise InputError(
                f"{slide.path} has {slide.mpp:.3g} microns a pixel, which is too coarse for a model that sees "
                f"{microns / pixels:.3g}. If that scale is wrong, give the right one in an 'mpp' column."
            )
        self.stride = max(round(self.side * (1 - overlap)), 1)
        if math.prod(extent // self.stride for extent in slide.size) > MAX_TILES:
            raise InputError(f"{slide.path} would make over {MAX_TILES:,} tiles. Is its scale right?")
        self._level = slide.level_for(self.side / pixels)
        self._read_side = round(self.side / slide.downsamples[self._level])

    def __len__(self) -> int:
        return len(self.corners)

    def __getitem__(self, index: int) -> np.ndarray:
        return self.at(self.corners[index])

    def at(self, corner: np.ndarray) -> np.ndarray:
        return self.slide.read(int(corner[0]), int(corner[1]), self._level, self._read_side, self._read_side)

    @property
    def corners(self) -> np.ndarray:
        """They are found on first use, unless they were set from a cache."""
        if self._corners is None:
            self._corners = self._find_tissue()
        return self._corners

    @corners.setter
    def corners(self, corners: np.ndarray) -> None:
        self._corners = corners

    def _find_tissue(self) -> np.ndarray:
        grid = np.stack(np.meshgrid(*map(self._starts, self.slide.size)), axis=2).reshape(-1, 2)
        picture, downsample = overview(self.slide, self.side / _CELLS_A_TILE, self._mapper)
        summed = np.pad(tissue_mask(picture).cumsum(0, np.int32).cumsum(1, np.int32), ((1, 0), (1, 0)))
        (left, top), (right, bottom) = (
            np.minimum(np.rint(edges / downsample).astype(int), picture.shape[1::-1]).T
            for edges in (grid, grid + self.side)
        )
        cells = summed[bottom, right] - summed[top, right] - summed[bottom, left] + summed[top, left]
        least = min(_LEAST_SHARE * self.side**2, _LEAST_AREA / self.slide.mpp**2)
        kept = grid[cells * downsample**2 >= least]
        return kept[np.lexsort([kept[:, 1], kept[:, 0], kept[:, 1] // (_BAND * self.stride)])]

    def _starts(self, extent: int) -> np.ndarray:
        """A strip that is left over at the far edge gets tiles that are flush with that edge."""
        last = max(extent - self.side, 0)
        starts = np.arange(0, last + 1, self.stride)
        return np.append(starts, last) if last - starts[-1] > self.side // 20 else starts


def overview(slide: OpenedSlide, downsample: float, mapper: Mapper = map) -> tuple[np.ndarray, float]:
    """The whole slide at up to about this downsample, and the one that was used. It is read in blocks."""
    level = slide.level_for(downsample)
    own = slide.downsamples[level]
    factor = max(int(downsample / own), 1)
    block = max(_BLOCK // factor, 1)
    width, height = (math.ceil(extent / own / factor) for extent in slide.size)
    picture = np.empty((height, width, 3), np.uint8)

    def fill(corner: tuple[int, int]) -> None:
        part = picture[corner[0] : corner[0] + block, corner[1] : corner[1] + block]
        y, x = (round(start * factor * own) for start in corner)
        region = slide.read(x, y, level, part.shape[1] * factor, part.shape[0] * factor)
        part[:] = np.asarray(Image.fromarray(region).reduce(factor))

    list(mapper(fill, product(range(0, height, block), range(0, width, block))))
    return picture, own * factor
