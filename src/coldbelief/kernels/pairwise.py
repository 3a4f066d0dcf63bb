"""Heat-bath sweeps of binary units that are coupled to one another, in full float32 precision."""

from typing import Any

import numpy as np

from coldbelief.kernels.draws import LOG2_E, accept, exp2, next_word, open_stream, seed_streams
from coldbelief.kernels.lanes import from_lanes, group_by_spin, local_field, to_lanes
from coldbelief.kernels.runtime import kernel, run_blocks
from coldbelief.kernels.simd import splat, store, where

_LANES = 64


class PairwiseKernel:
    """Bits ``x`` with log weight ``biases . x + sum(couplings * x[first] * x[second])``."""

    def __init__(self, biases: np.ndarray, first: np.ndarray, second: np.ndarray, couplings: np.ndarray):
        self._graph = group_by_spin(biases, first, second, couplings, np.float32)

    def sweep(self, bits: np.ndarray, beta: float, n_sweeps: int, rng: np.random.Generator) -> np.ndarray:
        """Update every unit in turn, for bits of shape (chains, units)."""
        if bits.shape[1] != len(self._graph.biases):
            raise ValueError(f"States have {bits.shape[1]} units, not {len(self._graph.biases)}.")
        blocks = to_lanes(bits, _LANES, np.float32)
        work = len(bits) * n_sweeps * (len(self._graph.couplings) + 10 * bits.shape[1])
        arguments = blocks, self._graph, np.float32(-beta * LOG2_E), n_sweeps, seed_streams(rng, len(blocks))
        run_blocks(_pairwise_sweeps, len(blocks), work, *arguments)
        return from_lanes(blocks, len(bits)).view(np.uint8)


@kernel()
def _pairwise_sweeps(first: int, last: int, blocks: Any, graph: Any, gain: Any, n_sweeps: int, seeds: Any) -> None:
    for block in range(first, last):
        stream, bits = open_stream(seeds, block), blocks[block]
        for _ in range(n_sweeps):
            for unit in range(np.uint64(len(bits))):
                odds = exp2(local_field(graph, bits, unit, _LANES) * gain, _LANES)
                stream, word = next_word(stream)
                drawn = where(accept(word, odds, _LANES), 1, splat(np.float32(0), _LANES))
                store(bits, np.int64(unit) * _LANES, drawn)
