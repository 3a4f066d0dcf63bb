"""Block Gibbs sweeps of a binary RBM, on the kernel that suits its size."""

import numpy as np

from coldbelief.kernels.gibbs_flips import FlipSweeps
from coldbelief.kernels.gibbs_tables import MAX_UNITS, TableSweeps


class GibbsKernel:
    """An RBM laid out for sweeps. Weights have shape (hidden, visible)."""

    def __init__(self, weights: np.ndarray, visible_bias: np.ndarray, hidden_bias: np.ndarray) -> None:
        self._n_hidden, self._n_visible = weights.shape
        layout = TableSweeps if max(weights.shape) <= MAX_UNITS else FlipSweeps
        self._sweeps = layout(weights, visible_bias, hidden_bias)

    def sweep(self, visible: np.ndarray, beta: float, n_sweeps: int, rng: np.random.Generator) -> np.ndarray:
        """Draw the hidden layer and then the visible one, at least once, at inverse temperature ``beta``.

        Takes bits of shape (chains, visible) and returns bits of shape (chains, visible + hidden).
        """
        n_chains = len(visible)
        padded = np.zeros((n_chains, -(-self._n_visible // 64) * 64), np.uint8)
        padded[:, : self._n_visible] = visible
        visible_words = np.packbits(padded, bitorder="little").view(np.uint64).reshape(n_chains, -1)
        hidden_words = np.zeros((n_chains, -(-self._n_hidden // 64)), np.uint64)
        self._sweeps.run(visible_words, hidden_words, beta, n_sweeps, rng)
        return np.hstack([_unpack(visible_words, self._n_visible), _unpack(hidden_words, self._n_hidden)])


def _unpack(words: np.ndarray, n_units: int) -> np.ndarray:
    return np.unpackbits(words.view(np.uint8), bitorder="little").reshape(len(words), -1)[:, :n_units]
