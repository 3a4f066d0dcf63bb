"""The Boltzmann machine with no hidden units, on any graph."""

from collections.abc import Hashable, Sequence
from functools import cached_property
from typing import Self

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from coldbelief.devices import send
from coldbelief.errors import InputError
from coldbelief.models.base import Moments, row_weights
from coldbelief.models.ising import Ising
from coldbelief.models.pairwise import PairwiseModel

# With more of the possible edges than this, a dense matrix product is the faster.
_DENSE_SHARE = 0.02


class VisibleMachine(PairwiseModel):
    """``ends`` has shape (2, edges). ``labels`` name the units, for a chip that has qubits of those names."""

    def __init__(self, weights: Tensor, biases: Tensor, ends: np.ndarray, labels: Sequence[Hashable] = ()) -> None:
        if ends.shape != (2, *weights.shape) or biases.ndim != 1 or ((ends < 0) | (ends >= len(biases))).any():
            raise InputError(
                f"Each of the {len(weights)} weights needs an edge between two of the {len(biases)} units."
            )
        self.weights, self.biases, self.ends, self.labels = weights, biases, ends, labels
        self.parameters = weights, biases
        self._is_dense = len(weights) >= _DENSE_SHARE * len(biases) ** 2
        self._ends_on: dict[torch.device, tuple[Tensor, Tensor]] = {}

    def with_parameters(self, parameters: tuple[Tensor, ...]) -> Self:
        weights, biases = parameters
        model = type(self)(weights, biases, self.ends, self.labels)
        model._ends_on = self._ends_on
        return model

    @property
    def n_bits(self) -> int:
        return len(self.biases)

    @property
    def sweep_work(self) -> int:
        return 2 * len(self.weights)

    @property
    def _ends(self) -> tuple[Tensor, Tensor]:
        if self.device not in self._ends_on:
            first, second = send(self.ends, self.device).long()
            self._ends_on[self.device] = first, second
        return self._ends_on[self.device]

    @property
    def _coefficients(self) -> tuple[Tensor, Tensor]:
        return self.biases, self.weights

    @cached_property
    def _matrix(self) -> Tensor:
        (first, second), size = self._ends, self.n_bits
        half = self.weights.new_zeros(size**2).index_add_(0, first * size + second, self.weights).view(size, size)
        return half + half.T

    @cached_property
    def _sparse_matrix(self) -> sparse.csr_array:
        upper = sparse.coo_array((self.weights.numpy(), tuple(self.ends)), shape=(self.n_bits,) * 2)
        return (upper + upper.T).tocsr()

    def couple(self, states: Tensor) -> Tensor:
        if self._is_dense:
            return states.to(self.dtype) @ self._matrix
        columns = states.T.to(self.dtype).contiguous()
        if columns.is_cpu:
            return torch.from_numpy(self._sparse_matrix @ columns.numpy()).T
        sums = torch.zeros_like(columns)
        for own, other in (self._ends, self._ends[::-1]):
            sums.index_add_(0, own, columns[other].mul_(self.weights[:, None]))
        return sums.T

    def ising(self) -> Ising:
        return super().ising()._replace(labels=tuple(self.labels))

    def gibbs(self, visible: Tensor, n_steps: int, rng: np.random.Generator) -> Tensor:
        return self.sweep(visible.to(torch.uint8), 1.0, n_steps, rng)

    def draw_visible(self, states: Tensor, rng: np.random.Generator) -> Tensor:
        return states

    def states_given(self, visible: Tensor, rng: np.random.Generator) -> Tensor:
        return (visible > 0.5).view(torch.uint8)

    def moments(self, states: Tensor, weights: Tensor | None = None) -> Moments:
        bits = states.to(self.dtype)
        weights, (first, second) = row_weights(bits, weights), self._ends
        if self._is_dense:
            return ((bits.T * weights) @ bits)[first, second], weights @ bits
        columns = states.T.to(torch.uint8).contiguous()
        return (columns[first] & columns[second]).to(self.dtype) @ weights, weights @ bits

    def _moments_from(self, products: Tensor) -> Moments:
        return products[self._ends], products.diagonal()

    def data_moments(self, visible: Tensor, weights: Tensor | None = None) -> Moments:
        return self.moments(visible, weights)

    def free_energy(self, visible: Tensor) -> Tensor:
        return -self.log_weight(visible)

    def centre(self, gradient: Moments, means: Moments) -> Moments:
        (pairs, units), (mean,) = gradient, means
        first, second = self._ends
        pairs = pairs - mean[first] * units[second] - mean[second] * units[first]
        return pairs, units.index_add(0, first, -pairs * mean[second]).index_add_(0, second, -pairs * mean[first])
