"""Training a detector on annotated scans, and running one over many scans."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.special import expit, logit
from sklearn.base import clone

from coldbelief.data.ct import PatchCut, Scan, ScanFile
from coldbelief.data.ct.annotations import DIAMETER, AnnotatedScan
from coldbelief.data.ct.candidates import COORDINATES
from coldbelief.detection.examples import NODULE, Patches, false_hit_examples, first_examples
from coldbelief.estimators.conv import ConvDBNClassifier
from coldbelief.files import file_state
from coldbelief.inference.trials import Outcome, TrialRunner
from coldbelief.learning.batches import stream
from coldbelief.metrics.froc import Froc, Matched, match
from coldbelief.parallel import spread
from coldbelief.studies.nodules import find_nodules
from coldbelief.tasks.recipe import Recipe

FALSE_HITS_A_SCAN = 1.0
FROM_SCANS, FROM_PATCHES = "validation scans", "validation patches"
_SUREST = 1e-15


class Searched(NamedTuple):
    """What a model found in one scan, and a ``digest`` of the scan's voxels."""

    hits: pd.DataFrame
    status: str
    reason: str
    digest: int

    def matched(self, annotated: AnnotatedScan, positive: str) -> Matched:
        points, scores = self.hits[COORDINATES].to_numpy(float), self.hits[f"p_{positive}"].to_numpy(float)
        return match(points, scores, annotated.nodules, annotated.excluded)


class Detector(NamedTuple):
    """A trained model, the digests of the scans that had a part in it, and where its threshold came from."""

    model: ConvDBNClassifier
    seen: np.ndarray
    threshold_from: str


@dataclass(frozen=True, repr=False)
class _Search:
    file: ScanFile

    def __repr__(self) -> str:
        return repr(list(map(file_state, self.file.files)))


def search_scans(model: ConvDBNClassifier, scans: Sequence[AnnotatedScan], folder: Path | None) -> list[Searched]:
    """Search each scan. Finished searches are kept in the ``folder``, so that an interrupted command repeats none."""
    runner = TrialRunner(partial(_search, model), model.digest(), folder)
    outcomes = runner.run("Searching scans", [_Search(scan.file) for scan in scans])
    return [Searched(**outcome | {"hits": pd.DataFrame(outcome["hits"])}) for outcome in outcomes]


def _search(model: ConvDBNClassifier, job: _Search) -> Outcome:
    scan = job.file.read()
    found = find_nodules(model, scan, str(model.positive_))
    return Searched(found.table.to_dict("list"), found.status, found.reason, digest_of(scan))._asdict()


def digest_of(scan: Scan) -> int:
    """Hash a scan's voxels, which are the same in any format and order of axes."""
    return int.from_bytes(hashlib.sha256(scan.hu.data).digest()[:8], "little", signed=True)


def train_detector(
    training: Sequence[AnnotatedScan],
    validation: Sequence[AnnotatedScan],
    cut: PatchCut,
    recipe: Recipe,
    seed: int,
    checkpoint: Path | None,
) -> Detector:
    """Train a first model, add its false hits to the patches, and train again.

    The threshold allows `FALSE_HITS_A_SCAN` in the ``validation`` scans. If they have no nodule that is found then,
    the model keeps the threshold that it derived from its validation patches.
    """
    scans = [*training, *validation]
    settings = recipe.settings(seed, n_filters=recipe.layers, **recipe.fine_tuning)
    model = ConvDBNClassifier(window=cut.window, spacing=cut.spacing, positive=NODULE, **settings)

    def folder(stage: str) -> Path | None:
        return checkpoint and checkpoint / stage

    patches, digests = zip(*spread("Cutting patches", partial(_cut_first, cut, seed), scans), strict=True)
    # The first model only has to make mistakes, so it needs neither chip time nor validation.
    first = clone(model).set_params(sampler="none", validation_fraction=0)
    first.fit(*Patches.join(patches[: len(training)]), checkpoint=folder("first"))
    jobs = list(zip(scans, search_scans(first, scans, folder("mining")), strict=True))
    mined = spread("Cutting false hits", partial(_cut_false_hits, cut, seed), jobs)
    examples = [Patches.join(both) for both in zip(patches, mined, strict=True)]
    if not any(len(scan.nodules) for scan in validation):
        model.fit(*Patches.join(examples), checkpoint=folder("final"))
        return Detector(model, np.array(digests), FROM_PATCHES)

    held = Patches.join(examples[len(training) :])
    model.fit(
        *Patches.join(examples[: len(training)]), X_val=held.pixels, y_val=held.labels, checkpoint=folder("final")
    )
    threshold = _choose_threshold(model, validation, folder("validation"))
    if threshold is not None:
        model.hit_threshold_ = threshold
    return Detector(model, np.array(digests), FROM_PATCHES if threshold is None else FROM_SCANS)


def _cut_first(cut: PatchCut, seed: int, annotated: AnnotatedScan) -> tuple[Patches, int]:
    scan = annotated.file.read()
    digest = digest_of(scan)
    return first_examples(annotated, scan, cut, stream(seed, "places", abs(digest))), digest


def _cut_false_hits(cut: PatchCut, seed: int, job: tuple[AnnotatedScan, Searched]) -> Patches:
    annotated, searched = job
    hits = searched.hits[[*COORDINATES, DIAMETER]].to_numpy(float)
    rng = stream(seed, "false hits", abs(searched.digest))
    return false_hit_examples(annotated, annotated.file.read(), cut, hits, rng)


def _choose_threshold(model: ConvDBNClassifier, scans: Sequence[AnnotatedScan], folder: Path | None) -> float | None:
    searched = search_scans(model, scans, folder)
    matches = [each.matched(scan, NODULE) for each, scan in zip(searched, scans, strict=True)]
    log_odds = Froc(list(map(_in_log_odds, matches))).threshold_for(FALSE_HITS_A_SCAN)
    return None if log_odds is None else float(expit(log_odds))


def _in_log_odds(matched: Matched) -> Matched:
    """Change the scale of the scores, so that half way between two of them means the same everywhere."""

    def convert(scores: np.ndarray) -> np.ndarray:
        return np.where(np.isfinite(scores), logit(scores.clip(_SUREST, 1 - _SUREST)), scores)

    return matched._replace(nodule_scores=convert(matched.nodule_scores), false_scores=convert(matched.false_scores))
