"""Sums over every state of an RBM's smaller layer, by the method of `coldbelief.kernels.enumeration`.

A program owns some states of one half and walks through the other half, so no two add to the same sum. The means
take one walk for each half. Unlike the other kernels, these wait for their answers.
"""

import math
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn.functional import pad

from coldbelief.kernels import enumeration as on_cpu
from coldbelief.kernels.enumeration import MAX_LOG, NOTHING, VANISHES, Sums, negligible_share
from coldbelief.kernels.gpu.runtime import launch

_OWNED, _WALKED = 256, 16
_ENOUGH_PROGRAMS, _MOST_SUMS = 2048, 2**25


class _Half(NamedTuple):
    """Terms of shape (units, states), and what else each state multiplies the weight by, as a logarithm."""

    terms: Tensor
    logs: Tensor


class _Tables(NamedTuple):
    """A product of ``run`` factors stays within a float."""

    low: _Half
    high: _Half
    offset: Tensor
    run: int


def log_sum_of_products(low: Tensor, high: Tensor, low_bias: Tensor, high_bias: Tensor) -> float:
    """The log of the total weight, in double precision."""
    halves = low, high, low_bias, high_bias
    if tables := _tabulate(*halves, single=False):
        return float(_walk(tables.low, tables.high, tables.run).flatten().logsumexp(0) + tables.offset)
    return on_cpu.log_sum_of_products(*(part.cpu().numpy() for part in halves))


def weighted_means(
    low: Tensor, high: Tensor, low_bias: Tensor, high_bias: Tensor, single: bool, log_known: float
) -> Sums:
    halves = low, high, low_bias, high_bias
    if not (tables := _tabulate(*halves, single=single)):
        low_array, high_array, *biases = (part.cpu().numpy() for part in halves)
        sums = on_cpu.weighted_means(low_array, high_array, biases[0], biases[1], single, log_known)
        return Sums(sums.log_total, *(torch.from_numpy(part).to(low.device) for part in sums[1:]))
    log_sum = _walk(tables.low, tables.high, tables.run).flatten().logsumexp(0)
    log_total, shares = float(log_sum + tables.offset), tables.high._replace(logs=tables.high.logs - log_sum)
    least = negligible_share(shares.terms.element_size()) * math.exp(min(max(log_known - log_total, 0.0), 70.0))
    by_low = _walk(tables.low, shares, tables.run, least, is_low=True).sum(0)
    by_high = _walk(shares, tables.low, tables.run, least).sum(0)
    return Sums(log_total, by_low.T[: len(low)], by_high.T[: len(high)])


def _tabulate(low: Tensor, high: Tensor, low_bias: Tensor, high_bias: Tensor, single: bool) -> _Tables | None:
    """None if the fields are too far apart."""
    least, most = torch.maximum(low.amin(0), -high.amax(0)), torch.logaddexp(low.amax(0), -high.amin(0))
    middle, reach = (most + least) / 2, float((most - least).max()) / 2
    if not reach + VANISHES <= MAX_LOG[8]:
        return None
    real = torch.float32 if single and reach + VANISHES < MAX_LOG[4] else torch.float64
    halves, offset = [], middle.sum()
    for logs, bias in ((low, low_bias), (-high, high_bias + high.sum(1))):
        # Padding states have no weight.
        padding, terms = (0, -len(logs) % _OWNED), (torch.maximum(logs, least - VANISHES) - middle).exp_().to(real).T
        halves.append(
            _Half(pad(terms, padding, value=1.0).contiguous(), pad(bias - bias.max(), padding, value=-math.inf))
        )
        offset = offset + bias.max()
    return _Tables(halves[0], halves[1], offset, int(MAX_LOG[real.itemsize] / max(reach, 1.0)))


