"""One step of the bridge's book-keeping in one launch: reweight, and resample the populations that need it."""

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from coldbelief.kernels.gpu.runtime import draw_seed, launch

MOST_PARTICLES = 2048


def reweigh(
    log_weights: Tensor, gains: Tensor, rise: float, resample_below: float, rng: np.random.Generator
) -> tuple[Tensor, Tensor]:
    """Add ``rise * gains`` to log weights of shape (populations, particles), in place.

    Returns each particle's parent, numbered through all the populations, and each population's effective share.
    """
    n_populations, size = log_weights.shape
    parents, shares = torch.empty_like(log_weights, dtype=torch.int64), log_weights.new_empty(n_populations)
    width = max(triton.next_power_of_2(size), 32)
    launch(
        _reweigh, (n_populations,), log_weights, gains.contiguous(), parents, shares, float(rise), resample_below,
        draw_seed(rng), size, WIDTH=width, DIGITS=width.bit_length() - 1, num_warps=min(width // 32, 16),
    )  # fmt: skip
    return parents, shares


@triton.jit(do_not_specialize=["seed", "size"])
def _reweigh(
    log_weights_at, gains, parents_at, shares, rise, resample_below, seed, size,
    WIDTH: tl.constexpr, DIGITS: tl.constexpr,
):  # fmt: skip
    population, own = tl.program_id(0), tl.arange(0, WIDTH)
    present, at = own < size, population * size + own
    gain = tl.load(gains + at, present, 0.0).to(tl.float64)
    log_weights = tl.load(log_weights_at + at, present, -float("inf")) + gain * rise
    heaviest = tl.max(log_weights)
    weights = tl.exp(log_weights - heaviest)
    total = tl.sum(weights)
    share = total * total / (size * tl.sum(weights * weights))
    # Evenly spaced pointers with one random offset, each placed among the running sums by bisection.
    pointers = (own.to(tl.float64) + tl.rand(seed, population)) * (total / size)
    running, parents = tl.cumsum(weights, 0), tl.zeros_like(own)
    for digit in tl.static_range(DIGITS):
        further = parents + (WIDTH >> digit + 1)
        parents = tl.where(tl.gather(running, further - 1, 0) <= pointers, further, parents)
    depleted = share < resample_below
    tl.store(parents_at + at, tl.where(depleted, population * size + tl.minimum(parents, size - 1), at), present)
    tl.store(log_weights_at + at, tl.where(depleted, heaviest + tl.log(total / size), log_weights), present)
    tl.store(shares + population, share)
