"""The first look at a scan: the network slides over axial slices, and its peaks become seeds."""

from dataclasses import replace
from functools import partial

import numpy as np
from scipy import ndimage

from coldbelief.data.ct import Scan
from coldbelief.data.ct.lungs import LungMask
from coldbelief.detection.classifier import PatchClassifier
from coldbelief.learning.threads import parallel_map
from coldbelief.progress import track

_SLICE_STEP_MM = 2.5
_SAME_PEAK_MM = 3


def sweep(classifier: PatchClassifier, scan: Scan, lungs: LungMask, zoom: float, most: int) -> np.ndarray:
    """Return the world points of the highest peaks, best first."""
    zoomed = replace(classifier, cut=replace(classifier.cut, spacing=min(classifier.cut.spacing * zoom, 10)))
    slices = slices_to_sweep(scan, zoom)
    swept = parallel_map(partial(_peaks, zoomed, scan, lungs, most), slices)
    peaks = np.concatenate(list(track("Scanning", swept, len(slices))))
    points = scan.grid.to_world(peaks[np.argsort(-peaks[:, 3], kind="stable"), :3])
    return points[spaced_out(points, zoom * _SAME_PEAK_MM, most)]


def slices_to_sweep(scan: Scan, zoom: float) -> range:
    """Skip thin slices, and more of them at a higher zoom."""
    step = max(1, int(zoom * _SLICE_STEP_MM / scan.grid.spacing[0] + 0.01))
    return range((len(scan.hu) - 1) % step // 2, len(scan.hu), step)


def spaced_out(points: np.ndarray, distance: float, most: int) -> list[int]:
    """Choose the first points that lie more than ``distance`` from every earlier choice."""
    kept: list[int] = []
    free = np.ones(len(points), bool)
    while free.any() and len(kept) < most:
        kept.append(int(free.argmax()))
        free &= np.square(points - points[kept[-1]]).sum(axis=1) > distance**2
    return kept


def _peaks(classifier: PatchClassifier, scan: Scan, lungs: LungMask, most: int, z: int) -> np.ndarray:
    """Return rows of (z, y, x, log odds) for the local maxima in one slice's lungs."""
    if (box := lungs.box(z)) is None:
        return np.empty((0, 4))
    cut = classifier.cut
    pixel, last_voxel = cut.pixel(scan), np.subtract(scan.hu.shape[1:], 1)
    corner = box[0] - cut.size // 2 * pixel
    shape = np.ceil((box[1] - box[0]) / pixel).astype(int) + cut.size
    logits, first, stride = classifier.model.sweep(cut.region(scan, z, corner, shape))
    odds = classifier.log_odds(np.asarray(logits, float))
    # A patch of even size has its point half a pixel past its centre.
    pixels = first + stride * np.moveaxis(np.indices(odds.shape), 0, -1) + cut.size // 2 - (cut.size - 1) / 2
    voxels = np.insert(np.rint(corner + pixels * pixel).clip(0, last_voxel), 0, z, axis=-1)
    odds[~lungs.contains(voxels)] = -np.inf
    is_peak = (odds == ndimage.maximum_filter(odds, 3)) & np.isfinite(odds)
    peaks = np.c_[voxels[is_peak], odds[is_peak]]
    return peaks[np.argsort(-peaks[:, 3], kind="stable")[:most]]
