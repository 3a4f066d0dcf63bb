"""The patches that a detector learns from, cut from annotated scans."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from coldbelief.data.ct import PatchCut, Scan
from coldbelief.data.ct.annotations import AnnotatedScan
from coldbelief.data.ct.lungs import find_lungs
from coldbelief.data.ct.planes import cut_planes
from coldbelief.detection.hits import MASS_ZOOM, planes_for, zoom_for
from coldbelief.metrics.froc import within

OTHER, NODULE = "0", "1"
_N_OTHERS, _N_DRAWN = 120, 2400
_SHARE_ZOOMED = 0.1
# Anything denser than this may catch a detector's eye, down to faint ground glass.
_CONSPICUOUS_HU = -650
_CLEARANCE_MM = 4
_N_FALSE_HITS = 16
_PLANES_A_FALSE_HIT = 5


class Patches(NamedTuple):
    pixels: np.ndarray
    labels: np.ndarray

    @classmethod
    def of_class(cls, pixels: np.ndarray, label: str) -> "Patches":
        pixels = pixels.reshape(-1, *pixels.shape[-2:])
        return cls(pixels, np.full(len(pixels), label))

    @classmethod
    def join(cls, parts: "Sequence[Patches]") -> "Patches":
        return cls(np.concatenate([part.pixels for part in parts]), np.concatenate([part.labels for part in parts]))


def first_examples(annotated: AnnotatedScan, scan: Scan, cut: PatchCut, rng: np.random.Generator) -> Patches:
    """Cut every plane through each nodule, and one plane through each of some other places in the lungs."""
    centres, diameters = annotated.nodules[:, :3], annotated.nodules[:, 3]
    nodules = cut_planes(scan, cut, centres, [zoom_for(diameter, cut) for diameter in diameters], planes_for(scan))
    points = _other_places(annotated, scan, rng)
    zooms = np.where(rng.random(len(points)) < _SHARE_ZOOMED, rng.uniform(1, MASS_ZOOM, len(points)), 1)
    return Patches.join([Patches.of_class(nodules, NODULE), _others(scan, cut, points, zooms, 1, rng)])


def false_hit_examples(
    annotated: AnnotatedScan, scan: Scan, cut: PatchCut, hits: np.ndarray, rng: np.random.Generator
) -> Patches:
    """Cut planes through the best false ones of some ranked hits, which are rows of x, y, z and diameter."""
    false = hits[_are_clear(annotated, hits[:, :3])][:_N_FALSE_HITS]
    zooms = np.array([zoom_for(diameter, cut) for diameter in false[:, 3]])
    return _others(scan, cut, false[:, :3], zooms, _PLANES_A_FALSE_HIT, rng)


def _others(
    scan: Scan, cut: PatchCut, points: np.ndarray, zooms: np.ndarray, n_planes: int, rng: np.random.Generator
) -> Patches:
    """Cut a few random planes through each point that is no nodule."""
    planes = planes_for(scan)
    parts = [np.empty((0, cut.size, cut.size), np.uint8)]
    for point, zoom in zip(points, zooms, strict=True):
        parts.append(cut_planes(scan, cut, point, zoom, rng.permutation(planes)[:n_planes])[0])
    return Patches.of_class(np.concatenate(parts), OTHER)


def _other_places(annotated: AnnotatedScan, scan: Scan, rng: np.random.Generator) -> np.ndarray:
    """Draw points in the lungs, in equal numbers on open lung, on what stands out within it, and on its walls."""
    lungs = find_lungs(scan)
    cells = np.argwhere(lungs.cells)
    if not len(cells):
        return np.empty((0, 3))
    voxels = (rng.choice(cells, _N_DRAWN) + rng.random((_N_DRAWN, 3))) * lungs.block
    voxels = np.minimum(voxels.astype(int), np.subtract(scan.hu.shape, 1))
    voxels = voxels[_are_clear(annotated, scan.grid.to_world(voxels))]
    is_dense = scan.hu[tuple(voxels.T)] > _CONSPICUOUS_HU
    is_inner = lungs.grown(-2 * _CLEARANCE_MM, scan.grid.spacing).contains(voxels)
    kinds = (~is_dense, is_dense & is_inner, is_dense & ~is_inner)
    return scan.grid.to_world(np.concatenate([voxels[kind][: _N_OTHERS // len(kinds)] for kind in kinds]))


def _are_clear(annotated: AnnotatedScan, points: np.ndarray) -> np.ndarray:
    """Mark the points that lie well away from every nodule and excluded finding."""
    return within(points, np.r_[annotated.nodules, annotated.excluded], _CLEARANCE_MM).sum(axis=1) == 0
