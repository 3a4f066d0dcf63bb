"""The outline of a nodule, from rays that leave its centre.

A ray ends where the density has fallen half way from the nodule's to the lung's. One that runs on far beyond its
neighbours has entered a vessel or the chest wall. There the outline goes on as a sphere, up to the lung's wall.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import ndimage
from scipy.spatial import ConvexHull

from coldbelief.data.ct.lungs import TISSUE_HU
from coldbelief.data.ct.planes import sample
from coldbelief.data.ct.scan import Grid, Scan

_N_RAYS = 200
_N_NEIGHBOURS = 19
# Steps along a ray are 0.4 mm at first, and then grow, so that large and small nodules get as many.
_REACH_MM = np.r_[np.arange(0, 6, 0.4), 6 * 1.07 ** np.arange(38)]
_DENSITIES_HU = (-1000, 100)
_SMALLEST_RADIUS_MM = 1.0
# How much longer than its neighbours, and than all rays, a ray may be.
_BEYOND_NEIGHBOURS, _BEYOND_ALL = 1.25, 2.0
_WALL_WITHIN = 3
_FEWEST_ENDS = 12
_MOST_MOVES = 6
_SETTLED, _SETTLED_MM = 0.05, 0.3
_FIRST_RADIUS_MM = 2.0
_STRAY_MM = 3
_POINTS_AT_ONCE = 4096
# How far beyond an outline ground glass is looked for, and how far from its centre the lung is taken to be clear.
_HAZE_MM, _CLEAR_MM = (2, 5), (18, 35)
_DENSEST_SPECK_HU, _FAINTEST_HAZE_HU = -200, 70


def _even_directions(count: int) -> np.ndarray:
    """Spread unit vectors evenly, along a Fibonacci spiral."""
    heights = 1 - (2 * np.arange(count) + 1) / count
    angles = np.arange(count) * np.pi * (3 - np.sqrt(5))
    widths = np.sqrt(1 - heights**2)
    return np.c_[widths * np.cos(angles), widths * np.sin(angles), heights]


_DIRECTIONS = _even_directions(_N_RAYS)
_NEIGHBOURS = np.argsort(-_DIRECTIONS @ _DIRECTIONS.T, axis=1, kind="stable")[:, :_N_NEIGHBOURS]


@dataclass(frozen=True, eq=False)
class Outline:
    """A closed surface, as its distance from a world point in each of some fixed directions, in millimetres."""

    centre: np.ndarray
    radii: np.ndarray

    @classmethod
    def ball(cls, centre: np.ndarray, radius: float) -> "Outline":
        return cls(np.asarray(centre, float), np.full(_N_RAYS, radius))

    @cached_property
    def diameter(self) -> float:
        """The diameter of the sphere that has the same volume, which is how LUNA16 gives sizes."""
        return 2 * float(np.cbrt(np.mean(self.radii**3)))

    @property
    def volume(self) -> float:
        return np.pi / 6 * self.diameter**3

    @cached_property
    def centroid(self) -> np.ndarray:
        return self.centre + 0.75 * self.radii**4 @ _DIRECTIONS / np.sum(self.radii**3)

    def surface(self, margin: float) -> np.ndarray:
        """Return world points that lie ``margin`` millimetres outside the outline, one on each ray."""
        return self.centre + (self.radii + margin)[:, None] * _DIRECTIONS

    def contains(self, points: np.ndarray, margin: float = 0) -> np.ndarray:
        """Tell which of the world points ``(n, 3)`` lie inside, or at most ``margin`` millimetres outside."""
        offsets = points - self.centre
        distances = np.linalg.norm(offsets, axis=1) - margin
        inside = distances <= self.radii.min()
        unsure = np.flatnonzero(~inside & (distances <= self.radii.max()))
        for start in range(0, len(unsure), _POINTS_AT_ONCE):
            part = unsure[start : start + _POINTS_AT_ONCE]
            inside[part] = distances[part] <= self._radii_towards(offsets[part])
        return inside

    def voxels(self, grid: Grid) -> np.ndarray:
        """List the voxels ``(n, 3)`` whose centres lie inside. The one at the outline's centre always counts."""
        middle = grid.nearest(self.centre)
        reach = np.ceil(abs(grid.to_steps(_DIRECTIONS * self.radii.max())).max(axis=0)).astype(int) + 1
        first, end = np.maximum(middle - reach, 0), np.minimum(middle + reach + 1, grid.shape)
        box = first + np.indices(end - first).reshape(3, -1).T
        return box[self.contains(grid.to_world(box)) | (box == middle).all(axis=1)]

    def _radii_towards(self, offsets: np.ndarray) -> np.ndarray:
        """Interpolate between the nearest rays."""
        cosines = offsets @ _DIRECTIONS.T / np.linalg.norm(offsets, axis=1, keepdims=True)
        weights = np.maximum(cosines - (1 - 6 / _N_RAYS), 0) ** 2
        return weights @ self.radii / weights.sum(axis=1)


def trace_outline(scan: Scan, point: np.ndarray) -> Outline:
    """Outline what lies at a world point. If nothing there has an edge, the outline is a ball of 2 mm."""
    reach = np.moveaxis(scan.grid.to_steps(_DIRECTIONS[:, None] * _REACH_MM[:, None]), -1, 0).copy()

    def densities(centre: np.ndarray) -> np.ndarray:
        return sample(scan, scan.grid.to_voxels(centre)[:, None, None] + reach).clip(*_DENSITIES_HU)

    outline = _settle(densities, point, _FIRST_RADIUS_MM, None) or Outline.ball(point, _SMALLEST_RADIUS_MM)
    level = _haze_level(densities(outline.centre), outline.diameter / 2)
    if level is None:
        return outline
    return _settle(lambda centre: _smoothed(densities(centre)), point, outline.diameter, level) or outline


