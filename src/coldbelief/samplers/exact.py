"""Exact moments and samples, by enumeration."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from coldbelief.errors import TooLargeError
from coldbelief.models import Model
from coldbelief.models.base import bits_of
from coldbelief.samplers.base import Estimate, Sampler, State

_CHUNK = 4096


@dataclass(eq=False, repr=False)
class Exact(Sampler):
    """Sums over every state of the smaller layer, or of a Gaussian RBM's hidden one.

    Time doubles with each unit, so more than ``max_units`` are refused.
    """

    max_units: int = 24

    def prepare(self, model: Model) -> None:
        if model.n_core > self.max_units:
            raise TooLargeError(
                f"The exact sampler would enumerate {model.n_core} units; the largest that fits is {self.max_units}."
            )

    def estimate(self, model: Model, batch: Tensor, state: State, rng: np.random.Generator) -> Estimate:
        precise, log_total = model.to(torch.float64), -math.inf
        moments = [torch.zeros_like(parameter) for parameter in precise.parameters]
        for numbers in _chunks(model):
            core = bits_of(numbers, model.n_core)
            log_weights = precise.core_log_weight(core)
            log_part = float(log_weights.logsumexp(0))
            log_total = float(np.logaddexp(log_total, log_part))
            for moment, part in zip(moments, precise.core_moments(core, log_weights.softmax(0)), strict=True):
                moment.lerp_(part, math.exp(log_part - log_total))
        return Estimate(tuple(moment.to(model.dtype) for moment in moments), {}, {})

    def sample(self, model: Model, n_samples: int, rng: np.random.Generator) -> Tensor:
        probabilities = core_log_weights(model.to(torch.float64)).softmax(0).numpy()
        numbers = torch.from_numpy(rng.choice(len(probabilities), n_samples, p=probabilities))
        return model.complete(bits_of(numbers, model.n_core), rng)


def core_log_weights(model: Model) -> Tensor:
    return torch.cat([model.core_log_weight(bits_of(numbers, model.n_core)) for numbers in _chunks(model)])


def _chunks(model: Model) -> Iterator[Tensor]:
    total = 2**model.n_core
    return (torch.arange(start, min(start + _CHUNK, total)) for start in range(0, total, _CHUNK))
