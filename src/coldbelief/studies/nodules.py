"""Nodules in a CT scan: a patch classifier swept over the lungs, or applied at given candidates."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from scipy import ndimage
from scipy.special import logsumexp

from coldbelief.data.ct import PatchCut, Scan
from coldbelief.data.ct.candidates import COORDINATES
from coldbelief.data.ct.lungs import TISSUE_HU, LungMask, find_lungs
from coldbelief.data.ct.patches import NO_CUT
from coldbelief.data.tables.columns import listed
from coldbelief.errors import InputError
from coldbelief.estimators.conv import ConvDBNClassifier
from coldbelief.estimators.protocols import Predictor
from coldbelief.learning.threads import parallel_map, reproducible_threads
from coldbelief.progress import track

N_HITS = 50
N_PICTURES = 10
_N_RESCORED = 300
_SLICE_STEP_MM = 1.25
_SAME_PEAK_MM = 3
_SAME_NODULE_MM = 8
_LARGE_NODULE_MM = 30
_NEARLY_AS_GOOD = 0.9


@dataclass(frozen=True, eq=False)
class Picture:
    """A hit's patch and its whole slice, both uint8 at the model's spacing, and its (row, column) in the slice."""

    patch: np.ndarray
    slice: np.ndarray
    position: tuple[float, float]


@dataclass(frozen=True, eq=False)
class Findings:
    """``table`` is ``rank,coordX,coordY,coordZ,prediction,p_<class>...``, and ``pictures`` show its first rows.

    Given candidates also have their ``row``. A scan with no lung has an empty table.
    """

    table: pd.DataFrame
    pictures: list[Picture]


def patch_cut(model: Predictor) -> PatchCut:
    """Return how the model's patches were cut, or refuse a model that does not know."""
    if model.needs_.ct is None:
        raise InputError(NO_CUT)
    return PatchCut(*model.needs_.ct)


def find_nodules(model: ConvDBNClassifier, scan: Scan, positive: str, candidates: Any = None) -> Findings:
    """The best hits in the lungs, or else all ``candidates``, ranked by the probability of class ``positive``.

    ``candidates`` are world points ``(n, 3)``. A data frame's index gives their row numbers.
    """
    cut, classes = patch_cut(model), [str(name) for name in model.classes_]
    if positive not in classes:
        raise InputError(f"The model has no class {positive!r}. Its classes are: {listed(classes)}.")
    column = classes.index(positive)
    given = None if candidates is None else pd.DataFrame(candidates)
    points = _search(model, scan, cut, column) if given is None else given.to_numpy(float).reshape(-1, 3)
    if not scan.grid.contains(points).all():
        raise InputError(f"The candidate at {points[scan.grid.contains(points).argmin()]} lies outside the scan.")
    patches = cut.patches(scan, points)
    probabilities = model.predict_proba(patches) if len(points) else np.empty((0, len(classes)))
    order = np.argsort(-probabilities[:, column], kind="stable")
    if given is None:
        order = order[_one_hit_a_nodule(scan, points[order], probabilities[order, column])]
    table = pd.DataFrame(
        {
            "rank": np.arange(1, len(order) + 1),
            **({} if given is None else {"row": given.index[order]}),
            **dict(zip(COORDINATES, (points.round(2) if given is None else points)[order].T, strict=True)),
            "prediction": model.call(probabilities[order]).astype(str),
            **{f"p_{name}": values for name, values in zip(classes, probabilities[order].T, strict=True)},
        }
    )
    return Findings(table, [_picture(scan, cut, points[index], patches[index]) for index in order[:N_PICTURES]])


