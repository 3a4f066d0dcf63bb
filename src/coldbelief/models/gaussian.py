"""The RBM with Gaussian visible units of unit variance."""

import math
from functools import cached_property, lru_cache
from typing import Self

import numpy as np
import torch
from torch import Tensor

from coldbelief.devices import send
from coldbelief.models.base import Moments, draw_bits, draw_normal
from coldbelief.models.pairwise import PairwiseModel
from coldbelief.models.restricted import RestrictedModel, sum_out


class GaussianRBM(RestrictedModel, PairwiseModel):
    """Log weight ``-|v - a|^2 / 2 + b . h + h . W v``.

    The visibles integrate out exactly and leave ``(b + W a) . h + |W' h|^2 / 2``. So a state is the hidden
    bits alone, and a chip needs one clique with a node for each hidden unit, however many inputs there are.
    """

    @classmethod
    def initial(cls, visible_mean: Tensor, n_hidden: int, rng: np.random.Generator) -> Self:
        spread = 0.2 / math.sqrt(len(visible_mean))
        weights = torch.from_numpy(rng.normal(0, spread, (n_hidden, len(visible_mean)))).to(visible_mean.dtype)
        return cls(weights, visible_mean - weights.sum(0) / 2, -weights @ visible_mean)

    @property
    def n_bits(self) -> int:
        return self.n_hidden

    @cached_property
    def _matrix(self) -> Tensor:
        return (self.weights @ self.weights.T).fill_diagonal_(0)

    @property
    def sweep_work(self) -> int:
        return self.n_hidden**2

    @property
    def _ends(self) -> tuple[Tensor, Tensor]:
        return _all_pairs(self.n_hidden, self.device)

    @cached_property
    def _coefficients(self) -> tuple[Tensor, Tensor]:
        biases = self.hidden_bias + self.weights @ self.visible_bias + self.weights.square().sum(1) / 2
        return biases, self._matrix[self._ends]

    def couple(self, states: Tensor) -> Tensor:
        return states.to(self.dtype) @ self._matrix

    def visible_means(self, hidden: Tensor) -> Tensor:
        return self.visible_fields(hidden)

    def visible_given(self, hidden: Tensor, rng: np.random.Generator) -> Tensor:
        return draw_normal(self.visible_means(hidden), rng)

    def draw_visible(self, states: Tensor, rng: np.random.Generator) -> Tensor:
        return self.visible_given(states, rng)

    def states_given(self, visible: Tensor, rng: np.random.Generator) -> Tensor:
        return draw_bits(self.hidden_means(visible), rng)

    def core_fields(self, states: Tensor) -> Tensor:
        return self.hidden_fields(self.visible_means(states))

    def moments(self, states: Tensor, weights: Tensor | None = None) -> Moments:
        # The derivative in a is v - a, but both phases leave the a out, and it cancels.
        return self.hidden_moments(states, weights)

    def _moments_from(self, products: Tensor) -> Moments:
        means = products.diagonal()
        return torch.addr(products @ self.weights, means, self.visible_bias), self.visible_means(means[None])[0], means

    def free_energy(self, visible: Tensor) -> Tensor:
        normal = (visible.to(self.dtype) - self.visible_bias).square().sum(1) + self.n_visible * math.log(2 * math.pi)
        return normal / 2 - sum_out(self.hidden_fields(visible))


@lru_cache(maxsize=4)
def _all_pairs(n_units: int, device: torch.device) -> tuple[Tensor, Tensor]:
    first, second = np.triu_indices(n_units, 1)
    return send(first, device), send(second, device)
