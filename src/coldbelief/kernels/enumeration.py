"""The sum over every state of an RBM's smaller layer, with no exponential in the loop.

Split that layer in two, so that the other layer's fields are ``a + b``. Then each factor ``1 + exp(a + b)``
is ``exp(a) (exp(-a) + exp(b))``: one addition and one multiplication of tabulated numbers. Products keep their
binary exponent apart, so they cannot overflow.
"""

import math
from typing import Any

import numpy as np
from scipy.special import logsumexp

from coldbelief.kernels.runtime import aligned_zeros, helper, kernel, run_blocks
from coldbelief.kernels.simd import load, pack, splat, store, view, where

_LANES = 16
_MAX_LOG = 690.0  # a double reaches 709
_MANTISSA, _ONE = (1 << 52) - 1, 1023 << 52
_NOTHING = -(2**40)


def log_sum_of_products(low: np.ndarray, high: np.ndarray, low_bias: np.ndarray, high_bias: np.ndarray) -> float:
    """``log(sum(exp(low_bias[i] + high_bias[j]) * prod(1 + exp(low[i] + high[j]))))`` over all rows i and j."""
    middle = (high.max(axis=0) + high.min(axis=0)) / 2
    low, high = low + middle, high - middle
    reach = np.maximum(np.abs(low).max(axis=0), np.abs(high).max(axis=0)) + math.log(2)
    if reach.max() > _MAX_LOG or len(low) % _LANES:
        rows = (logsumexp(low_bias + np.logaddexp(0, low + fields).sum(axis=1)) for fields in high)
        return float(logsumexp(high_bias + np.fromiter(rows, float)))

    n_blocks, n_units = len(low) // _LANES, low.shape[1]
    blocks = aligned_zeros(low.size, np.float64).reshape(n_blocks, n_units, _LANES)
    np.exp(low.reshape(n_blocks, _LANES, n_units).transpose(0, 2, 1), out=blocks)
    exponents, remainders = np.divmod(high_bias + high.sum(axis=1), math.log(2))
    sums, scales = np.empty(len(low)), np.empty(len(low), np.int64)
    tables = blocks, np.exp(-high), np.exp(remainders), exponents.astype(np.int64)
    run_blocks(_sum_products, n_blocks, 8 * low.size * len(high), *tables, _safe_runs(reach), sums, scales)
    return float(logsumexp(np.log(sums) + scales * math.log(2) + low_bias))


def _safe_runs(reach: np.ndarray) -> np.ndarray:
    """Bounds of runs of units whose product stays within a double."""
    bounds, used = [0], 0.0
    for unit, size in enumerate(reach.tolist()):
        if used + size > _MAX_LOG:
            bounds.append(unit)
            used = 0.0
        used += size
    return np.array([*bounds, len(reach)], np.uint64)


@helper
def _power_of_two(exponent: Any) -> Any:
    """For exponents of at most zero; the tiniest give zero."""
    return view(where(exponent > -1023, exponent + 1023, splat(0, _LANES)) << 52, np.float64)


@kernel()
def _sum_products(
    first: int, last: int, blocks: Any, rows: Any, mantissas: Any, exponents: Any, runs: Any, sums: Any, scales: Any
) -> None:
    for block in range(first, last):
        columns = blocks[block]
        summed, scale = splat(0.0, _LANES), splat(_NOTHING, _LANES)
        for row in range(len(rows)):
            factors = rows[row]
            product, exponent = (splat(mantissas[row], _LANES), splat(exponents[row] - 1023 * (len(runs) - 1), _LANES))
            for run in range(len(runs) - 1):
                for unit in range(runs[run], runs[run + 1]):
                    product = product * (load(columns, unit * np.uint64(_LANES), _LANES) + factors[unit])
                bits = view(product, np.uint64)
                exponent = exponent + view(bits >> 52, np.int64)
                product = view((bits & _MANTISSA) | _ONE, np.float64)
            rises = exponent > scale
            if pack(rises):
                larger = where(rises, exponent, scale)
                summed, scale = summed * _power_of_two(scale - larger), larger
            summed = summed + product * _power_of_two(exponent - scale)
        store(sums, block * _LANES, summed)
        store(scales, block * _LANES, scale)
