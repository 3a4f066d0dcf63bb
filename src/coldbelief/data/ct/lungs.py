"""Where the lungs are, with whatever grows on their walls, on a grid of about 3 mm."""

from dataclasses import dataclass

import numpy as np
from PIL import Image
from scipy import ndimage

from coldbelief.data.ct.scan import Scan

_CELL_MM = 3
TISSUE_HU = -400
_LUNG_HU = -900
_ROOM_AIR_HU = -970
# Nodules are up to 30 mm across, so a disc of this radius cannot enter the dent that one makes in the lung.
_DISC_MM = 20
_MARGIN_MM = 4.5
_SMALLEST_ML = 2
_SQUARE = np.ones((3, 3), bool)


@dataclass(frozen=True, eq=False)
class LungMask:
    """Each of ``cells`` stands for a block of voxels of shape ``block``."""

    cells: np.ndarray
    block: np.ndarray

    def contains(self, voxels: np.ndarray) -> np.ndarray:
        """For voxel coordinates ``(..., 3)``. Beyond the scan, the nearest cell answers."""
        cells = ((voxels + 0.5) // self.block).clip(0, np.subtract(self.cells.shape, 1)).astype(int)
        return self.cells[tuple(np.moveaxis(cells, -1, 0))]

    def grown(self, millimetres: float, spacing: np.ndarray) -> "LungMask":
        """Widen the mask by about this much on every side, or narrow it. ``spacing`` is that of the scan's voxels."""
        reach = np.rint(abs(millimetres) / (self.block * spacing)).astype(int)
        spread = ndimage.maximum_filter if millimetres > 0 else ndimage.minimum_filter
        return LungMask(spread(self.cells, 2 * reach + 1), self.block)

    def box(self, z: int) -> tuple[np.ndarray, np.ndarray] | None:
        """The first and last voxel, as (y, x), of the box around the lungs in a slice."""
        cells = np.argwhere(self.cells[z // self.block[0]])
        return (cells.min(0) * self.block[1:], (cells.max(0) + 1) * self.block[1:] - 1) if len(cells) else None


def find_lungs(scan: Scan) -> LungMask:
    """Air within the body, with its dents and holes filled, and a margin. Empty if there is none."""
    block = np.maximum(1, np.floor(_CELL_MM / scan.grid.spacing + 0.499)).astype(int)
    cell_mm = block * scan.grid.spacing
    middles = np.minimum(np.arange(0, len(scan.hu), block[0]) + block[0] // 2, len(scan.hu) - 1)
    air = np.array([_air_in_body(_averaged(scan.hu[z], block[1:])) for z in middles])
    labels, _ = ndimage.label(air)
    millilitres = np.bincount(labels.ravel(), air.ravel()) * cell_mm.prod() / 1000
    lungs = (millilitres >= max(_SMALLEST_ML, 0.02 * millilitres.max()))[labels]
    closed = np.zeros_like(lungs)
    for lung in _each_lung(lungs):
        for z in np.flatnonzero(lung.any(axis=(1, 2))):
            closed[z] |= _closed(lung[z], cell_mm[1:])
    # A nodule at the top or the base of a lung lies in slices beyond the last air.
    reach = int(np.ceil(_MARGIN_MM / cell_mm[0]))
    return LungMask(ndimage.maximum_filter1d(closed, 2 * reach + 1, axis=0), block)


def _averaged(hu: np.ndarray, block: np.ndarray) -> np.ndarray:
    floored = np.maximum(hu, -1024).astype(np.float32)
    return np.asarray(Image.fromarray(floored).reduce((block[1], block[0])))


def _air_in_body(hu: np.ndarray) -> np.ndarray:
    """Air that the body encloses, and lung that the field of view cuts open."""
    # Opening removes the table's thin shell, so that its hollow joins the room.
    body = ndimage.binary_opening(hu > TISSUE_HU, _SQUARE)
    inside = ndimage.binary_fill_holes(body)
    padding = (hu == hu[0, 0]) & (hu <= -1000)
    pockets, n_pockets = ndimage.label(~inside & ~padding)
    for label in range(1, n_pockets + 1):
        pocket = pockets == label
        # A mattress is as light as a lung with emphysema, but the body borders less than half of it.
        rim = ndimage.binary_dilation(np.pad(pocket, 1)) & ~np.pad(pocket, 1)
        if np.median(hu[pocket]) > (_ROOM_AIR_HU if np.pad(body, 1)[rim].mean() > 0.5 else _LUNG_HU):
            inside |= pocket
    return ndimage.binary_opening(inside & (hu <= TISSUE_HU), _SQUARE)


def _each_lung(lungs: np.ndarray) -> list[np.ndarray]:
    """The lungs parted where they are joined thinly. Closed together, they would take in the heart."""
    cores, _ = ndimage.label(ndimage.binary_erosion(lungs, _SQUARE[None], iterations=2))
    sizes = np.bincount(cores.ravel(), cores.ravel() > 0)
    large = np.flatnonzero(sizes > 0.2 * sizes.max())
    if len(large) < 2:
        return [lungs]
    nearest = ndimage.distance_transform_cdt(~np.isin(cores, large), return_distances=False, return_indices=True)
    owners = cores[tuple(nearest)]
    return [lungs & (owners == label) for label in large]


def _closed(lungs: np.ndarray, cell_mm: np.ndarray) -> np.ndarray:
    """With dents and holes filled, and the margin added."""
    pad = int(_DISC_MM / cell_mm.min()) + 2
    padded = np.pad(lungs, pad)
    rows, columns = np.nonzero(lungs)
    near = padded[rows.min() : rows.max() + 2 * pad + 1, columns.min() : columns.max() + 2 * pad + 1]
    grown = ndimage.distance_transform_edt(~near, cell_mm) <= _DISC_MM
    near[:] = ndimage.binary_fill_holes(ndimage.distance_transform_edt(grown, cell_mm) > _DISC_MM - _MARGIN_MM)
    return padded[pad:-pad, pad:-pad]
