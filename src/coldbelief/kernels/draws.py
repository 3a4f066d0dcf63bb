"""Random bits for kernels, a vector at a time."""

from typing import Any

import numpy as np
from numba import types

from coldbelief.kernels.runtime import helper
from coldbelief.kernels.simd import constant, load, repeat, splat, to_float, view, where

_STREAM_WORDS = 32
LOG2_E = 1.4426950408889634

# Each generator word yields up to eight draws, by powers of a multiplier from Steele and Vigna (2022).
# Each draw is exactly uniform; together they lie on a lattice of 2**32 points, which is even enough in
# eight dimensions for the only question asked of them: is each below its threshold?
MULTIPLIER = 0x915F77F5
_lattice = constant([pow(MULTIPLIER, lane // 8, 2**32) for lane in range(64)], types.uint32)
_ROUNDER = 1.5 * 2**23


def seed_streams(rng: np.random.Generator, n_blocks: int) -> np.ndarray:
    """States of eight xoshiro128++ generators for each block of chains."""
    return rng.bit_generator.random_raw(n_blocks * _STREAM_WORDS // 2).view(np.uint32)


@helper
def open_stream(seeds: Any, block: int) -> Any:
    at = block * _STREAM_WORDS
    return load(seeds, at, 8), load(seeds, at + 8, 8), load(seeds, at + 16, 8), load(seeds, at + 24, 8)


@helper
def next_word(stream: Any) -> Any:
    """Returns the advanced stream and eight random 32-bit words."""
    s0, s1, s2, s3 = stream
    summed = s0 + s3
    word = ((summed << 7) | (summed >> 25)) + s0
    s2, s3 = s2 ^ s0, s3 ^ s1
    return (s0 ^ s3, s1 ^ s2, s2 ^ (s1 << 9), (s3 << 11) | (s3 >> 21)), word


@helper
def accept(word: Any, odds_against: Any, lanes: int) -> Any:
    """A mask that is set with probability ``1 / (1 + odds_against)`` in each lane."""
    uniform = to_float((repeat(word, lanes) * _lattice(lanes)) >> 1)
    return uniform * odds_against + uniform <= 2.0**31


@helper
def exp2(power: Any, lanes: int) -> Any:
    """``2 ** power`` to a relative error of 4e-6, saturating at ``2 ** 120`` either way."""
    high, low = splat(np.float32(120), lanes), splat(np.float32(-120), lanes)
    power = where(high > power, power, high)
    power = where(power > low, power, low)
    rounded = power + _ROUNDER
    x = power - (rounded - _ROUNDER)
    mantissa = (((x * 0.0095828501 + 0.0559064299) * x + 0.2402409881) * x + 0.6931241751) * x + 1.0
    return view(view(mantissa, np.uint32) + (view(rounded, np.uint32) << 23), np.float32)
