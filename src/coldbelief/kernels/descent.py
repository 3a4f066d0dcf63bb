"""Tabu search on many quadratic binary problems that share their couplings.

Each step makes the best flip, even uphill, among the bits that have not flipped lately. Where parts overlap, every
single flip is steep and only swaps help, so each new lowest state is also checked for a good pair of flips.
A move is its change in cost with the bit's number in the last places, so that choosing one is a plain minimum.
"""

from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numba.core.cgutils import get_or_insert_function
from numba.extending import intrinsic

from coldbelief.kernels.runtime import aligned_zeros, helper, kernel, run_blocks
from coldbelief.kernels.simd import constant, load, splat, store, view, where

_LANES = 4
_NUMBER = 2**12 - 1
_TOLERANCE = 1e-12
# A start ends after this many steps for each bit without a gain.
_PATIENCE = 3
# A bit that has flipped rests for a random number of steps in this range, but never so long that none is free.
_SHORTEST_REST, _LONGEST_REST = 2, 8

_lane_numbers = constant(list(range(_LANES)), types.int64)


class _State(NamedTuple):
    """Flipping a bit changes the cost by its field times its sign. Bits that only fill a vector have sign zero."""

    fields: np.ndarray
    signs: np.ndarray
    free_at: np.ndarray


def tabu_search(gram: np.ndarray, targets: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """For each row of ``targets``, bits ``x`` with a low ``x . gram . x - 2 targets . x``.

    ``starts`` has shape (rows, starts, bits). The best state that any of them leads to is returned, and of
    equally good ones, the first.
    """
    n_rows, _, n_bits = starts.shape
    width, reach = -(-n_bits // _LANES) * _LANES, np.abs(gram).sum(axis=1).max() or 1.0
    couplings = aligned_zeros(n_bits * width, np.float64).reshape(n_bits, width)
    couplings[:, :n_bits] = 2 * (gram - np.diag(gram.diagonal())) / reach
    # A bias beyond the couplings' reach settles its bit. Unclipped, its rounding could pass for a gain.
    biases = np.ascontiguousarray(((gram.diagonal() - 2 * targets) / reach).clip(-3, 3), float)
    starts, found = np.ascontiguousarray(starts, np.uint8), np.zeros((n_rows, n_bits), np.uint8)

    def run_range(first: int, last: int) -> None:
        state = _State(*aligned_zeros(3 * width, np.float64).reshape(3, width))
        state.free_at[n_bits:] = np.inf
        _search_rows(first, last, couplings, biases, starts, found, _TOLERANCE * n_bits, state)

    run_blocks(run_range, n_rows, 20 * starts.size * n_bits)
    return found


@intrinsic
def _smallest(typing: Any, vector: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        kind = ir.FunctionType(ir.DoubleType(), [arguments[0].type])
        reduce = get_or_insert_function(builder.module, kind, f"llvm.vector.reduce.fmin.v{_LANES}f64")
        return builder.call(reduce, arguments, fastmath=("nnan", "nsz"))

    return types.float64(vector), emit


@helper
def _least(best: Any, changes: Any, numbers: Any, allowed: Any) -> Any:
    """In each lane, the better of a move and a new one."""
    moves = where(allowed, view((view(changes, np.int64) & ~_NUMBER) | numbers, np.float64), splat(np.inf, _LANES))
    return where(best > moves, moves, best)


@helper
def _flip(couplings: Any, state: Any, bit: int) -> float:
    """Returns the change in cost."""
    sign, change, width = state.signs[bit], state.signs[bit] * state.fields[bit], len(state.signs)
    state.signs[bit] = -sign
    for at in range(0, width, _LANES):
        store(state.fields, at, load(state.fields, at, _LANES) + load(couplings, bit * width + at, _LANES) * sign)
    return change


@helper
def _best_flip(state: Any, step: float, irresistible: float) -> float:
    """Among the bits that are free, and those whose change is at most ``irresistible``."""
    best = splat(np.inf, _LANES)
    for at in range(0, len(state.signs), _LANES):
        changes = load(state.fields, at, _LANES) * load(state.signs, at, _LANES)
        allowed = (load(state.free_at, at, _LANES) <= step) | (changes <= irresistible)
        best = _least(best, changes, _lane_numbers(_LANES) + at, allowed)
    return _smallest(best)


@helper
def _best_pair(couplings: Any, state: Any) -> float:
    """The change that the best two flips make, with the number of one of them."""
    best, width = splat(np.inf, _LANES), len(state.signs)
    for at in range(0, width, _LANES):
        fields, signs = load(state.fields, at, _LANES), load(state.signs, at, _LANES)
        for bit in range(min(at + _LANES, len(couplings))):
            sign = state.signs[bit]
            changes = (fields + load(couplings, bit * width + at, _LANES) * sign) * signs + sign * state.fields[bit]
            best = _least(best, changes, bit, _lane_numbers(_LANES) + at > bit)
    return _smallest(best)


@kernel()
def _search_rows(
    first: int, last: int, couplings: Any, biases: Any, starts: Any, found: Any, tolerance: float, state: Any
) -> None:
    n_bits = len(couplings)
    for row in range(first, last):
        best, random = np.inf, np.uint64(0)
        for start in range(starts.shape[1]):
            for bit in range(n_bits):
                state.fields[bit], state.signs[bit], state.free_at[bit] = biases[row, bit], 1, 0
            cost, lowest, step, end = 0.0, np.inf, 0, 1
            for bit in range(n_bits):
                if starts[row, start, bit]:
                    cost += _flip(couplings, state, bit)
            while step < end:
                if cost < best - tolerance:
                    best = cost
                    for bit in range(n_bits):
                        found[row, bit] = state.signs[bit] < 0
                gained = cost < lowest - tolerance
                if gained:
                    lowest, end = cost, step + _PATIENCE * n_bits
                move = _best_flip(state, float(step), min(lowest - cost, 0.0) - tolerance)
                if gained and move > -tolerance:
                    pair = _best_pair(couplings, state)
                    move = pair if pair < -tolerance else move
                chosen = np.float64(move).view(np.int64) & _NUMBER
                random = random * np.uint64(0xD1342543DE82EF95) + np.uint64(1)
                draw: Any = np.int64(random >> np.uint64(48))
                rest = _SHORTEST_REST + (draw * (_LONGEST_REST - _SHORTEST_REST + 1) >> 16)
                step += 1
                state.free_at[chosen] = step + min(rest, n_bits // 2)
                cost += _flip(couplings, state, chosen)
