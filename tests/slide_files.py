"""Generated slides: mosaics of made-up tissue on glass, as pyramidal TIFF files."""

from functools import cache

import numpy as np
import tifffile

from coldbelief.data.generated import draw_tissue

TILE, MPP, GLASS = 32, 4.0, 245
BENIGN, TUMOUR = 0, 2


@cache
def _stock(kind):
    rng = np.random.default_rng(kind)
    return [np.asarray(draw_tissue(kind, 4 * TILE, 1.0, np.zeros(3), rng)) for _ in range(6)]


def tile_of(kind, rng):
    top, left = rng.integers(3 * TILE, size=2)
    return np.rot90(_stock(kind)[rng.integers(6)][top : top + TILE, left : left + TILE], rng.integers(4))


def mosaic(kinds, rng):
    """``kinds`` is a grid of BENIGN, TUMOUR, or -1 for glass."""
    glass = np.full((TILE, TILE, 3), GLASS, np.uint8)
    return np.vstack([np.hstack([glass if kind < 0 else tile_of(kind, rng) for kind in row]) for row in kinds])


def layout(n_tumour, rng, side=8):
    """Tissue inside a rim of glass."""
    inner = rng.permutation(np.where(np.arange(side**2) < n_tumour, TUMOUR, BENIGN)).reshape(side, side)
    return np.pad(inner, 1, constant_values=-1)


def write_slide(path, pixels, mpp=MPP):
    with tifffile.TiffWriter(path) as file:
        for level in range(2):
            scale = {"resolution": (1e4 / mpp / 4**level,) * 2, "resolutionunit": "CENTIMETER"} if mpp else {}
            small = np.ascontiguousarray(pixels[:: 4**level, :: 4**level])
            file.write(small, tile=(64, 64), photometric="rgb", subfiletype=level, metadata=None, **scale)
    return path
