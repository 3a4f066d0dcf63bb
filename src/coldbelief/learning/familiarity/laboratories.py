"""The laboratories whose inputs a model knows: the one that it was trained on, and any that it was adapted to."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple, Self

import numpy as np
import torch

from coldbelief.errors import InputError
from coldbelief.learning.batches import evenly_spaced
from coldbelief.learning.checkpoint import Tensors, nest, unnest
from coldbelief.learning.familiarity.correction import Correction, folds_of
from coldbelief.learning.familiarity.regions import Interval, Mixture, Ranges, Region, Subspace

Descriptions = dict[str, np.ndarray]
"""Arrays with a row for each input, by the name of the check that judges them."""

_MOST_CROSS_FITTED = 4096
# In nats. A laboratory that is likelier than another by less than this may as well be that other.
_DECISIVE = 4.0


class _Check(NamedTuple):
    """A kind of region. Its limit is ``margin`` times a ``quantile`` of the distances of rows that it never saw.

    Whatever those are, the limit is at least ``least_limit``, and ``margin`` times the quantile ``least_kept`` of
    the fitted rows' own distances.
    """

    region: type[Region]
    quantile: float
    margin: float
    least_limit: float = 1e-3
    least_kept: float = 0.0
    caution: float = 4.0

    def limit(self, distances: np.ndarray, n_cases: int) -> torch.Tensor:
        # Few cases say little about the tail, so the limit then stands further out.
        margin = self.margin * (1 + self.caution / n_cases)
        return torch.tensor(max(margin * float(np.quantile(distances, self.quantile)), self.least_limit))


# The tight checks tell tissue from other tissue. The loose ones catch gross changes, and hardly ever a true case.
_CHECKS = {
    "texture": _Check(Mixture, 0.982, 1.0, least_kept=0.9),
    "scale": _Check(Interval, 0.99, 1.0, least_limit=0.37),
    "activity": _Check(Subspace, 0.99, 1.0),
    "tones": _Check(Mixture, 0.99, 1.3),
    "signature": _Check(Subspace, 0.99, 1.3, least_kept=0.99),
    "ranges": _Check(Ranges, 0.9, 4.0, least_limit=1.0),
}
# A few groups that are left out in turn have a long tail of distances, which would make other organs familiar.
_CROSS_FITTED_CHECKS = _CHECKS | {
    "texture": _Check(Mixture, 0.9, 1.1, caution=1.0),
    "activity": _Check(Subspace, 0.9, 1.1, caution=1.0),
}


@dataclass(frozen=True)
class Laboratory:
    """The regions in which one laboratory's inputs lie, and the correction that the model's outputs need there."""

    regions: dict[str, Region]
    correction: Correction | None = None

    @classmethod
    def validated(cls, training: Descriptions, held: Descriptions, n_held_cases: int) -> Self:
        """Fit regions, and set their limits on ``held`` inputs. Without any of those, everything is familiar."""
        regions = {}
        for name, rows in training.items() if n_held_cases else ():
            check = _CHECKS[name]
            region = check.region.fit(rows)
            limit = check.limit(region.distance(held[name]), n_held_cases)
            floor = check.margin * float(np.quantile(region.distance(rows), check.least_kept))
            regions[name] = replace(region, limit=limit.clamp(min=floor))
        return cls(regions)

    @classmethod
    def cross_fitted(cls, inputs: Descriptions, groups: np.ndarray, n_views: int = 1) -> Self:
        """Fit regions, and set their limits on each group's distances from the other groups.

        An input may have ``n_views`` rows in turn, of which only the first is as it came and counts for the limits.
        """
        sample = evenly_spaced(len(groups), _MOST_CROSS_FITTED)
        folds = folds_of(groups[sample])
        splits = [(sample[~fold], sample[fold & (sample % n_views == 0)]) for fold in folds]
        regions = {}
        for name, rows in inputs.items() if len(folds) > 1 else ():
            check = _CROSS_FITTED_CHECKS[name]
            distances = [check.region.fit(rows[rest]).distance(rows[held]) for rest, held in splits]
            limit = check.limit(np.concatenate(distances), len(np.unique(groups)))
            regions[name] = replace(check.region.fit(rows), limit=limit)
        return cls(regions)

    def contains(self, inputs: Descriptions, tolerances: Descriptions) -> np.ndarray:
        inside = [region.contains(inputs[name], tolerances.get(name, 1.0)) for name, region in self.regions.items()]
        return np.all([np.ones(_count(inputs), bool), *inside], axis=0)


class Placement(NamedTuple):
    """The number of each input's laboratory, and whether the input is familiar there.

    ``rival`` is an earlier laboratory that the input may as well be from, or else the same number.
    """

    laboratory: np.ndarray
    is_familiar: np.ndarray
    rival: np.ndarray


@dataclass(frozen=True)
class Laboratories:
    """The first is the one of the training data, whose outputs are never corrected."""

    known: Sequence[Laboratory] = (Laboratory({}),)

    def place(self, inputs: Descriptions, tolerances: Descriptions | None = None) -> Placement:
        """Give each input to the likeliest of the laboratories that contain it, or to the latest of several as likely.

        Any ``tolerances`` scale the first laboratory's limits, with a factor for each input.
        """
        first, *others = self.known
        inside = np.array([first.contains(inputs, tolerances or {}), *(each.contains(inputs, {}) for each in others)])
        if not others:
            return Placement(np.zeros(_count(inputs), int), inside[0], np.zeros(_count(inputs), int))
        is_familiar = np.asarray(inside.any(axis=0))
        densities = np.where(inside | ~is_familiar, self._log_densities(inputs), -np.inf)
        is_likely = densities >= densities.max(axis=0) - _DECISIVE
        return Placement(len(others) - is_likely[::-1].argmax(axis=0), is_familiar, is_likely.argmax(axis=0))

    def disputed(self, logits: np.ndarray, features: Callable[[], np.ndarray], placement: Placement) -> np.ndarray:
        """Mark the inputs that may be from either of two laboratories, whose corrections favour different classes."""
        own, rival = (self.corrected(logits, features, each) for each in (placement.laboratory, placement.rival))
        return own.argmax(axis=1) != rival.argmax(axis=1)

    def _log_densities(self, inputs: Descriptions) -> np.ndarray:
        """Compare the laboratories by the first check that all of them have, and that has a density."""
        for name in _CHECKS:
            if all(name in known.regions for known in self.known):
                densities = [known.regions[name].log_density(inputs[name]) for known in self.known]
                if densities[0] is not None:
                    return np.array(densities)
        return np.zeros((len(self.known), _count(inputs)))

    def corrected(self, outputs: np.ndarray, features: Callable[[], np.ndarray], laboratory: np.ndarray) -> np.ndarray:
        """Apply each row's laboratory's correction. ``features`` is called only if one is needed."""
        outputs = outputs.copy()
        for number, known in enumerate(self.known):
            if known.correction and (chosen := laboratory == number).any():
                outputs[chosen] = known.correction.apply(outputs[chosen], features()[chosen])
        return outputs

    def with_new(
        self, inputs: Descriptions, groups: np.ndarray, correction: Correction, n_views: int = 1
    ) -> "Laboratories":
        """Add the laboratory that these inputs come from."""
        if not self.known[0].regions:
            raise InputError("This model has no record of what its own training data was like. Train it again first.")
        if len(np.unique(groups)) < 2:
            raise InputError("Adapting needs at least two groups, to learn how much the laboratory's inputs vary.")
        new = replace(Laboratory.cross_fitted(inputs, groups, n_views), correction=correction)
        return Laboratories([*self.known, new])

    def tensors(self) -> Tensors:
        """Lay everything out under names such as ``0/texture/limit``."""
        laboratories = {}
        for number, known in enumerate(self.known):
            parts = {name: vars(region) for name, region in known.regions.items()}
            laboratories[str(number)] = nest(**parts, correction=vars(known.correction) if known.correction else {})
        return nest(**laboratories)

    @classmethod
    def from_tensors(cls, tensors: Tensors) -> Self:
        known = []
        for number in range(len({"0", *(name.partition("/")[0] for name in tensors)})):
            part = partial(unnest, unnest(tensors, str(number)))
            regions = {name: check.region(**part(name)) for name, check in _CHECKS.items() if part(name)}
            known.append(Laboratory(regions, Correction(**part("correction")) if number else None))
        return cls(known)


def _count(inputs: Descriptions) -> int:
    return len(next(iter(inputs.values())))
