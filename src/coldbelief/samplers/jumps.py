"""Jumps that carry chains between modes which Gibbs sweeps cannot cross.

A jump proposes a core near one of some *anchor* states, and accepts it with a chance that leaves the model's
distribution unchanged. So the anchors decide which modes can be reached, but never what share a mode gets.
"""

import math

import numpy as np
import torch
from torch import Tensor

from coldbelief.devices import send
from coldbelief.models import Model
from coldbelief.models.base import draw_bits
from coldbelief.models.restricted import sum_out

_N_TRIES = 4
_SCOUT_SWEEPS = 5
# A jump compares every proposal with every anchor, so its cost would otherwise grow as the square of the chains.
_MOST_ANCHORING_CHAINS = 128


class Proposal:
    """An even mixture of distributions of independent core bits, with one around each anchor."""

    def __init__(self, model: Model, anchors: Tensor) -> None:
        self._model = model
        self._log_odds = model.core_fields(anchors)

    def draw(self, n_cores: int, rng: np.random.Generator) -> Tensor:
        chosen = send(rng.integers(len(self._log_odds), size=n_cores), self._model.device)
        return draw_bits(self._log_odds.sigmoid()[chosen], rng)

    def log_importance(self, cores: Tensor) -> Tensor:
        """Return the log of each core's weight in the model, divided by its probability in the mixture."""
        by_anchor = torch.addmm(-sum_out(self._log_odds), cores.to(self._model.dtype), self._log_odds.T)
        log_probability = by_anchor.logsumexp(1) - math.log(len(self._log_odds))
        return self._model.core_log_weight(cores) - log_probability


def jump(model: Model, chains: Tensor, anchors: Tensor, rng: np.random.Generator) -> tuple[Tensor, Tensor]:
    """Offer every chain a jump. Return the chains, and whether each one jumped.

    A chain can leave only a mode that has an anchor, so each half of the chains also anchors the other half.
    """
    middle = (len(chains) + 1) // 2
    first, second = chains[:middle], chains[middle:]
    first, first_jumped = _jump_towards(model, first, torch.cat([anchors, second[:_MOST_ANCHORING_CHAINS]]), rng)
    if not len(second):
        return first, first_jumped
    second, second_jumped = _jump_towards(model, second, torch.cat([anchors, first[:_MOST_ANCHORING_CHAINS]]), rng)
    return torch.cat([first, second]), torch.cat([first_jumped, second_jumped])


def scouts(model: Model, n_scouts: int, rng: np.random.Generator) -> Tensor:
    """Draw states that fall from random cores into the nearest mode, which may be far from any data."""
    densities = rng.random((n_scouts, 1))
    cores = (rng.random((n_scouts, model.n_core)) < densities).view(np.uint8)
    states = model.complete(send(cores, model.device), rng)
    return model.sweep(states, 1.0, _SCOUT_SWEEPS, rng)


def _jump_towards(model: Model, chains: Tensor, anchors: Tensor, rng: np.random.Generator) -> tuple[Tensor, Tensor]:
    """Let each chain choose among its own core and a few proposed ones, in proportion to their importance."""
    n_chains = len(chains)
    proposal = Proposal(model, anchors)
    cores = torch.cat([model.core_of(chains), proposal.draw(_N_TRIES * n_chains, rng)])
    log_importance = proposal.log_importance(cores).view(1 + _N_TRIES, n_chains)
    # The largest of log weights with Gumbel noise is a draw in proportion to the weights.
    noise = send(rng.gumbel(size=log_importance.shape), model.device)
    winners = (log_importance + noise).argmax(0)
    landed = cores[winners * n_chains + torch.arange(n_chains, device=model.device)]
    jumped = winners > 0
    return torch.where(jumped[:, None], model.complete(landed, rng), chains), jumped