def _search(model: ConvDBNClassifier, scan: Scan, cut: PatchCut, column: int) -> np.ndarray:
    """The world points of the voxels that the sweep scores highest, best first."""
    lungs = find_lungs(scan)
    slices = range(0, len(scan.hu), max(1, int(_SLICE_STEP_MM / scan.grid.spacing[0] + 0.01)))
    with reproducible_threads():
        swept = parallel_map(partial(_peaks, model, scan, cut, lungs, column), slices)
        peaks = np.concatenate(list(track("Scanning", swept, len(slices))))
    points = scan.grid.to_world(peaks[np.argsort(-peaks[:, 3], kind="stable"), :3])
    kept: list[int] = []
    free = np.ones(len(points), bool)
    while free.any() and len(kept) < _N_RESCORED:
        kept.append(int(free.argmax()))
        free &= np.square(points - points[kept[-1]]).sum(axis=1) > _SAME_PEAK_MM**2
    return points[kept]


def _peaks(model: ConvDBNClassifier, scan: Scan, cut: PatchCut, lungs: LungMask, column: int, z: int) -> np.ndarray:
    """Rows of (z, y, x, log odds) for the local maxima in one slice's lungs."""
    if (box := lungs.box(z)) is None:
        return np.empty((0, 4))
    pixel, last_voxel = cut.pixel(scan), np.subtract(scan.hu.shape[1:], 1)
    corner = box[0] - cut.size // 2 * pixel
    shape = np.ceil((box[1] - box[0]) / pixel).astype(int) + cut.size
    logits, first, stride = model.sweep(cut.region(scan, z, corner, shape))
    logits = np.asarray(logits, float)
    odds = logits[..., column] - logsumexp(np.delete(logits, column, axis=-1), axis=-1)
    # A patch of even size has its point half a pixel past its centre.
    pixels = first + stride * np.moveaxis(np.indices(odds.shape), 0, -1) + cut.size // 2 - (cut.size - 1) / 2
    voxels = np.insert(np.rint(corner + pixels * pixel).clip(0, last_voxel), 0, z, axis=-1)
    odds[~lungs.contains(voxels)] = -np.inf
    is_peak = (odds == ndimage.maximum_filter(odds, 3)) & np.isfinite(odds)
    peaks = np.c_[voxels[is_peak], odds[is_peak]]
    return peaks[np.argsort(-peaks[:, 3], kind="stable")[:_N_RESCORED]]


def _one_hit_a_nodule(scan: Scan, ranked: np.ndarray, scores: np.ndarray) -> list[int]:
    """Points belong to a better one that is close, or joined to them through tissue. One stands for each set."""
    nodules: list[list[int]] = []
    for index, point in enumerate(ranked):
        bests = ranked[[members[0] for members in nodules]]
        distances = np.linalg.norm(bests - point, axis=1)
        for near in np.flatnonzero(distances <= _LARGE_NODULE_MM):
            if distances[near] <= _SAME_NODULE_MM or _joined(scan, point, bests[near]):
                nodules[near].append(index)
                break
        else:
            nodules.append([index])
    # A large nodule may score best in a slice through its very top. A more central point is taken if it scores
    # nearly as well, and keeps the nodule's rank.
    best_scores = np.append(scores[[members[0] for members in nodules]], 0)
    floors = np.maximum(_NEARLY_AS_GOOD * best_scores[:-1], best_scores[1:])
    good = ([each for each in members if scores[each] >= floor] for members, floor in zip(nodules, floors, strict=True))
    return [members[_most_central(ranked[members])] for members in good][:N_HITS]


def _most_central(points: np.ndarray) -> int:
    return int(np.linalg.norm(points - points.mean(axis=0), axis=1).round(2).argmin())


def _joined(scan: Scan, one: np.ndarray, other: np.ndarray) -> bool:
    # The ends are left out, as a hit may lie just off the edge of its nodule.
    line = one + np.linspace(0.15, 0.85, 20)[:, None] * (other - one)
    return bool((scan.hu[tuple(scan.grid.nearest(line).T)] > TISSUE_HU).all())


def _picture(scan: Scan, cut: PatchCut, point: np.ndarray, patch: np.ndarray) -> Picture:
    voxel, pixel = scan.grid.nearest(point), cut.pixel(scan)
    whole = cut.region(scan, voxel[0], (0, 0), np.ceil(scan.hu.shape[1:] / pixel).astype(int))
    return Picture(patch, whole, tuple(voxel[1:] / pixel))
