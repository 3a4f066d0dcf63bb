"""The check on a chip: do its moments agree with those of populations that never saw it?"""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from coldbelief.models import Model, Moments
from coldbelief.samplers.bridge import Particles, random_states

N_POPULATIONS = 8
THRESHOLD = 3.0
USELESS_HEAD_START = 0.05


class Finding(NamedTuple):
    """``disagreement`` is the root-mean-square gap between the chip's moments and the controls' mean, in
    standard errors. ``head_start`` is the share of random bits' error in the moments that the raw reads lack:
    the bridge can hide a dead chip from the first measure, but not from this one.
    """

    disagreement: float
    head_start: float

    @property
    def rejects(self) -> bool:
        return not self.disagreement <= THRESHOLD


def audit(model: Model, reads: Tensor, bridged: Particles, controls: Particles) -> Finding:
    each = torch.stack([flatten(moments) for moments in controls.moments_by_population(model)])
    mean = each.mean(0)

    def gap(moments: Moments) -> float:
        return float((flatten(moments) - mean).square().mean().sqrt())

    # The controls together are as large as the chip's population, so a good chip is as noisy as their mean, and
    # the gap has twice that variance. The floor keeps rounding from deciding when one state has all the mass.
    error = math.sqrt(2 * float((each - mean).square().mean()) / (len(each) - 1) + 1e-10)
    noise = random_states(tuple(reads.shape), np.random.default_rng(0))
    head_start = 1 - gap(model.moments(reads)) / (gap(model.moments(noise)) + 1e-10)
    return Finding(gap(bridged.moments(model)) / error, max(head_start, 0.0))


def flatten(moments: Moments) -> Tensor:
    return torch.cat([moment.flatten() for moment in moments])
