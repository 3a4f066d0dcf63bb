"""What samplers and training need of a Boltzmann machine."""

from abc import ABC, abstractmethod
from typing import Self

import numpy as np
import torch
from torch import Tensor

from coldbelief.models.ising import Ising

Number = float | Tensor
"""On a GPU a number may stay a tensor, since reading it would wait for all the work that is queued."""

Moments = tuple[Tensor, ...]
"""Expected derivatives of the log weight, one tensor for each of a model's parameters."""


class Model(ABC):
    """A distribution over *states*: rows of ``n_bits`` uint8 bits, which are the units that a chip holds.

    Data are rows of *visible* values. A model may sum some bits out exactly; the bits that it then still has
    to enumerate are its *core*.
    """

    parameters: tuple[Tensor, ...]

    @property
    @abstractmethod
    def n_bits(self) -> int: ...

    @property
    @abstractmethod
    def sweep_work(self) -> int:
        """Multiply-adds in one sweep of one state."""

    @abstractmethod
    def with_parameters(self, parameters: tuple[Tensor, ...]) -> Self: ...

    @abstractmethod
    def ising(self) -> Ising:
        """The same distribution over states, as spins."""

    @abstractmethod
    def log_weight(self, states: Tensor) -> Tensor:
        """Unnormalised log probability of each state."""

    @abstractmethod
    def fields(self, states: Tensor) -> Tensor:
        """Log odds of each bit given all the others, of shape (states, bits)."""

    @abstractmethod
    def sweep(self, states: Tensor, beta: Number, n_sweeps: int, rng: np.random.Generator) -> Tensor:
        """Gibbs sweeps that leave ``exp(beta * log_weight)`` invariant."""

    @abstractmethod
    def gibbs(self, visible: Tensor, n_steps: int, rng: np.random.Generator) -> Tensor:
        """Gibbs steps from visible rows to visible rows."""

    @abstractmethod
    def draw_visible(self, states: Tensor, rng: np.random.Generator) -> Tensor:
        """A visible row for each state."""

    @abstractmethod
    def moments(self, states: Tensor, weights: Tensor | None = None) -> Moments:
        """Moments over states, with weights that sum to one, or equal ones."""

    @abstractmethod
    def data_moments(self, visible: Tensor, weights: Tensor | None = None) -> Moments:
        """Moments with the visible units held at data."""

    @abstractmethod
    def free_energy(self, visible: Tensor) -> Tensor:
        """Minus the unnormalised log probability of each visible row, on the scale of `log_weight`."""

    @abstractmethod
    def centre(self, gradient: Moments, means: Moments) -> Moments:
        """The step that the gradient takes when every unit is measured from its mean.

        ``means`` are the moments without the first, which is of the pairs. Centring changes the path of
        training and not its fixed points (Montavon and Müller, 2012).
        """

    @property
    def dtype(self) -> torch.dtype:
        return self.parameters[0].dtype

    @property
    def device(self) -> torch.device:
        """States and data must be there too. Chance always comes from a NumPy generator."""
        return self.parameters[0].device

    def to(self, target: torch.dtype | torch.device) -> Self:
        if target in (self.dtype, self.device):
            return self
        return self.with_parameters(tuple(parameter.to(target) for parameter in self.parameters))

    @property
    def n_core(self) -> int:
        return self.n_bits

    @property
    def tile_bits(self) -> int:
        """The most bits that should vary among the rows of ``low`` or of ``high``, where cores are enumerated."""
        return 11

    @property
    def enumeration_work(self) -> int:
        return 2**self.n_core * (self.n_bits - self.n_core or 128)

    def core_of(self, states: Tensor) -> Tensor:
        return states

    def core_fields(self, states: Tensor) -> Tensor:
        """Give log odds for the core's bits, from which independent draws land in the same mode as each state."""
        return self.fields(states)

    def core_log_weight(self, core: Tensor) -> Tensor:
        return self.log_weight(core)

    def complete(self, core: Tensor, rng: np.random.Generator) -> Tensor:
        """A state drawn for each core."""
        return core

    @abstractmethod
    def log_partition_over(self, low: Tensor, high: Tensor) -> float:
        """Log of the summed weight of every core that is a row of ``low`` followed by a row of ``high``."""

    @abstractmethod
    def moments_over(self, low: Tensor, high: Tensor, log_known: float) -> tuple[float, Moments]:
        """The same, and the moments over those cores, in double precision.

        Cores that vanish beside ``exp(log_known)``, the weight already found elsewhere, may be passed over.
        """

    @abstractmethod
    def states_given(self, visible: Tensor, rng: np.random.Generator) -> Tensor:
        """A state drawn for each visible row."""

    @abstractmethod
    def anneal(
        self, states: Tensor, betas: np.ndarray, base: Tensor, rng: np.random.Generator
    ) -> tuple[Tensor, Tensor]:
        """Sweep along ``betas``, where 1 is this model and 0 is independent bits with log odds ``base``.

        Returns the last states, and each chain's log importance weight.
        """

    def annealing_base(self, states: Tensor) -> Tensor:
        """Return the ``base`` that suits a model, or one of its modes, with these typical states."""
        rates = (states.sum(0) + 0.5) / (len(states) + 1)
        return rates.logit().to(self.dtype)


def bits_of(numbers: Tensor, n_bits: int) -> Tensor:
    return (numbers[:, None] >> torch.arange(n_bits, device=numbers.device) & 1).to(torch.uint8)


def as_number(value: Tensor) -> Number:
    return float(value) if value.is_cpu else value


def draw_bits(probabilities: Tensor, rng: np.random.Generator) -> Tensor:
    if probabilities.is_cpu:
        uniform = torch.from_numpy(rng.random(probabilities.shape, dtype=np.float32))
    else:
        device = probabilities.device
        uniform = torch.rand(probabilities.shape, generator=_generator(device, rng), device=device)
    return (uniform < probabilities).view(torch.uint8)


def draw_normal(means: Tensor, rng: np.random.Generator) -> Tensor:
    """Add noise of unit variance, in place."""
    if means.is_cpu:
        return means.add_(torch.from_numpy(rng.standard_normal(means.shape, dtype=np.float32)))
    return means.add_(torch.randn(means.shape, generator=_generator(means.device, rng), device=means.device))


def _generator(device: torch.device, rng: np.random.Generator) -> torch.Generator:
    return torch.Generator(device).manual_seed(int(rng.integers(2**63)))


def row_weights(rows: Tensor, weights: Tensor | None) -> Tensor:
    return rows.new_full((len(rows),), 1 / len(rows)) if weights is None else weights.to(rows.dtype)
