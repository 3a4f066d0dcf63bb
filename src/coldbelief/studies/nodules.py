"""Nodules in a CT scan: a patch classifier swept over the lungs, or applied at given candidates."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import softmax

from coldbelief.data.ct import PatchCut, Scan
from coldbelief.data.ct.candidates import COORDINATES
from coldbelief.data.ct.lungs import find_lungs
from coldbelief.data.ct.outlines import Outline
from coldbelief.detection.classifier import PatchClassifier
from coldbelief.detection.hits import Hit, judge, planes_for, search, zoom_for
from coldbelief.errors import InputError
from coldbelief.estimators.conv import ConvDBNClassifier
from coldbelief.learning.threads import parallel_map, reproducible_threads
from coldbelief.status import NO_TISSUE, OK, UNFAMILIAR

N_PICTURES = 10
NO_LUNG = "No lung was found."


@dataclass(frozen=True, eq=False)
class Picture:
    """A hit's patch and its whole slice, both uint8 at the model's spacing, and its (row, column) in the slice."""

    patch: np.ndarray
    slice: np.ndarray
    position: tuple[float, float]


@dataclass(frozen=True, eq=False)
class Findings:
    """The hits in one scan, with the best first.

    Attributes
    ----------
    table : DataFrame
        Has ``rank,coordX,coordY,coordZ,prediction,p_<class>...,diameter_mm,volume_mm3``. Given candidates also have
        their ``row``, and a second model adds ``malignancy_score``. A scan with no lung has no rows.
    outlines, pictures : list
        The outline of every row, and pictures of the first rows.
    n_found : int
        How many rows reach the ``threshold``. If none does and the ``status`` is ok, the scan is negative.
    reason : str
        Why the scan gets no diagnosis, or "" if it gets one.
    """

    table: pd.DataFrame
    outlines: list[Outline]
    pictures: list[Picture]
    threshold: float
    n_found: int
    reason: str

    @property
    def status(self) -> str:
        return {"": OK, NO_LUNG: NO_TISSUE}.get(self.reason, UNFAMILIAR)


def find_nodules(
    model: ConvDBNClassifier,
    scan: Scan,
    positive: str,
    candidates: Any = None,
    *,
    malignancy: ConvDBNClassifier | None = None,
) -> Findings:
    """Find the best hits in the lungs, or judge all ``candidates``, and rank them by the class ``positive``.

    ``candidates`` are world points ``(n, 3)``, and a data frame's index gives their row numbers. ``malignancy`` is a
    second model, whose probability of its own positive class is added to each hit.
    """
    classifier = PatchClassifier.of(model, positive)
    given = None if candidates is None else pd.DataFrame(candidates)
    rows: dict[str, pd.Index] = {}
    in_lungs = np.empty((0, 3))
    with reproducible_threads():
        if given is None:
            lungs = find_lungs(scan)
            hits = search(classifier, scan, lungs)
            in_lungs = scan.grid.to_world(np.argwhere(lungs.cells) * lungs.block)
        else:
            hits, rows = _judge_candidates(classifier, scan, given)
        ratings = {} if malignancy is None else {"malignancy_score": _rate(malignancy, scan, hits)}
    points = np.reshape([hit.point for hit in hits], (-1, 3))
    examined = points if hits else in_lungs
    classes = np.array([str(name) for name in model.classes_])
    probabilities = softmax(np.reshape([hit.logits for hit in hits], (-1, len(classes))), axis=1)
    is_found = probabilities[:, classifier.column] >= classifier.threshold
    likeliest_other = np.where(classes == positive, -1, probabilities).argmax(axis=1)
    table = pd.DataFrame(
        {
            "rank": np.arange(1, len(hits) + 1),
            **rows,
            **dict(zip(COORDINATES, points.T, strict=True)),
            "prediction": np.where(is_found, positive, classes[likeliest_other]),
            **{f"p_{name}": values for name, values in zip(classes, probabilities.T, strict=True)},
            "diameter_mm": np.round([hit.outline.diameter for hit in hits], 2),
            "volume_mm3": np.round([hit.outline.volume for hit in hits], 1),
            **ratings,
        }
    )
    return Findings(
        table,
        [hit.outline for hit in hits],
        [_picture(scan, classifier.cut, point) for point in points[:N_PICTURES]],
        classifier.threshold,
        int(is_found.sum()),
        classifier.reason_to_decline(scan, examined) if len(examined) else NO_LUNG,
    )


def _judge_candidates(
    classifier: PatchClassifier, scan: Scan, candidates: pd.DataFrame
) -> tuple[list[Hit], dict[str, pd.Index]]:
    """Return the candidates as ranked hits, and the column of their row numbers."""
    points = candidates.to_numpy(float).reshape(-1, 3)
    is_inside = scan.grid.contains(points)
    if not is_inside.all():
        raise InputError(f"The candidate at {points[is_inside.argmin()]} lies outside the scan.")
    hits = list(parallel_map(partial(judge, classifier, scan), points))
    order = np.argsort([-hit.log_odds for hit in hits], kind="stable")
    return [hits[index] for index in order], {"row": candidates.index[order]}


def _rate(model: ConvDBNClassifier, scan: Scan, hits: list[Hit]) -> np.ndarray:
    """Return another model's probability of its positive class, over the planes through each hit."""
    rater = PatchClassifier.of(model, str(model.positive_))

    def rate(hit: Hit) -> float:
        (logits,) = rater.logits(scan, hit.point, zoom_for(hit.outline.diameter, rater.cut), planes_for(scan))
        return softmax(logits)[rater.column]

    return np.fromiter(parallel_map(rate, hits), float)


def _picture(scan: Scan, cut: PatchCut, point: np.ndarray) -> Picture:
    voxel, pixel = scan.grid.nearest(point), cut.pixel(scan)
    whole = cut.region(scan, voxel[0], (0, 0), np.ceil(scan.hu.shape[1:] / pixel).astype(int))
    return Picture(cut.patches(scan, [point])[0], whole, tuple(voxel[1:] / pixel))
