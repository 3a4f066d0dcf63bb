"""Square pictures of a scan in planes of any direction."""

import numpy as np
from numpy.typing import ArrayLike
from scipy import ndimage

from coldbelief.data.ct.patches import PatchCut
from coldbelief.data.ct.scan import Scan

_LEFT, _BACK, _HEAD = np.eye(3)
_HALF = 0.5**0.5

PLANES = np.array(
    [
        (_BACK, _LEFT),
        (-_HEAD, _LEFT),
        (-_HEAD, _BACK),
        *((_HALF * (_BACK + sign * _HEAD), _LEFT) for sign in (1, -1)),
        *((_BACK, _HALF * (_LEFT + sign * _HEAD)) for sign in (1, -1)),
        *((-_HEAD, _HALF * (_LEFT + sign * _BACK)) for sign in (1, -1)),
    ]
)
"""The world directions down and across the nine planes of symmetry of a cube: axial, coronal, sagittal, diagonal."""

N_UPRIGHT = 3


def sample(scan: Scan, voxels: np.ndarray) -> np.ndarray:
    """Interpolate Hounsfield units at voxel coordinates ``(3, ...)``. The scan's edge is repeated beyond it."""
    return ndimage.map_coordinates(scan.hu, voxels, np.float32, order=1, mode="nearest")


def plane_offsets(planes: np.ndarray, size: int) -> np.ndarray:
    """Return the world offsets ``(planes, size, size, 3)`` of pixels 1 mm apart, from the pixel at ``size // 2``."""
    steps = np.arange(size) - size // 2
    down, across = planes[:, 0, None, None], planes[:, 1, None, None]
    return steps[:, None, None] * down + steps[:, None] * across


def cut_planes(scan: Scan, cut: PatchCut, points: ArrayLike, zooms: ArrayLike, planes: np.ndarray) -> np.ndarray:
    """Cut uint8 patches ``(points, planes, size, size)``. A zoom of 2 shows a field that is twice as wide."""
    centres = scan.grid.to_voxels(points).reshape(-1, 3)
    offsets = np.moveaxis(scan.grid.to_steps(plane_offsets(planes, cut.size) * cut.spacing), -1, 0).copy()
    patches = np.empty((len(centres), *offsets.shape[1:]), np.uint8)
    for patch, centre, zoom in zip(patches, centres, np.broadcast_to(zooms, len(centres)), strict=True):
        hu = sample(scan, centre[:, None, None, None] + zoom * offsets)
        patch[:] = np.rint(cut.grey_levels(hu))
    return patches
