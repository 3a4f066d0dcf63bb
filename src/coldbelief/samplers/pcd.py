"""Persistent contrastive divergence (Tieleman, 2008)."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from torch import Tensor

from coldbelief.models import Model
from coldbelief.samplers.base import Estimate, Sampler, State
from coldbelief.samplers.bridge import bridge_from_noise

_STARTING_STEPS = 20
_SWEEP_BUDGET = 520_000


@dataclass(eq=False, repr=False)
class PCD(Sampler):
    """``n_chains`` chains that go on from one update to the next, by ``k`` Gibbs sweeps each time.

    By default ``k`` is from 5 to 100: the smaller the model, the more sweeps cost next to nothing.
    """

    k: int | None = None
    n_chains: int = 128

    # Any faster, and a model with sharp modes runs away from its chains.
    fastest_rate: ClassVar[float] = 0.25

    def prepare(self, model: Model) -> None:
        self._require_counts(n_chains=1, **({} if self.k is None else {"k": 1}))

    def estimate(self, model: Model, batch: Tensor, state: State, rng: np.random.Generator) -> Estimate:
        if "chains" in state:
            chains = state["chains"]
        else:
            chains = bridge_from_noise(model, 1, self.n_chains, _STARTING_STEPS, rng).resample(self.n_chains, rng)
        chains = model.sweep(chains, 1.0, self.k or min(max(_SWEEP_BUDGET // model.n_bits**2, 5), 100), rng)
        return Estimate(model.moments(chains), {"chains": chains}, {})
