"""Block Gibbs sweeps for large layers, by keeping each unit's field.

A trained model flips few units a sweep, so adding or subtracting only their weight rows is far cheaper than
a matrix product. Weights are cut into tiles of 32 targets, and a block of chains shares each tile while it
is in cache.
"""

from functools import cache
from typing import Any

import numpy as np

from coldbelief.kernels.draws import LOG2_E, accept, exp2, next_word, open_stream, seed_streams
from coldbelief.kernels.runtime import aligned_zeros, helper, kernel, run_blocks
from coldbelief.kernels.simd import count_bits, load, lowest_bit, pack, splat, store, total, where

_TILE = 32
_BLOCK = 64
# Fields are summed afresh this often, so that rounding errors cannot pile up.
_REFRESH_SWEEPS = 32


class FlipSweeps:
    """Sweeps of one RBM, with weights of shape (hidden, visible).

    ``base`` is a part of the visible bias that temperature leaves alone.
    """

    def __init__(
        self, weights: np.ndarray, visible_bias: np.ndarray, hidden_bias: np.ndarray, base: np.ndarray | None = None
    ) -> None:
        self._up = _tile(weights.T, hidden_bias)
        self._down = _tile(weights, visible_bias if base is None else visible_bias - base)
        self._base = np.zeros(len(self._down) * _TILE, np.float32)
        if base is not None:
            self._base[: len(base)] = -LOG2_E * base
        self._n_weights = weights.size

    def run(
        self, visible: np.ndarray, hidden: np.ndarray, beta: float, n_sweeps: int, rng: np.random.Generator
    ) -> None:
        """Advance chains in place. Both layers are packed bits, of shape (chains, words)."""
        self._run(False, visible, hidden, np.array([beta], float), n_sweeps, rng)

    def anneal(
        self, visible: np.ndarray, hidden: np.ndarray, betas: np.ndarray, rng: np.random.Generator
    ) -> np.ndarray:
        """Sweep at each of ``betas`` but the last. Returns each chain's sum of tempered log weight times rise."""
        return self._run(True, visible, hidden, betas, len(betas) - 1, rng)

    def _run(
        self, annealed: bool, visible: np.ndarray, hidden: np.ndarray, betas: np.ndarray, n_sweeps: int,
        rng: np.random.Generator,
    ) -> np.ndarray:  # fmt: skip
        n_blocks, n_chains = -(-len(visible) // _BLOCK), min(_BLOCK, len(visible))
        sums, seeds, sweeps = np.zeros(len(visible)), seed_streams(rng, n_blocks), _compile(annealed)

        def run_range(first: int, last: int) -> None:
            up, down = _workspace(self._up, n_chains), _workspace(self._down, n_chains)
            sweeps(first, last, up, down, visible, hidden, self._base, betas, n_sweeps, sums, seeds)

        run_blocks(run_range, n_blocks, len(visible) * n_sweeps * self._n_weights / 2)
        return sums


def _tile(weights: np.ndarray, bias: np.ndarray) -> np.ndarray:
    """Shape (tile of targets, source, 32). The bias is one more source, and padding has zero weight."""
    n_sources, n_targets = weights.shape
    n_tiles = -(-n_targets // _TILE)
    tiles = aligned_zeros(n_tiles * (n_sources + 1) * _TILE, np.float32).reshape(n_tiles, -1, _TILE)
    for tile, start in zip(tiles, range(0, n_targets, _TILE), strict=True):
        width = min(_TILE, n_targets - start)
        tile[:-1, :width] = weights[:, start : start + width]
        tile[-1, :width] = bias[start : start + width]
    return tiles


def _workspace(tiles: np.ndarray, n_chains: int) -> tuple[np.ndarray, ...]:
    n_tiles, n_rows, _ = tiles.shape
    fields = aligned_zeros(n_tiles * n_chains * _TILE, np.float32)
    counted = np.zeros((n_chains, -(-(n_rows - 1) // 64)), np.uint64)
    rows = np.empty(n_chains * n_rows, np.uint32)
    bounds = np.zeros((n_chains + 1, 3), np.uint32)
    return tiles, fields, counted, rows, bounds


@helper
def _append_rows(rows: Any, end: Any, bits: Any, word: int) -> Any:
    while bits:
        rows[end] = (word * 64 + lowest_bit(bits)) * _TILE
        end += np.uint64(1)
        bits &= bits - np.uint64(1)
    return end


@helper
def _list_changes(workspace: Any, sources: Any, start: int, n_chains: int, refresh: bool) -> None:
    """For each chain, the rows to add and then to subtract: from its old fields, or from the bias."""
    tiles, _, counted, rows, bounds = workspace
    n_words = sources.shape[1]
    last_word = ~np.uint64(0) >> np.uint64(n_words * 64 - (tiles.shape[1] - 1))
    end = np.uint64(0)
    for chain in range(n_chains):
        sources[start + chain, n_words - 1] &= last_word
        saving = 0
        for word in range(n_words):
            state = sources[start + chain, word]
            saving += count_bits(state ^ counted[chain, word]) - count_bits(state)
        afresh = refresh or saving >= 0
        for word in range(n_words):
            if afresh:
                counted[chain, word] = 0
            end = _append_rows(rows, end, sources[start + chain, word] & ~counted[chain, word], word)
        bounds[chain + 1, 0] = end
        for word in range(n_words):
            end = _append_rows(rows, end, counted[chain, word] & ~sources[start + chain, word], word)
            counted[chain, word] = sources[start + chain, word]
        bounds[chain + 1, 1] = end
        bounds[chain + 1, 2] = afresh


@helper
def _sum_rows(workspace: Any, tile: int, chain: int, n_chains: int) -> Any:
    tiles, fields, _, rows, bounds = workspace
    weights, slot = tiles[tile], (tile * n_chains + chain) * _TILE
    afresh = bounds[chain + 1, 2]
    field = load(weights, (len(weights) - 1) * _TILE, _TILE) if afresh else load(fields, slot, _TILE)
    for row in range(bounds[chain, 1], bounds[chain + 1, 0]):
        field = field + load(weights, rows[row], _TILE)
    for row in range(bounds[chain + 1, 0], bounds[chain + 1, 1]):
        field = field - load(weights, rows[row], _TILE)
    store(fields, slot, field)
    return field


@cache
def _compile(annealed: bool) -> Any:
    @kernel(annealed)
    def flip_sweeps(
        first: int, last: int, up: Any, down: Any, visible: Any, hidden: Any, base: Any, betas: Any,
        n_sweeps: int, sums: Any, seeds: Any,
    ) -> None:  # fmt: skip
        for block in range(first, last):
            stream, start = open_stream(seeds, block), block * _BLOCK
            n_chains = min(_BLOCK, len(visible) - start)
            for half in range(2 * n_sweeps):
                sweep, downward = half // 2, half % 2 == 1
                workspace, sources, targets = (down, hidden, visible) if downward else (up, visible, hidden)
                tiles, gain = workspace[0], np.float32(-LOG2_E * betas[sweep if annealed else 0])
                _list_changes(workspace, sources, start, n_chains, sweep % _REFRESH_SWEEPS == 0)
                for tile in range(len(tiles)):
                    for chain in range(n_chains):
                        field = _sum_rows(workspace, tile, chain, n_chains)
                        exponent = field * gain
                        if annealed and downward:
                            exponent = exponent + load(base, tile * _TILE, _TILE)
                        stream, word = next_word(stream)
                        drawn = accept(word, exp2(exponent, _TILE), _TILE)
                        lower = targets[start + chain, tile // 2] if tile % 2 else np.uint64(0)
                        targets[start + chain, tile // 2] = lower | pack(drawn) << np.uint64(tile % 2 * _TILE)
                        if annealed:
                            # The visible fields already hold the weights, so the hidden layer adds only its bias.
                            terms = field if downward else load(tiles[tile], (tiles.shape[1] - 1) * _TILE, _TILE)
                            gained = total(where(drawn, terms, splat(np.float32(0), _TILE)))
                            sums[start + chain] += gained * (betas[sweep + 1] - betas[sweep])

    return flip_sweeps
