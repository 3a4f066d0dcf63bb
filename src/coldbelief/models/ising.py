"""The form in which an annealer takes a model."""

from collections.abc import Hashable
from typing import NamedTuple, Self

import numpy as np


class Ising(NamedTuple):
    """Spins of +1 and -1 with probability proportional to ``exp(-energy)``, as in dimod.

    The energy is ``biases . s + sum(couplings * s[first] * s[second])``. ``layers`` describes the graph:
    ``(n,)`` is any graph on n spins, and ``(n, m)`` joins the first n spins only to the last m.
    If ``labels`` are qubits of a chip that has all the edges, the spins are placed on them.
    """

    biases: np.ndarray
    first: np.ndarray
    second: np.ndarray
    couplings: np.ndarray
    layers: tuple[int, ...]
    labels: tuple[Hashable, ...] = ()

    @classmethod
    def from_bits(
        cls, biases: np.ndarray, first: np.ndarray, second: np.ndarray, weights: np.ndarray, layers: tuple[int, ...]
    ) -> Self:
        """From bits ``x = (s + 1) / 2`` with log weight ``biases . x + sum(weights * x[first] * x[second])``."""
        quarters = weights.astype(np.float64) / 4
        fields = biases / 2 + sum(np.bincount(end, quarters, len(biases)) for end in (first, second))
        return cls(-fields, first, second, -quarters, layers)