def _settle(
    densities: Callable[[np.ndarray], np.ndarray], point: np.ndarray, radius: float, fixed_level: float | None
) -> Outline | None:
    """Outline again and again from the last outline's centroid, for as long as that stays with the point."""
    outline, centre = None, point
    for _ in range(_MOST_MOVES):
        hu = densities(centre)
        level = fixed_level or (_core_density(hu, radius) + _lung_around(hu, radius)) / 2
        edges = _edges(hu, level, radius)
        if np.isfinite(edges).sum() < _FEWEST_ENDS:
            break
        traced = Outline(centre, _closed(edges, hu < level))
        if not traced.contains(point[None], _STRAY_MM)[0]:
            break
        change = abs(traced.diameter / 2 - radius) + np.linalg.norm(traced.centroid - centre)
        outline, centre, radius = traced, traced.centroid, traced.diameter / 2
        if change < _SETTLED * radius + _SETTLED_MM:
            break
    return outline


def _core_density(hu: np.ndarray, radius: float) -> float:
    return float(np.median(hu[:, radius / 2 >= _REACH_MM]))


def _lung_around(hu: np.ndarray, radius: float) -> float:
    """Return the density of the lung next to a nodule, or else of any that the rays reach."""
    is_lung = hu < min(TISSUE_HU, _core_density(hu, radius))
    is_near = is_lung & (radius < _REACH_MM) & (2 * radius + 5 > _REACH_MM)
    lung = hu[is_near if is_near.any() else is_lung]
    return float(np.median(lung)) if len(lung) else _DENSITIES_HU[0]


def _clear_lung(hu: np.ndarray) -> float:
    """Return the density of the lung at a distance, beyond any ground glass."""
    far = hu[:, (_CLEAR_MM[0] < _REACH_MM) & (_CLEAR_MM[1] > _REACH_MM)]
    lung = far[far < TISSUE_HU]
    return float(np.median(lung)) if len(lung) else TISSUE_HU


def _haze_level(hu: np.ndarray, radius: float) -> float | None:
    """Return the density at the edge of ground glass, if a faint outline is only a denser speck within that."""
    in_shell = (radius + _HAZE_MM[0] < _REACH_MM) & (radius + _HAZE_MM[1] > _REACH_MM)
    if _core_density(hu, radius) > _DENSEST_SPECK_HU or not in_shell.any():
        return None
    haze, lung = float(np.median(hu[:, in_shell])), _clear_lung(hu)
    return (haze + lung) / 2 if lung + _FAINTEST_HAZE_HU < haze < TISSUE_HU else None


def _smoothed(hu: np.ndarray) -> np.ndarray:
    """Average neighbouring samples, so that noise does not end the rays through faint ground glass."""
    return ndimage.uniform_filter1d(hu[_NEIGHBOURS[:, :7]].mean(axis=1), 3, axis=1, mode="nearest")


def _edges(hu: np.ndarray, level: float, radius: float) -> np.ndarray:
    """Find where each ray of densities leaves the nodule. It is NaN for a ray that runs into other tissue."""
    is_outside = (hu < level) & (radius / 3 < _REACH_MM)
    rays, after = np.arange(_N_RAYS), is_outside.argmax(axis=1)
    if not after.any():
        return np.full(_N_RAYS, np.nan)
    inner, outer = hu[rays, after - 1], hu[rays, after]
    share = ((inner - level) / np.maximum(inner - outer, 1e-3)).clip(0, 1)
    edges = _REACH_MM[after - 1] + share * (_REACH_MM[after] - _REACH_MM[after - 1])
    edges = np.where(after > 0, np.maximum(edges, _SMALLEST_RADIUS_MM), np.nan)
    edges[edges > _BEYOND_ALL * np.nanmedian(edges)] = np.nan
    nearby = np.sort(edges[_NEIGHBOURS], axis=1)
    usual = nearby[rays, (np.isfinite(nearby).sum(axis=1) - 1) // 2]
    return np.where(edges <= _BEYOND_NEIGHBOURS * usual, edges, np.nan)


def _closed(edges: np.ndarray, is_lung: np.ndarray) -> np.ndarray:
    """Give the rays without an edge the radius of a sphere through the others, but stop them at the lung's wall."""
    has_edge = np.isfinite(edges)
    if has_edge.all():
        return edges
    ends = (_DIRECTIONS * edges[:, None])[has_edge]
    size = np.median(edges[has_edge])
    farthest_lung = np.where(is_lung & (_WALL_WITHIN * size + 2 > _REACH_MM), _REACH_MM, 0).max(axis=1)
    to_wall = _to_hull(_DIRECTIONS * farthest_lung[:, None])
    to_sphere = np.minimum(_to_sphere(ends), _BEYOND_NEIGHBOURS * size)
    return np.where(has_edge, edges, np.maximum(np.minimum(to_sphere, to_wall), _to_hull(ends)))


def _to_sphere(points: np.ndarray) -> np.ndarray:
    """Return each ray's distance to the sphere that fits the points by least squares."""
    solution = np.linalg.lstsq(np.c_[2 * points, np.ones(len(points))], np.square(points).sum(axis=1))[0]
    towards_centre = _DIRECTIONS @ solution[:3]
    return towards_centre + np.sqrt(np.maximum(towards_centre**2 + solution[3], 0))


def _to_hull(points: np.ndarray) -> np.ndarray:
    """Return each ray's distance to the convex hull of the points and of a small ball around the centre."""
    faces = ConvexHull(np.r_[points, _SMALLEST_RADIUS_MM * _DIRECTIONS[::8]], qhull_options="QJ").equations
    return 1 / (_DIRECTIONS @ (faces[:, :3] / -faces[:, 3:]).T).max(axis=1)
