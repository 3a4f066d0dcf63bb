"""Persistent contrastive divergence (Tieleman, 2008)."""

from dataclasses import dataclass

import numpy as np
from torch import Tensor

from coldbelief.models import Model
from coldbelief.models.base import Number
from coldbelief.samplers.base import Estimate, Sampler, State
from coldbelief.samplers.bridge import bridge_from_noise

_STARTING_STEPS = 20
_SWEEP_BUDGET = 520_000
# Any faster, and a model with sharp modes runs away from chains that hardly move.
_STUCK_RATE = 0.25


@dataclass(eq=False, repr=False)
class PCD(Sampler):
    """``n_chains`` chains that go on from one update to the next, by ``k`` Gibbs sweeps each time.

    By default ``k`` is from 5 to 100: the smaller the model, the more sweeps cost next to nothing.
    """

    runs_on_gpu = True

    k: int | None = None
    n_chains: int = 128

    def prepare(self, model: Model) -> None:
        self._require_counts(n_chains=1, **({} if self.k is None else {"k": 1}))

    def estimate(self, model: Model, batch: Tensor, state: State, rng: np.random.Generator) -> Estimate:
        if "chains" in state:
            chains = state["chains"]
        else:
            chains = bridge_from_noise(model, 1, self.n_chains, _STARTING_STEPS, rng).resample(self.n_chains, rng)
        moved = model.sweep(chains, 1.0, self.k or min(max(_SWEEP_BUDGET // model.n_bits**2, 5), 100), rng)
        memory = _memory(chains, moved)
        floored = memory.clamp(min=1e-3) if isinstance(memory, Tensor) else max(memory, 1e-3)
        return Estimate(model.moments(moved), {"chains": moved}, {"memory": memory}, _STUCK_RATE / floored**0.5)


def _memory(before: Tensor, after: Tensor) -> Number:
    """From 0, if chains end as far from their own start as from another's, to 1 if they have not moved."""
    if not before.is_cpu:
        return (1 - (before != after).sum() / (before.roll(1, 0) != after).sum()).nan_to_num_(1.0, neginf=1.0).relu_()
    starts, ends = before.numpy(), after.numpy()
    apart = np.count_nonzero(np.roll(starts, 1, axis=0) != ends)
    return max(1 - np.count_nonzero(starts != ends) / apart, 0.0) if apart else 1.0
