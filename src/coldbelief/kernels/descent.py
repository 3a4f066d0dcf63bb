"""Local search on many quadratic binary problems that share their couplings."""

from typing import Any

import numpy as np

from coldbelief.kernels.runtime import helper, kernel, run_blocks

_TOLERANCE = 1e-12


def best_descent(gram: np.ndarray, targets: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """For each row of ``targets``, bits ``x`` with a low ``x . gram . x - 2 targets . x``.

    ``starts`` has shape (rows, starts, bits). Each start flips one or two bits at a time until nothing helps,
    and the best of them is returned. Of equally good ones, the first is.
    """
    bits = np.array(starts, np.int8, order="C")
    n_rows, n_starts, n_bits = bits.shape
    costs, gram = np.empty((n_rows, n_starts)), np.ascontiguousarray(gram, float)
    arguments = gram, np.ascontiguousarray(targets, float), bits, costs, _TOLERANCE * gram.trace()

    def run_range(first: int, last: int) -> None:
        _descend(first, last, *arguments, *np.empty((3, n_bits)))

    run_blocks(run_range, n_rows, 20 * bits.size * n_bits)
    first_best = (costs <= costs.min(axis=1, keepdims=True) + _TOLERANCE * gram.trace()).argmax(axis=1)
    return bits[np.arange(n_rows), first_best].view(np.uint8)


@helper
def _flip(gram: Any, bits: Any, slopes: Any, bit: int) -> None:
    change, row = 2.0 - 4.0 * bits[bit], gram[bit]
    bits[bit] ^= 1
    for other in range(len(bits)):
        slopes[other] += change * row[other]


@helper
def _best_pair(gram: Any, signs: Any, changes: Any, best: float) -> tuple[int, int]:
    pair = -1, -1
    for one in range(len(signs)):
        row, own, sign = gram[one], changes[one], 2 * signs[one]
        for other in range(one):
            change = own + changes[other] + sign * signs[other] * row[other]
            if change < best:
                best, pair = change, (one, other)
    return pair


@kernel()
def _descend(
    first: int, last: int, gram: Any, targets: Any, states: Any, costs: Any, tolerance: float,
    slopes: Any, signs: Any, changes: Any,
) -> None:  # fmt: skip
    n_bits = len(gram)
    for row in range(first, last):
        for start in range(states.shape[1]):
            bits = states[row, start]
            for bit in range(n_bits):
                slopes[bit] = -2 * targets[row, bit]
            for bit in range(n_bits):
                if bits[bit]:
                    bits[bit] = 0
                    _flip(gram, bits, slopes, bit)
            while True:
                one, other, best = -1, -1, -tolerance
                for bit in range(n_bits):
                    signs[bit] = 1 - 2 * bits[bit]
                    changes[bit] = signs[bit] * slopes[bit] + gram[bit, bit]
                    if changes[bit] < best:
                        one, best = bit, changes[bit]
                if one < 0:
                    one, other = _best_pair(gram, signs, changes, best)
                if one < 0:
                    break
                _flip(gram, bits, slopes, one)
                if other >= 0:
                    _flip(gram, bits, slopes, other)
            costs[row, start] = 0.0
            for bit in range(n_bits):
                costs[row, start] += bits[bit] * (slopes[bit] / 2 - targets[row, bit])
