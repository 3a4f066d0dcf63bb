"""The layout that the spin kernels share: a spin's neighbours in a row, and its reads side by side."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from coldbelief.kernels.runtime import aligned_zeros, helper, kernel
from coldbelief.kernels.simd import load, splat


class Graph(NamedTuple):
    """Spin ``i``'s neighbours and couplings are at ``starts[i]:starts[i + 1]``."""

    biases: np.ndarray
    starts: np.ndarray
    neighbours: np.ndarray
    couplings: np.ndarray


def group_by_spin(
    biases: np.ndarray, first: np.ndarray, second: np.ndarray, couplings: np.ndarray, dtype: DTypeLike
) -> Graph:
    """From a list of edges, each given once."""
    n_ends = 2 * len(couplings)
    starts = np.zeros(len(biases) + 2, np.uint32)
    neighbours, order = np.empty(n_ends, np.uint32), np.empty(n_ends, np.uint32)
    _count_sort(first.astype(np.uint32), second.astype(np.uint32), starts, neighbours, order)
    return Graph(biases.astype(dtype), starts, neighbours, couplings.astype(dtype)[order])


@kernel()
def _count_sort(first: Any, second: Any, starts: Any, neighbours: Any, order: Any) -> None:
    for edge in range(len(first)):
        starts[first[edge] + 2] += 1
        starts[second[edge] + 2] += 1
    for spin in range(2, len(starts)):
        starts[spin] += starts[spin - 1]
    for edge in range(len(first)):
        for spin, neighbour in ((first[edge], second[edge]), (second[edge], first[edge])):
            slot = starts[spin + 1]
            neighbours[slot], order[slot] = neighbour, edge
            starts[spin + 1] += 1


def to_lanes(rows: np.ndarray, lanes: int, dtype: DTypeLike) -> np.ndarray:
    """Shape (reads, spins) to (blocks, spins, lanes)."""
    n_reads, n_spins = rows.shape
    n_blocks = -(-n_reads // lanes)
    blocks = aligned_zeros(n_blocks * n_spins * lanes, dtype).reshape(n_blocks, n_spins, lanes)
    for block, start in zip(blocks, range(0, n_reads, lanes), strict=True):
        block[:, : n_reads - start] = rows[start : start + lanes].T
    return blocks


def from_lanes(blocks: np.ndarray, n_reads: int) -> np.ndarray:
    """The reverse of `to_lanes`, as int8."""
    n_blocks, n_spins, lanes = blocks.shape
    return blocks.astype(np.int8).transpose(0, 2, 1).reshape(n_blocks * lanes, n_spins)[:n_reads]


@helper
def local_field(graph: Any, spins: Any, spin: Any, lanes: int) -> Any:
    field = splat(graph.biases[spin], lanes)
    for edge in range(graph.starts[spin], graph.starts[spin + np.uint64(1)]):
        field = field + load(spins, graph.neighbours[edge] * lanes, lanes) * graph.couplings[edge]
    return field
