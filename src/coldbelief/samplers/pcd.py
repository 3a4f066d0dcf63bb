"""Persistent contrastive divergence (Tieleman, 2008)."""

from dataclasses import dataclass

import numpy as np
from torch import Tensor

from coldbelief.models import Model
from coldbelief.samplers.base import Estimate, Sampler, State
from coldbelief.samplers.bridge import bridge_from_noise

_STARTING_STEPS = 20


@dataclass(eq=False, repr=False)
class PCD(Sampler):
    """``n_chains`` chains that go on from one update to the next, by ``k`` Gibbs sweeps each time."""

    k: int = 5
    n_chains: int = 128

    def prepare(self, model: Model) -> None:
        self._require_counts(k=1, n_chains=1)

    def estimate(self, model: Model, batch: Tensor, state: State, rng: np.random.Generator) -> Estimate:
        if "chains" in state:
            chains = state["chains"]
        else:
            chains = bridge_from_noise(model, 1, self.n_chains, _STARTING_STEPS, rng).resample(self.n_chains, rng)
        chains = model.sweep(chains, 1.0, self.k, rng)
        return Estimate(model.moments(chains), {"chains": chains}, {})