def _walk(owned: _Half, walked: _Half, run: int, least: float | None = None, is_low: bool = False) -> Tensor:
    """For each part of the walk and each owned state: its log weight, or the sums of its means if given ``least``."""
    (n_units, n_owned), n_walked = owned.terms.shape, len(walked.logs)
    n_sums, n_steps = 1 if least is None else n_units + 1, n_walked // _WALKED
    n_parts = max(min(_ENOUGH_PROGRAMS * _OWNED // n_owned, _MOST_SUMS // (n_sums * n_owned), n_steps), 1)
    sums = owned.logs.new_zeros((n_parts, n_sums, n_owned))
    launch(
        _sum_products, (n_owned // _OWNED, n_parts), sums, *_split(owned), *_split(walked), n_owned, n_walked,
        n_units, run, least or 0.0, OWNED=_OWNED, WALKED=_WALKED, MEANS=least is not None, IS_LOW=is_low,
    )  # fmt: skip
    return sums


def _split(half: _Half) -> tuple[Any, ...]:
    """The terms, and the mantissas and binary exponents of the rest."""
    powers = half.logs.clamp(min=NOTHING) / math.log(2)
    exponents = powers.floor()
    return half.terms, (powers - exponents).exp2_().to(half.terms.dtype), exponents.int()


@triton.jit
def _normalise(product):
    """A positive number's mantissa and binary exponent."""
    if product.dtype == tl.float32:
        bits = product.to(tl.int32, bitcast=True)
        mantissa, exponent = (bits & 0x7FFFFF | 127 << 23).to(tl.float32, bitcast=True), (bits >> 23) - 127
    else:
        bits = product.to(tl.int64, bitcast=True)
        mantissa = (bits & 0xFFFFFFFFFFFFF | 1023 << 52).to(tl.float64, bitcast=True)
        exponent = (bits >> 52).to(tl.int32) - 1023
    return mantissa, exponent


@triton.jit
def _scaled(values, exponent):
    """Times ``2 ** exponent``, for exponents of at most about zero; the tiniest give zero."""
    if values.dtype == tl.float32:
        power = (tl.maximum(exponent + 127, 0) << 23).to(tl.float32, bitcast=True)
    else:
        power = (tl.maximum(exponent + 1023, 0).to(tl.int64) << 52).to(tl.float64, bitcast=True)
    return values * power


@triton.jit(do_not_specialize=["n_units", "run"])
def _sum_products(
    sums, owned_terms, owned_mantissas, owned_exponents, walked_terms, walked_mantissas, walked_exponents,
    n_owned, n_walked, n_units, run, least,
    OWNED: tl.constexpr, WALKED: tl.constexpr, MEANS: tl.constexpr, IS_LOW: tl.constexpr,
):  # fmt: skip
    part, owned = tl.program_id(1), tl.program_id(0) * OWNED + tl.arange(0, OWNED)
    # Loading these as a whole tile keeps them in the threads that use them, and not in shared memory.
    across = tl.broadcast_to(owned[None, :], (WALKED, OWNED))
    summed, scale = tl.zeros((OWNED,), tl.float64), tl.full((OWNED,), -(2**30), tl.int32)
    for start in range(part * WALKED, n_walked, tl.num_programs(1) * WALKED):
        walked = start + tl.arange(0, WALKED)
        product = tl.load(walked_mantissas + walked)[:, None] * tl.load(owned_mantissas + owned)[None, :]
        exponent = tl.load(walked_exponents + walked)[:, None] + tl.load(owned_exponents + owned)[None, :]
        for first in range(0, n_units, run):
            for unit in range(first, tl.minimum(first + run, n_units)):
                own = tl.load(owned_terms + unit * n_owned + across)
                product *= own + tl.load(walked_terms + unit * n_walked + walked)[:, None]
            product, gained = _normalise(product)
            exponent += gained
        if MEANS:
            weights = _scaled(product, exponent)
            summed += tl.sum(weights, axis=0).to(tl.float64)
            if tl.max(weights) > least:
                for unit in range(n_units):
                    own = tl.load(owned_terms + unit * n_owned + across)
                    other = tl.load(walked_terms + unit * n_walked + walked)[:, None]
                    term = tl.sum(weights * ((own if IS_LOW else other) / (own + other)), axis=0).to(tl.float64)
                    tl.atomic_add(sums + (part * (n_units + 1) + unit) * n_owned + owned, term, sem="relaxed")
        else:
            larger = tl.maximum(scale, tl.max(exponent, axis=0))
            added = tl.sum(_scaled(product, exponent - larger[None, :]), axis=0).to(tl.float64)
            summed, scale = _scaled(summed, scale - larger) + added, larger
    if MEANS:
        tl.store(sums + (part * (n_units + 1) + n_units) * n_owned + owned, summed)
    else:
        log_2 = tl.log(tl.full((), 2, tl.float64))
        tl.store(sums + part * n_owned + owned, tl.log(summed) + scale.to(tl.float64) * log_2)
