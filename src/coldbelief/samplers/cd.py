"""Contrastive divergence (Hinton, 2002)."""

from dataclasses import dataclass

import numpy as np
from torch import Tensor

from coldbelief.models import Model
from coldbelief.samplers.base import Estimate, Sampler, State


@dataclass(eq=False, repr=False)
class CD(Sampler):
    """``k`` Gibbs steps from the data, sampling both layers.

    It is biased unless ``k`` exceeds the mixing time, and never sees a mode that is far from the data.
    """

    k: int = 1

    def prepare(self, model: Model) -> None:
        self._require_counts(k=1)

    def estimate(self, model: Model, batch: Tensor, state: State, rng: np.random.Generator) -> Estimate:
        return Estimate(model.data_moments(model.gibbs(batch, self.k, rng)), {}, {})
