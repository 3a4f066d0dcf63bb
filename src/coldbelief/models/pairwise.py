"""Models whose bits are coupled directly to one another."""

from abc import abstractmethod
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from coldbelief.models.base import Model, Moments
from coldbelief.models.ising import Ising


class PairwiseModel(Model):
    """Log weight ``biases . x + sum(weights * x[first] * x[second])``."""

    @property
    @abstractmethod
    def edges(self) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        """The biases, the first and second ends of each edge, and the weights."""

    @abstractmethod
    def couple(self, states: Tensor) -> Tensor:
        """For each bit of each state, the summed weight of its edges to bits that are on."""

    @cached_property
    def _kernel(self) -> Any:
        from coldbelief.kernels.pairwise import PairwiseKernel

        return PairwiseKernel(*self.edges)

    def ising(self) -> Ising:
        return Ising.from_bits(*self.edges, (self.n_bits,))

    def fields(self, states: Tensor) -> Tensor:
        return torch.from_numpy(self.edges[0]) + self.couple(states)

    def log_weight(self, states: Tensor) -> Tensor:
        return (self.fields(states) + torch.from_numpy(self.edges[0])).mul_(states).sum(1) / 2

    def sweep(self, states: Tensor, beta: float, n_sweeps: int, rng: np.random.Generator) -> Tensor:
        return torch.from_numpy(self._kernel.sweep(states.numpy(), beta, n_sweeps, rng))

    def log_partition_over(self, low: Tensor, high: Tensor) -> float:
        return float(self._log_weights_over(low, high).flatten().logsumexp(0))

    def moments_over(self, low: Tensor, high: Tensor, log_known: float) -> tuple[float, Moments]:
        precise = self.to(torch.float64)
        log_weights = precise._log_weights_over(low, high)
        log_total = log_weights.flatten().logsumexp(0)
        weights, low, high = log_weights.sub_(log_total).exp_(), low.double(), high.double()
        products = torch.block_diag((low.T * weights.sum(0)) @ low, (high.T * weights.sum(1)) @ high)
        cut, cross = low.shape[1], high.T @ weights @ low
        products[cut:, :cut], products[:cut, cut:] = cross, cross.T
        return float(log_total), precise._moments_from(products)

    @abstractmethod
    def _moments_from(self, products: Tensor) -> Moments:
        """From the expected product of every two bits."""

    def _log_weights_over(self, low: Tensor, high: Tensor) -> Tensor:
        cut = low.shape[1]
        low, high = pad(low, (0, high.shape[1])), pad(high, (cut, 0))
        cross = self.couple(high)[:, :cut] @ low[:, :cut].to(self.dtype).T
        return cross.add_(self.log_weight(low)).add_(self.log_weight(high)[:, None])

    def anneal(
        self, states: Tensor, betas: np.ndarray, base: Tensor, rng: np.random.Generator
    ) -> tuple[Tensor, Tensor]:
        assert not base.any()
        log_weights = torch.zeros(len(states), dtype=torch.float64)
        for beta, following in pairwise(betas.tolist()):
            states = self.sweep(states, beta, 1, rng)
            log_weights.add_(self.log_weight(states), alpha=following - beta)
        return states, log_weights
