"""The simulated chip's dynamics: heat-bath annealing in 16-bit fixed point, with reads in vector lanes.

A spin goes up when its field is below a logistic threshold. Thresholds come from two small pools, each read
at a fresh random offset for every update: 8,192 quantiles of the magnitude, and signs that are uncorrelated
between lanes. Each read therefore follows the heat-bath rule to about 1e-4 in probability, and coefficients
are held to one part in 32,000 of the largest field. Both are far finer than a real chip's own errors.
"""

from functools import cache
from typing import Any

import numpy as np

from coldbelief.kernels.lanes import from_lanes, group_by_spin, local_field
from coldbelief.kernels.runtime import aligned_zeros, kernel, run_blocks
from coldbelief.kernels.simd import load, multiply_high, splat, store, where

_MAX_LANES = 64
_LARGEST_FIELD = 32_000
_QUANTILES = 8192
_NAT = 6144  # one nat in the pool of magnitudes, whose largest is 10.4 nats
_PRIME = 1019  # 3 modulo 4, so its quadratic residues have a flat autocorrelation
# With one nat at most this many field units, a threshold and the strongest bond still fit in 16 bits.
_MAX_UNITS_PER_NAT = 1024
MAX_BOND = 5.0


def anneal(
    biases: np.ndarray,
    first: np.ndarray,
    second: np.ndarray,
    couplings: np.ndarray,
    betas: np.ndarray,
    n_reads: int,
    rng: np.random.Generator,
    bonds: np.ndarray | None = None,
    n_slices: int = 1,
) -> np.ndarray:
    """Anneal the energy ``biases . s + sum(couplings * s[first] * s[second])`` from random spins.

    One sweep runs at each of ``betas``. With several slices, each read is a ring of replicas that also
    attract their two neighbours at that sweep's ``bonds``, and its first replica is returned.

    Returns spins of +1 and -1, of shape (reads, spins).
    """
    n_spins = len(biases)
    reach = np.abs(biases) + sum(np.bincount(end, np.abs(couplings), n_spins) for end in (first, second))
    unit = float(reach.max(initial=0.0)) / _LARGEST_FIELD or 1.0
    graph = group_by_spin(np.rint(biases / unit), first, second, np.rint(couplings / unit), np.int16)
    lanes = 16 if n_reads <= 32 else _MAX_LANES
    n_blocks = -(-n_reads // lanes)
    blocks = aligned_zeros(n_blocks * n_slices * n_spins * lanes, np.int16).reshape(n_blocks, -1, lanes)
    # An extra first sweep at infinite temperature draws the random start.
    schedule = _schedule(np.r_[0.0, betas] * unit, np.r_[0.0, np.zeros_like(betas) if bonds is None else bonds])
    work = n_reads * n_slices * len(betas) * (2 * n_spins + len(couplings))
    arguments = blocks, graph, schedule, n_slices, *_pools(), rng.bit_generator.random_raw(n_blocks)
    run_blocks(_compile(lanes, n_slices > 1), n_blocks, work, *arguments)
    return from_lanes(blocks[:, :n_spins], n_reads)


def _schedule(betas: np.ndarray, bonds: np.ndarray) -> np.ndarray:
    """For each sweep: the field's right shift, the threshold's factor, and the bond in field units."""
    units_per_nat = 1 / np.maximum(2 * betas, 2.0**-15 / _MAX_UNITS_PER_NAT)
    shift = np.ceil(np.log2(units_per_nat / _MAX_UNITS_PER_NAT)).clip(0)
    units_per_nat /= 2**shift
    columns = shift, units_per_nat * 2**16 / _NAT, 2 * np.minimum(bonds, MAX_BOND) * units_per_nat
    return np.rint(np.stack(columns, axis=1)).astype(np.int16)


@cache
def _pools() -> tuple[np.ndarray, np.ndarray]:
    quantiles = (np.random.default_rng(0).permutation(_QUANTILES) + 0.5) / _QUANTILES
    magnitudes = np.rint(2 * np.arctanh(quantiles) * _NAT).astype(np.uint16).view(np.int16)
    residues = np.isin(np.arange(_PRIME + _MAX_LANES) % _PRIME, np.arange(1, _PRIME) ** 2 % _PRIME)
    return np.resize(magnitudes, _QUANTILES + _MAX_LANES), -np.r_[residues, ~residues].astype(np.int16)


@cache
def _compile(lanes: int, sliced: bool) -> Any:
    @kernel(lanes, sliced)
    def anneal_blocks(
        first: int, last: int, blocks: Any, graph: Any, schedule: Any, n_slices: int,
        magnitudes: Any, signs: Any, seeds: Any,
    ) -> None:  # fmt: skip
        n_spins = len(graph.biases)
        for block in range(first, last):
            random = seeds[block]
            for sweep in range(len(schedule)):
                shift, factor, bond = schedule[sweep, 0], schedule[sweep, 1], schedule[sweep, 2]
                for replica in range(n_slices):
                    spins = blocks[block, replica * n_spins :]
                    before = blocks[block, (replica + n_slices - 1) % n_slices * n_spins :]
                    after = blocks[block, (replica + 1) % n_slices * n_spins :]
                    for spin in range(np.uint64(n_spins)):
                        random = random * np.uint64(0xD1342543DE82EF95) + np.uint64(1)
                        high = np.int64(random >> np.uint64(28))
                        sign_at = ((high & 0x3FFFFF) * _PRIME >> 22) + (high >> 22 & 1) * (_PRIME + _MAX_LANES)
                        size = multiply_high(load(magnitudes, high >> 23, lanes), factor)
                        # Complementing gives -size - 1, so the cut falls at plus or minus size + 1/2.
                        threshold = size ^ load(signs, sign_at, lanes)
                        at = np.int64(spin) * lanes
                        if sliced:
                            threshold = threshold + (load(before, at, lanes) + load(after, at, lanes)) * bond
                        field = local_field(graph, spins, spin, lanes) >> shift
                        store(spins, at, where(field > threshold, -1, splat(np.int16(1), lanes)))

    return anneal_blocks


def energies(
    biases: np.ndarray, first: np.ndarray, second: np.ndarray, couplings: np.ndarray, spins: np.ndarray
) -> np.ndarray:
    """Double-precision energies of spins of shape (reads, spins)."""
    n_reads = len(spins)
    columns = np.zeros((len(biases), -(-n_reads // 16) * 16), np.int8)
    columns[:, :n_reads] = spins.T
    totals = np.zeros(columns.shape[1])
    edges = first.astype(np.uint32), second.astype(np.uint32), couplings.astype(np.float64)
    _add_energies(biases.astype(np.float64), *edges, columns, totals)
    return totals[:n_reads]


@kernel()
def _add_energies(biases: Any, first: Any, second: Any, couplings: Any, columns: Any, totals: Any) -> None:
    for spin in range(len(biases)):
        for read in range(len(totals)):
            totals[read] += biases[spin] * columns[spin, read]
    for edge in range(len(couplings)):
        left, right, coupling = columns[first[edge]], columns[second[edge]], couplings[edge]
        for read in range(len(totals)):
            totals[read] += coupling if left[read] == right[read] else -coupling
