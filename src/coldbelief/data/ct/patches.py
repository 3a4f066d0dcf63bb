"""Axial pictures of a scan, in grey levels and at the spacing that a model was trained on."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike
from PIL import Image

from coldbelief.data.ct.scan import Scan
from coldbelief.errors import InputError

NO_CUT = (
    "This model cannot take CT scans, as it does not know how its patches were cut. Train it with --window "
    "and --spacing, such as: train patches.npz --window -1000,400 --spacing 0.7"
)


@dataclass(frozen=True)
class PatchCut:
    """``window`` is the Hounsfield units of black and white, ``spacing`` a pixel's millimetres, ``size`` the side."""

    window: tuple[float, float] = (-1000, 400)
    spacing: float = 0.7
    size: int = 50

    def __post_init__(self) -> None:
        low, high = self.window
        if not -math.inf < low < high < math.inf:
            raise InputError(f"The window must run from a lower to a higher value, not from {low:g} to {high:g}.")
        if not 0.1 <= self.spacing <= 10:
            raise InputError(f"The spacing must be from 0.1 to 10 mm, not {self.spacing:g}.")

    @classmethod
    def asked(cls, window: tuple[float, float] | None, spacing: float | None) -> "PatchCut":
        """Take the default for whatever the user left out."""
        return cls(window or cls.window, spacing or cls.spacing)

    def patches(self, scan: Scan, points: ArrayLike) -> np.ndarray:
        """uint8 ``(n, size, size)``. The voxel nearest to each world point is at row and column ``size // 2``."""
        voxels, margin = scan.grid.nearest(points), self.size // 2 * self.pixel(scan)
        patches = np.empty((len(voxels), self.size, self.size), np.uint8)
        for patch, voxel in zip(patches, voxels, strict=True):
            patch[:] = self.region(scan, voxel[0], voxel[1:] - margin, patch.shape)
        return patches

    def pixel(self, scan: Scan) -> np.ndarray:
        """A pixel's height and width, in the scan's voxels."""
        return self.spacing / scan.grid.spacing[1:]

    def grey_levels(self, hu: np.ndarray) -> np.ndarray:
        """Put Hounsfield units through the window, as floats from 0 to 255."""
        low, high = self.window
        return ((hu - np.float32(low)) * np.float32(255 / (high - low))).clip(0, 255)

    def region(self, scan: Scan, z: int, corner: ArrayLike, shape: ArrayLike) -> np.ndarray:
        """Part of slice ``z``, whose first pixel is centred on voxel ``corner``. The scan's edge is repeated."""
        pixel, (height, width) = self.pixel(scan), np.asarray(shape)
        start = np.asarray(corner) + 0.5 - pixel / 2
        end, reach = start + pixel * (height, width), 2 * np.maximum(pixel, 1)
        first, last = np.floor(start - reach).astype(int), np.ceil(end + reach).astype(int)
        rows, columns = map(np.arange, first, last)
        hu = scan.hu[z].take(rows, 0, mode="clip").take(columns, 1, mode="clip")
        # The window comes first, so that padding and metal do not ring in the interpolation.
        grey = Image.fromarray(self.grey_levels(hu))
        (top, left), (bottom, right) = start - first, end - first
        resized = grey.resize((width, height), Image.Resampling.BICUBIC, (left, top, right, bottom))
        return np.rint(np.asarray(resized)).clip(0, 255).astype(np.uint8)
