"""A scan's voxels, and where they lie in the patient."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import permutations
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from coldbelief.errors import InputError

MAX_VOXELS = 2**29
_SPACINGS_MM = (0.05, 20)
_MAX_EXTENT_MM = 2500
_MOST_BONE = 0.2
# A point midway between two voxels must go the same way whatever the rounding in the file's header.
_NUDGE = 1e-3


@dataclass(frozen=True, eq=False)
class Grid:
    """``affine`` takes an array index, with a 1 appended, to LPS world millimetres (x, y, z)."""

    shape: tuple[int, ...]
    affine: np.ndarray

    @classmethod
    def checked(cls, name: str, shape: tuple[int, ...], steps: ArrayLike, origin: ArrayLike) -> "Grid":
        """From a header. Each row of ``steps`` is the move in the world for one step along that array axis."""
        if math.prod(shape) > MAX_VOXELS:
            raise InputError(f"{name} has {math.prod(shape):,} voxels; the limit is {MAX_VOXELS:,}.")
        affine = np.eye(4)
        affine[:3, :3], affine[:3, 3] = np.transpose(steps), origin
        grid = cls(shape, affine)
        if not np.isfinite(affine).all() or abs(np.linalg.det(affine)) <= 0.1 * grid.spacing.prod():
            raise InputError(f"{name} has no usable position, orientation or spacing.")
        smallest, largest = _SPACINGS_MM
        if min(grid.spacing) < smallest or max(grid.spacing) > largest or max(grid.spacing * shape) > _MAX_EXTENT_MM:
            sizes = " x ".join(f"{size:g}" for size in grid.spacing[::-1])
            raise InputError(f"{name} has voxels of {sizes} mm, which does not fit a CT scan of a patient.")
        return grid

    @property
    def spacing(self) -> np.ndarray:
        """Millimetres between voxels along each array axis."""
        return np.linalg.norm(self.affine[:3, :3], axis=0)

    def to_world(self, voxels: ArrayLike) -> np.ndarray:
        return np.asarray(voxels) @ self.affine[:3, :3].T + self.affine[:3, 3]

    def to_voxels(self, points: ArrayLike) -> np.ndarray:
        return self.to_steps(np.asarray(points) - self.affine[:3, 3])

    def to_steps(self, offsets: ArrayLike) -> np.ndarray:
        """Turn moves in the world into moves along the array's axes."""
        return np.asarray(offsets) @ np.linalg.inv(self.affine[:3, :3]).T

    def nearest(self, points: ArrayLike) -> np.ndarray:
        return np.floor(self.to_voxels(points) + 0.5 + _NUDGE).clip(0, np.subtract(self.shape, 1)).astype(int)

    def contains(self, points: ArrayLike) -> np.ndarray:
        half = np.divide(self.shape, 2)
        return (abs(self.to_voxels(points) + 0.5 - half) <= half + _NUDGE).all(axis=-1)


@dataclass(frozen=True, eq=False)
class Scan:
    """``hu`` is int16, with axes that run towards the head, the back and the patient's left, as nearly as may be."""

    hu: np.ndarray
    affine: np.ndarray

    @classmethod
    def upright(cls, stored: np.ndarray, affine: np.ndarray) -> "Scan":
        """From voxels in any order and direction of axes."""
        steps, origin = affine[:3, :3].T, affine[:3, 3]
        cosines = abs(steps) / np.linalg.norm(steps, axis=1, keepdims=True)
        order = max(permutations(range(3)), key=lambda order: cosines[order, (2, 1, 0)].sum())
        hu, steps = stored.transpose(order), steps[list(order)]
        for axis in np.flatnonzero(steps[(0, 1, 2), (2, 1, 0)] < 0):
            origin = origin + (hu.shape[axis] - 1) * steps[axis]
            hu, steps[axis] = np.flip(hu, int(axis)), -steps[axis]
        # NIfTI keeps its geometry in float32. Rounded, it equals that of the DICOM files that it was made from.
        steps = steps.astype(np.float32).astype(float).round(6)
        return cls(np.ascontiguousarray(hu), np.r_[np.c_[steps.T, origin.round(4)], [[0, 0, 0, 1]]])

    @property
    def grid(self) -> Grid:
        return Grid(self.hu.shape, self.affine)


def store_rounded(path: Path, target: np.ndarray, planes: Iterable[np.ndarray]) -> None:
    """Fill int16 ``target`` with the planes of a file, rounded."""
    for plane, values in zip(target, planes, strict=True):
        if values.dtype.kind == "f" and not np.isfinite(values).all():
            raise InputError(f"{path} contains NaN or infinity.")
        plane[:] = values if values.dtype == np.int16 else np.rint(values.astype(np.float32)).clip(-(2**15), 2**15 - 1)


def require_hounsfield(name: str, hu: np.ndarray) -> None:
    """Refuse masks, other modalities, and copies that were rescaled, offset or clipped to a narrow window."""
    sample = hu[:: 1 + len(hu) // 32]
    air_share = np.mean((sample > -1100) & (sample < -500))
    # An offset copy's padding passes for air, but its soft tissue is then as dense as bone.
    if air_share < 1e-3:
        problem = "with no air or lung (-1100 to -500)"
    elif np.count_nonzero(sample > 700) > _MOST_BONE * np.count_nonzero(sample >= -500):
        problem = "and much of the body is as dense as bone, so an offset such as 1024 may have been added"
    else:
        return
    raise InputError(
        f"{name} is not a CT scan in Hounsfield units: its values run from {hu.min()} to {hu.max()}, {problem}."
    )
