"""From the seeds of a sweep to hits: each is centred, outlined, judged in nine planes, and merged with its like."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial

import numpy as np
from scipy.special import logit

from coldbelief.data.ct import PatchCut, Scan
from coldbelief.data.ct.lungs import TISSUE_HU, LungMask
from coldbelief.data.ct.outlines import Outline, trace_outline
from coldbelief.data.ct.planes import N_UPRIGHT, PLANES
from coldbelief.detection.classifier import PatchClassifier
from coldbelief.detection.sweep import spaced_out, sweep
from coldbelief.learning.threads import parallel_map

N_HITS = 50
MASS_ZOOM = 3
# For each sweep: its zoom, how far beyond the lungs it looks, how many seeds it gives, and how many may fail.
_SWEEPS = ((1, 0, 600, 64), (MASS_ZOOM, 15, 80, 16))
_SEEDS_AT_ONCE = 16
# A nodule that is wider than this share of a patch is seen from further away.
_WIDEST_SHARE = 0.55
_LARGEST_ZOOM = 4
_THINNEST_SCAN_MM = 10
# Hits within this distance of an outline, or within this share of its diameter, belong to it.
_SAME_NODULE_MM, _RIM_SHARE = 4, 0.2
_FAR_LARGER = 2
_BONE_HU, _CORE_MM, _ATTACHED_SHARE = 200, 2, 0.3
_SAME_CENTRE_MM = 1.5


@dataclass(frozen=True, eq=False)
class Hit:
    """A world point, the outline of what lies there, and the model's mean logits over the planes through it."""

    point: np.ndarray
    outline: Outline
    logits: np.ndarray
    log_odds: float


def zoom_for(diameter: float, cut: PatchCut) -> float:
    """Return the zoom at which a nodule fits into a patch, with some lung around it."""
    return float(np.clip(diameter / (_WIDEST_SHARE * cut.size * cut.spacing), 1, _LARGEST_ZOOM))


def planes_for(scan: Scan) -> np.ndarray:
    """Return all nine planes, or only the axial one for a scan of a few slices, which has no third dimension."""
    depth = (len(scan.hu) - 1) * scan.grid.spacing[0]
    return PLANES if depth >= _THINNEST_SCAN_MM else PLANES[:1]


def judge(classifier: PatchClassifier, scan: Scan, point: np.ndarray) -> Hit:
    """Outline and score one point. The result depends on nothing else, so a hit scores alike as a candidate."""
    outline = trace_outline(scan, point)
    zoom = zoom_for(outline.diameter, classifier.cut)
    (logits,) = classifier.logits(scan, point, zoom, planes_for(scan))
    return Hit(point, outline, logits, float(classifier.log_odds(logits)))


def ranked(hits: Iterable[Hit]) -> list[Hit]:
    return sorted(hits, key=lambda hit: -hit.log_odds)


def search(classifier: PatchClassifier, scan: Scan, lungs: LungMask) -> list[Hit]:
    """Return the best hits in the lungs, one for each nodule, with the best first."""
    at_seeds: list[Hit] = []
    for zoom, margin, n_swept, n_judged in _SWEEPS:
        points = sweep(classifier, scan, lungs.grown(margin, scan.grid.spacing), zoom, n_swept)
        at_seeds += _judge_seeds(classifier, scan, _best_seeds(classifier, scan, points, zoom).round(2), n_judged)
    centres = np.reshape([hit.outline.centroid for hit in ranked(at_seeds)], (-1, 3)).round(2)
    centres = centres[scan.grid.contains(centres)]
    centres = centres[spaced_out(centres, _SAME_CENTRE_MM, len(centres))]
    at_centres = parallel_map(partial(judge, classifier, scan), centres)
    hits = [hit for hit in (*at_centres, *at_seeds) if not (_is_cut_off(scan, hit) or _is_bone(scan, hit))]
    return _one_hit_a_nodule(ranked(hits), logit(classifier.threshold))[:N_HITS]


def _is_cut_off(scan: Scan, hit: Hit) -> bool:
    """Tell whether a hit is centred at an end of the scan. The top of the diaphragm looks like a nodule there."""
    if len(planes_for(scan)) == 1:
        return False
    z = scan.grid.to_voxels(hit.outline.centroid)[0]
    slices_from_end = min(z, len(scan.hu) - 1 - z)
    return bool(slices_from_end < max(0.5, hit.outline.diameter / 4 / scan.grid.spacing[0]))


def _is_bone(scan: Scan, hit: Hit) -> bool:
    """Tell whether a hit is dense and juts from the wall, as a rib or a spur does. A calcified nodule lies free."""

    def densities(points: np.ndarray) -> np.ndarray:
        return scan.hu[tuple(scan.grid.nearest(points).T)]

    core = densities(Outline.ball(hit.point, _CORE_MM).surface(0))
    around = densities(hit.outline.surface(_SAME_NODULE_MM))
    return bool(np.median(core) > _BONE_HU and np.mean(around > TISSUE_HU) > _ATTACHED_SHARE)


def _judge_seeds(classifier: PatchClassifier, scan: Scan, seeds: np.ndarray, n_misses: int) -> list[Hit]:
    """Judge seeds in order until so many have missed the threshold.

    Seeds within a finding are passed over, so that large nodules do not crowd out small ones.
    """
    hits: list[Hit] = []
    while len(seeds) and n_misses > 0:
        batch, seeds = seeds[:_SEEDS_AT_ONCE], seeds[_SEEDS_AT_ONCE:]
        for hit in parallel_map(partial(judge, classifier, scan), batch):
            hits.append(hit)
            if hit.log_odds < logit(classifier.threshold):
                n_misses -= 1
            else:
                seeds = seeds[~hit.outline.contains(seeds, _SAME_CENTRE_MM)]
    return hits


def _best_seeds(classifier: PatchClassifier, scan: Scan, points: np.ndarray, zoom: float) -> np.ndarray:
    """Sort seeds by the three upright planes alone, which already tell most vessels from nodules."""
    planes = planes_for(scan)[:N_UPRIGHT]
    parts = [points[start : start + _SEEDS_AT_ONCE] for start in range(0, len(points), _SEEDS_AT_ONCE)]
    logits = parallel_map(partial(classifier.logits, scan, zoom=zoom, planes=planes), parts)
    log_odds = np.concatenate([np.empty(0), *map(classifier.log_odds, logits)])
    return points[np.argsort(-log_odds, kind="stable")]


def _one_hit_a_nodule(hits: list[Hit], threshold: float) -> list[Hit]:
    """Drop the hits that lie on a better one, or within a far larger finding, as a lobe lies within a mass."""
    findings = [hit for hit in hits if hit.log_odds >= threshold]
    kept: list[Hit] = []
    for hit in hits:
        larger = [other for other in findings if _is_far_larger(other, hit)]
        is_part = any(other.outline.contains(hit.point[None])[0] for other in larger)
        if not is_part and not any(_lies_on(hit, better) for better in kept):
            kept.append(hit)
    return kept


def _is_far_larger(hit: Hit, other: Hit) -> bool:
    return hit.outline.diameter > _FAR_LARGER * other.outline.diameter


def _lies_on(hit: Hit, other: Hit) -> bool:
    """Tell whether a hit is at the rim of another, or whether the two overlap and are of like size."""
    if other.outline.contains(hit.point[None], max(_SAME_NODULE_MM, _RIM_SHARE * other.outline.diameter))[0]:
        return True
    distance = np.linalg.norm(hit.outline.centroid - other.outline.centroid)
    return bool(2 * distance < hit.outline.diameter + other.outline.diameter) and not _is_far_larger(hit, other)
