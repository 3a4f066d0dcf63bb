"""Exact moments and samples, by enumeration."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from coldbelief.errors import TooLargeError
from coldbelief.models import Model
from coldbelief.models.base import bits_of
from coldbelief.samplers.base import Estimate, Sampler, State

MAX_UNITS = 24
_CHUNK = 4096


@dataclass(eq=False, repr=False)
class Exact(Sampler):
    """Sums over every state of the smaller layer (of a Gaussian RBM, the hidden one): at most 24 units."""

    def prepare(self, model: Model) -> None:
        if model.n_core > MAX_UNITS:
            raise TooLargeError(
                f"The exact sampler would enumerate {model.n_core} units; the largest that fits is {MAX_UNITS}."
            )

    def estimate(self, model: Model, batch: Tensor, state: State, rng: np.random.Generator) -> Estimate:
        precise = model.to(torch.float64)
        probabilities = core_log_weights(precise).softmax(0)
        totals = [torch.zeros_like(parameter) for parameter in precise.parameters]
        for numbers in _chunks(model):
            parts = precise.core_moments(bits_of(numbers, model.n_core), probabilities[numbers])
            totals = [total + part for total, part in zip(totals, parts, strict=True)]
        return Estimate(tuple(total.to(model.dtype) for total in totals), {}, {})

    def sample(self, model: Model, n_samples: int, rng: np.random.Generator) -> Tensor:
        probabilities = core_log_weights(model.to(torch.float64)).softmax(0).numpy()
        numbers = torch.from_numpy(rng.choice(len(probabilities), n_samples, p=probabilities))
        return model.complete(bits_of(numbers, model.n_core), rng)


def core_log_weights(model: Model) -> Tensor:
    return torch.cat([model.core_log_weight(bits_of(numbers, model.n_core)) for numbers in _chunks(model)])


def _chunks(model: Model) -> Iterator[Tensor]:
    total = 2**model.n_core
    return (torch.arange(start, min(start + _CHUNK, total)) for start in range(0, total, _CHUNK))
