"""A classifier of patches, as the search for nodules uses it."""

import statistics
from dataclasses import dataclass
from typing import Self, cast

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import logsumexp

from coldbelief.data.ct import PatchCut, Scan
from coldbelief.data.ct.patches import NO_CUT
from coldbelief.data.ct.planes import cut_planes
from coldbelief.data.tables.columns import listed
from coldbelief.errors import InputError
from coldbelief.estimators.conv import ConvDBNClassifier
from coldbelief.estimators.protocols import Classifier, Predictor
from coldbelief.learning.batches import evenly_spaced

# For a model that recorded none. It is a little above what models of LUNA16's patches derive for themselves.
_USUAL_THRESHOLD = 0.75
_N_EXAMINED = 24


def patch_cut(model: Predictor) -> PatchCut:
    """Return how the model's patches were cut, or refuse a model that does not know."""
    if model.needs_.ct is None:
        raise InputError(NO_CUT)
    return PatchCut(*model.needs_.ct)


def require_detector(model: Predictor) -> None:
    """Refuse a model that cannot judge the hits in a scan."""
    patch_cut(model)
    if (n_classes := len(cast(Classifier, model).classes_)) != 2:
        raise InputError(f"A scan needs a model of two classes, and this one has {n_classes}.")
    if not model.needs_.centred:
        raise InputError("A scan needs a model that keeps position, and this one was trained with --pooling average.")


@dataclass(frozen=True)
class PatchClassifier:
    """A model, the way its patches are cut, and the ``column`` of the class that is sought."""

    model: ConvDBNClassifier
    cut: PatchCut
    column: int

    @classmethod
    def of(cls, model: ConvDBNClassifier, positive: str) -> Self:
        cut, classes = patch_cut(model), [str(name) for name in model.classes_]
        if positive not in classes:
            raise InputError(f"The model has no class {positive!r}. Its classes are: {listed(classes)}.")
        return cls(model, cut, classes.index(positive))

    @property
    def threshold(self) -> float:
        """The probability from which a hit is a finding."""
        own = self.model.hit_threshold_
        return max(self.model.threshold_ or 0, _USUAL_THRESHOLD) if own is None else own

    def reason_to_decline(self, scan: Scan, points: np.ndarray) -> str:
        """Say why most axial patches at these world points are unfamiliar, or return "" if they are not."""
        reasons = self.model.examine(self.cut.patches(scan, points[evenly_spaced(len(points), _N_EXAMINED)])).reason
        given = reasons[reasons != ""].tolist()
        return statistics.mode(given) if len(given) > len(reasons) / 2 else ""

    def logits(self, scan: Scan, points: ArrayLike, zoom: float, planes: np.ndarray) -> np.ndarray:
        """Average the logits over some planes through each world point. The result has shape (points, classes)."""
        patches = cut_planes(scan, self.cut, points, zoom, planes)
        logits = self.model.score_patches(patches.reshape(-1, *patches.shape[2:]))
        return np.asarray(logits, float).reshape(*patches.shape[:2], -1).mean(axis=1)

    def log_odds(self, logits: np.ndarray) -> np.ndarray:
        """Set the class that is sought against all others, along the last axis."""
        return logits[..., self.column] - logsumexp(np.delete(logits, self.column, axis=-1), axis=-1)
