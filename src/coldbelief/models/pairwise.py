"""Models whose bits are coupled directly to one another."""

from abc import abstractmethod
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from coldbelief.kernels.pairwise import PairwiseKernel
from coldbelief.models.base import Model
from coldbelief.models.ising import Ising


class PairwiseModel(Model):
    """Log weight ``biases . x + sum(weights * x[first] * x[second])``."""

    @property
    @abstractmethod
    def edges(self) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        """The biases, the first and second ends of each edge, and the weights."""

    @property
    @abstractmethod
    def coupling_matrix(self) -> Tensor:
        """The same weights as a symmetric matrix with a zero diagonal."""

    @cached_property
    def _kernel(self) -> PairwiseKernel:
        return PairwiseKernel(*self.edges)

    def ising(self) -> Ising:
        return Ising.from_bits(*self.edges, (self.n_bits,))

    def fields(self, states: Tensor) -> Tensor:
        return torch.from_numpy(self.edges[0]) + states.to(self.dtype) @ self.coupling_matrix

    def log_weight(self, states: Tensor) -> Tensor:
        return (self.fields(states) + torch.from_numpy(self.edges[0])).mul_(states).sum(1) / 2

    def sweep(self, states: Tensor, beta: float, n_sweeps: int, rng: np.random.Generator) -> Tensor:
        return torch.from_numpy(self._kernel.sweep(states.numpy(), beta, n_sweeps, rng))
