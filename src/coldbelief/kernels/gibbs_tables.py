"""Block Gibbs sweeps for layers of up to 64 units, by table look-up.

A layer's state is one machine word. Each six bits of it index a table of the other layer's ``exp(-field)``,
so the product of a few rows gives the odds of every unit, and the loop never takes an exponential. Where
large weights could overflow that product, the rows hold fields instead, and are added.
"""

from functools import cache
from typing import Any

import numpy as np

from coldbelief.kernels.draws import LOG2_E, MULTIPLIER, accept, exp2, next_word, open_stream, seed_streams
from coldbelief.kernels.runtime import aligned_zeros, helper, kernel, run_blocks
from coldbelief.kernels.simd import load, pack

MAX_UNITS = 64
_BITS = 6
_ROWS = 1 << _BITS
_BLOCK = 64
# A product of rows stays a normal float32 while every partial field is below this.
_MAX_PRODUCT_FIELD = 85
_PATTERNS = (np.arange(_ROWS)[:, None] >> np.arange(_BITS) & 1).astype(np.float32)


class TableSweeps:
    """Sweeps of one RBM, with weights of shape (hidden, visible)."""

    def __init__(self, weights: np.ndarray, visible_bias: np.ndarray, hidden_bias: np.ndarray) -> None:
        self._fields = _tabulate(weights.T, hidden_bias), _tabulate(weights, visible_bias)
        self._shape = [size for table in self._fields for size in table.shape[::2]]
        self._largest_field = max(np.abs(table).max(axis=1).sum(axis=0).max() for table in self._fields)
        self._n_weights = weights.size
        self._tempered: tuple[Any, ...] = (None,)

    def run(
        self, visible: np.ndarray, hidden: np.ndarray, beta: float, n_sweeps: int, rng: np.random.Generator
    ) -> None:
        """Advance chains in place. Both layers are packed bits, of shape (chains, 1)."""
        products = bool(beta * self._largest_field < _MAX_PRODUCT_FIELD)
        tempered = self._tempered
        if tempered[0] != beta:
            self._tempered = tempered = beta, *(_temper(table, beta, products) for table in self._fields)
        n_blocks = -(-len(visible) // _BLOCK)
        work = len(visible) * n_sweeps * self._n_weights / 4
        arguments = visible, hidden, *tempered[1:], n_sweeps, seed_streams(rng, n_blocks)
        run_blocks(_compile(*self._shape, products), n_blocks, work, *arguments)


def _tabulate(weights: np.ndarray, bias: np.ndarray) -> np.ndarray:
    """Shares of each target's field, of shape (group of sources, its pattern, lanes).

    Padding has zero weight, so the bits drawn for it affect nothing.
    """
    n_sources, n_targets = weights.shape
    padded = np.zeros((-(-n_sources // _BITS) * _BITS, -(-n_targets // 8) * 8), np.float32)
    padded[:n_sources, :n_targets] = weights
    table = _PATTERNS @ padded.reshape(-1, _BITS, padded.shape[1])
    table[0, :, :n_targets] += bias
    return table


def _temper(fields: np.ndarray, beta: float, products: bool) -> np.ndarray:
    table = aligned_zeros(fields.size, np.float32)
    np.multiply(fields.ravel(), np.float32(-beta if products else -beta * LOG2_E), out=table)
    return np.exp(table, out=table) if products else table


@helper
def _draw_layer(state: Any, table: Any, word: Any, n_groups: int, lanes: int, products: bool) -> Any:
    drawn = np.uint64(0)
    for at in range(0, lanes, 8):
        odds = load(table, np.int64(state & np.uint64(_ROWS - 1)) * lanes + at, 8)
        for group in range(1, n_groups):
            pattern = np.int64((state >> np.uint64(group * _BITS)) & np.uint64(_ROWS - 1))
            row = load(table, (group * _ROWS + pattern) * lanes + at, 8)
            odds = odds * row if products else odds + row
        drawn |= pack(accept(word, odds if products else exp2(odds, 8), 8)) << np.uint64(at)
        word = word * MULTIPLIER
    return drawn


@cache
def _compile(up_groups: int, up_lanes: int, down_groups: int, down_lanes: int, products: bool) -> Any:
    @kernel(up_groups, up_lanes, down_groups, down_lanes, products)
    def table_sweeps(
        first: int, last: int, visible: Any, hidden: Any, up: Any, down: Any, n_sweeps: int, seeds: Any
    ) -> None:
        for block in range(first, last):
            stream = open_stream(seeds, block)
            start, stop = np.uint64(block * _BLOCK), np.uint64(min((block + 1) * _BLOCK, len(visible)))
            for _ in range(n_sweeps):
                for chain in range(start, stop):
                    stream, word = next_word(stream)
                    hidden[chain, 0] = _draw_layer(visible[chain, 0], up, word, up_groups, up_lanes, products)
                for chain in range(start, stop):
                    stream, word = next_word(stream)
                    state = hidden[chain, 0]
                    visible[chain, 0] = _draw_layer(state, down, word, down_groups, down_lanes, products)

    return table_sweeps
