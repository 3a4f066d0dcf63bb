"""The RBM with binary units in both layers."""

from functools import cache, cached_property
from typing import Self

import numpy as np
import torch
from torch import Tensor

from coldbelief.kernels.gibbs import GibbsKernel
from coldbelief.models.base import Moments, draw_bits
from coldbelief.models.ising import Ising
from coldbelief.models.restricted import RestrictedModel, sum_out

# Laying the weights out for the kernel costs about as much as this many plain sweeps of one chain.
_SWEEPS_WORTH_A_KERNEL = 16


class BinaryRBM(RestrictedModel):
    """Log weight ``a . v + b . h + h . W v``. A state is the visible bits, then the hidden ones."""

    @classmethod
    def initial(cls, visible_mean: Tensor, n_hidden: int, rng: np.random.Generator) -> Self:
        weights = torch.from_numpy(rng.normal(0, 0.01, (n_hidden, len(visible_mean)))).to(visible_mean.dtype)
        return cls(weights, visible_mean.logit(1e-3) - weights.sum(0) / 2, -weights @ visible_mean)

    @property
    def n_bits(self) -> int:
        return self.n_visible + self.n_hidden

    @cached_property
    def _kernel(self) -> GibbsKernel:
        return GibbsKernel(*(parameter.numpy() for parameter in self.parameters))

    def ising(self) -> Ising:
        biases = torch.cat([self.visible_bias, self.hidden_bias]).numpy()
        layers = self.n_visible, self.n_hidden
        return Ising.from_bits(biases, *_all_pairs(*layers), self.weights.numpy().ravel(), layers)

    def log_weight(self, states: Tensor) -> Tensor:
        visible, hidden = self._layers(states.to(self.dtype))
        return visible @ self.visible_bias + self.hidden_fields(visible).mul_(hidden).sum(1)

    def fields(self, states: Tensor) -> Tensor:
        visible, hidden = self._layers(states)
        return torch.cat([self.visible_fields(hidden), self.hidden_fields(visible)], dim=1)

    def sweep(self, states: Tensor, beta: float, n_sweeps: int, rng: np.random.Generator) -> Tensor:
        return torch.from_numpy(self._kernel.sweep(states.numpy()[:, : self.n_visible], beta, n_sweeps, rng))

    def gibbs(self, visible: Tensor, n_steps: int, rng: np.random.Generator) -> Tensor:
        if len(visible) * n_steps < _SWEEPS_WORTH_A_KERNEL:
            return super().gibbs(visible, n_steps, rng)
        bits = visible.to(torch.uint8)
        if not np.array_equal(bits.numpy(), visible.numpy()):
            bits, n_steps = super().gibbs(visible, 1, rng), n_steps - 1
        return self.draw_visible(self.sweep(bits, 1.0, n_steps, rng), rng) if n_steps else bits

    def visible_means(self, hidden: Tensor) -> Tensor:
        return self.visible_fields(hidden).sigmoid_()

    def visible_given(self, hidden: Tensor, rng: np.random.Generator) -> Tensor:
        return draw_bits(self.visible_means(hidden), rng)

    def draw_visible(self, states: Tensor, rng: np.random.Generator) -> Tensor:
        return self._layers(states)[0]

    def moments(self, states: Tensor, weights: Tensor | None = None) -> Moments:
        return self.data_moments(self._layers(states)[0], weights)

    def free_energy(self, visible: Tensor) -> Tensor:
        return -(visible.to(self.dtype) @ self.visible_bias) - sum_out(self.hidden_fields(visible))

    @property
    def n_core(self) -> int:
        return min(self.n_visible, self.n_hidden)

    def core_log_weight(self, core: Tensor) -> Tensor:
        if self.n_core == self.n_visible:
            return -self.free_energy(core)
        return core.to(self.dtype) @ self.hidden_bias + sum_out(self.visible_fields(core))

    def core_moments(self, core: Tensor, weights: Tensor) -> Moments:
        return (self.data_moments if self.n_core == self.n_visible else self.hidden_moments)(core, weights)

    def complete(self, core: Tensor, rng: np.random.Generator) -> Tensor:
        if self.n_core == self.n_visible:
            return torch.cat([core, draw_bits(self.hidden_means(core), rng)], dim=1)
        return torch.cat([self.visible_given(core, rng), core], dim=1)

    def _layers(self, states: Tensor) -> tuple[Tensor, Tensor]:
        return states[:, : self.n_visible], states[:, self.n_visible :]


@cache
def _all_pairs(n_visible: int, n_hidden: int) -> tuple[np.ndarray, np.ndarray]:
    hidden, visible = np.divmod(np.arange(n_visible * n_hidden), n_visible)
    return visible, n_visible + hidden
