"""Sequential Monte Carlo from a higher temperature down to the model's own."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from coldbelief.models import Model, Moments

_RESAMPLE_BELOW = 0.5


class Particles(NamedTuple):
    """Independent populations of weighted states.

    ``states`` has shape (populations, particles, bits). A population's mean weight estimates the ratio of
    the partition functions at the bridge's two ends, so weights compare across populations too.
    ``effective_share`` is the lowest effective sample size along the way, as a share of the particles.
    """

    states: Tensor
    log_weights: Tensor
    effective_share: float

    def moments(self, model: Model) -> Moments:
        """Of all the populations together."""
        return model.moments(self.states.flatten(0, 1), self.log_weights.flatten().softmax(0))

    def moments_by_population(self, model: Model) -> list[Moments]:
        return [model.moments(*each) for each in zip(self.states, self.log_weights.softmax(1), strict=True)]

    def resample(self, n_samples: int, rng: np.random.Generator) -> Tensor:
        chosen = _systematic(self.log_weights.reshape(1, -1).softmax(1), n_samples, rng)[0]
        return self.states.flatten(0, 1)[chosen[rng.permutation(n_samples)]]


def bridge(
    model: Model, states: Tensor, beta: float, n_steps: int, rng: np.random.Generator, end: float = 1.0
) -> Particles:
    """Carry populations that are Boltzmann at ``beta`` to ``end``, on an even ladder.

    Each step reweights, resamples any population whose effective size has halved, and sweeps once.
    """
    n_populations, size, _ = states.shape
    states = states.flatten(0, 1)
    log_weights = torch.zeros(n_populations, size, dtype=torch.float64)
    own = torch.arange(n_populations * size).view(n_populations, size)
    rise, lowest = (end - beta) / n_steps, 1.0
    for step in range(1, n_steps + 1):
        log_weights.add_(model.log_weight(states).view(n_populations, size), alpha=rise)
        weights = log_weights.softmax(1)
        share = 1 / (size * weights.square().sum(1, keepdim=True))
        lowest = min(lowest, poorest := float(share.min()))
        if poorest < _RESAMPLE_BELOW:
            depleted = share < _RESAMPLE_BELOW
            parents = torch.where(depleted, _systematic(weights, size, rng) + own[:, :1], own)
            states = states.index_select(0, parents.flatten())
            mean = log_weights.logsumexp(1, keepdim=True) - math.log(size)
            log_weights = torch.where(depleted, mean, log_weights)
        states = model.sweep(states, beta + step * rise, 1, rng)
    return Particles(states.reshape(n_populations, size, -1), log_weights, lowest)


def bridge_from_noise(model: Model, n_populations: int, size: int, n_steps: int, rng: np.random.Generator) -> Particles:
    """The bridge from random bits, which are Boltzmann at infinite temperature."""
    return bridge(model, random_states((n_populations, size, model.n_bits), rng), 0.0, n_steps, rng)


def random_states(shape: tuple[int, ...], rng: np.random.Generator) -> Tensor:
    return torch.from_numpy(rng.integers(2, size=shape, dtype=np.uint8))


def _systematic(weights: Tensor, n_samples: int, rng: np.random.Generator) -> Tensor:
    """Indices of shape (rows, n_samples), by evenly spaced pointers with one random offset a row."""
    pointers = torch.from_numpy((rng.random((len(weights), 1)) + np.arange(n_samples)) / n_samples)
    return torch.searchsorted(weights.cumsum(1), pointers, right=True).clamp_(max=weights.shape[1] - 1)
